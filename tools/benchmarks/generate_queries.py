"""Write simulated queries and their ground truth.

OUTPUT_DIRECTORY/queries contains the queries and truth.csv. Some cases need a modified original, such as one
with another backdrop. Those are in OUTPUT_DIRECTORY/staged, and are indexed instead of the images that
OUTPUT_DIRECTORY/withheld.txt lists. The source images of negative queries are withheld too.
"""

import csv
import json
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from qbli_faiss.evaluation.degradations import (
    DEGRADATIONS,
    DegradedImage,
    degrade,
    is_blank,
    simulate_reproduction,
)
from qbli_faiss.evaluation.synthetic.backgrounds import add_backdrop, add_color_chart, crop_isolated_object
from qbli_faiss.evaluation.synthetic.documents import PAGE_HEIGHT, PAGE_WIDTH, render_letter
from qbli_faiss.evaluation.synthetic.transforms import add_frames, sample_muted_color
from tools.arguments import create_parser
from tools.benchmarks.query_sets import list_image_paths

STAGED_CASES = ("wider", "tighter", "chart")
SHARED_BACKGROUND_CASES = ("same-frame", "same-chart", "same-backdrop")
NEGATIVE_CASES = ("absent", "text", "lookalike", *SHARED_BACKGROUND_CASES)
ALL_CASES = (*DEGRADATIONS, "several", "cover", *STAGED_CASES, *NEGATIVE_CASES)


def _load_image(path):
    return Image.open(path).convert("RGB")


def _has_visible_images(page):
    """Reject a page whose image was thresholded to a uniform value, even if the page has text."""
    scale = [1, page.image.height / PAGE_HEIGHT if "dpi" in page.image.info else 1]
    quadrilaterals = ((outline * scale)[[0, 3, 2, 1]].ravel().tolist() for outline in page.outlines)
    regions = (page.image.transform((200, 200), Image.Transform.QUAD, corners) for corners in quadrilaterals)
    return not is_blank(page.image) and not any(map(is_blank, regions))


def _make_background_transform(case, rng):
    """Return a function that gives every image the same frame, color chart or backdrop."""
    seed, size = rng.integers(1 << 30), (400, int(rng.integers(280, 520)))

    def add_background(image):
        image, fixed_rng = image.resize(size), np.random.default_rng(seed)
        if case == "same-frame":
            return add_frames(image, fixed_rng, int(fixed_rng.integers(1, 5)))[0]
        if case == "same-chart":
            return add_color_chart(image, fixed_rng)
        return add_backdrop(image, sample_muted_color(fixed_rng), fixed_rng, 0.1, 0.7)

    return add_background


def _generate_query(case, paths, rng):
    """Return the query's pages, the paths of its unmodified originals, and a staged image or None."""
    image = _load_image(paths[0])
    match case:
        case _ if case in DEGRADATIONS:
            return [degrade(image, case, rng)], paths[:1], None
        case "absent" | "lookalike":
            return [degrade(image, rng.choice(list(DEGRADATIONS)), rng)], [], None
        case "several":
            original_paths = paths[: rng.integers(2, 5)]
            page = DegradedImage(*render_letter(list(map(_load_image, original_paths)), rng))
            return [page], original_paths, None
        case "text":
            return [DegradedImage(*render_letter([], rng))], [], None
        case "cover":
            return [DegradedImage(*render_letter([], rng)), degrade(image, "letter", rng)], paths[:1], None
        case "chart":
            return [simulate_reproduction(image, rng)], [], add_color_chart(image, rng)
        case "wider" | "tighter":
            tight, wide = (
                add_backdrop(*crop_isolated_object(image), rng, *margins)
                for margins in ((0, 0.08), (0.12, 0.5))
            )
            query_image, staged_image = (wide, tight) if case == "wider" else (tight, wide)
            return [simulate_reproduction(query_image, rng)], [], staged_image
        case _:
            add_background = _make_background_transform(case, rng)
            return (
                [simulate_reproduction(add_background(image), rng)],
                [],
                add_background(_load_image(paths[1])),
            )


def _save_query(pages, stem, rng):
    first_image, *later_images = images = [page.image for page in pages]
    if first_image.mode != "1":
        first_image.save(path := stem.with_suffix(".png"), compress_level=1)
    elif later_images and rng.random() < 0.5:
        first_image, *later_images = (image.resize((PAGE_WIDTH, PAGE_HEIGHT)) for image in images)
        first_image.save(
            path := stem.with_suffix(".pdf"), save_all=True, append_images=later_images, resolution=204
        )
    else:
        for image in images:
            image.encoderinfo = {"compression": "group4", "dpi": image.info.get("dpi", (200, 200))}
        path = stem.with_suffix(".tif")
        first_image.save(path, save_all=True, append_images=later_images, **first_image.encoderinfo)
    return path


def _write_case(args, pools, case):
    """Write the queries of one case, and return their rows of truth.csv."""
    rng = np.random.default_rng([args.seed, zlib.crc32(case.encode())])
    pool, rows = pools.get(case, pools["indexed"]), []
    secondary_pool = pools["secondary"] if case in SHARED_BACKGROUND_CASES else pool
    query_count = args.absent if case == "absent" else args.per_case
    for index in np.concatenate(
        [rng.permutation(len(pool)) for _ in range(1 if case in STAGED_CASES else 20)]
    ):
        secondary_indices = rng.choice(len(secondary_pool), 3, replace=False)
        paths = [pool[index], *(secondary_pool[other_index] for other_index in secondary_indices)]
        pages, original_paths, staged_image = _generate_query(case, paths, rng)
        is_usable = all(page and (case == "text" or _has_visible_images(page)) for page in pages)
        if not is_usable or len(set(original_paths)) < len(original_paths):
            continue
        name = f"{case}_{len(rows):04}"
        original_ids = [path.relative_to(args.image_directory).as_posix() for path in original_paths]
        if staged_image:
            staged_image.save(args.output_directory / "staged" / f"{name}.jpg", quality=90)
            original_ids = [f"{name}.jpg"] if case in STAGED_CASES else []
        outlines = json.dumps([outline.round(1).tolist() for outline in pages[-1].outlines])
        query_path = _save_query(pages, args.output_directory / "queries" / name, rng)
        source_id = paths[0].relative_to(args.image_directory).as_posix()
        rows.append([query_path.name, case, "|".join(original_ids), outlines, source_id])
        if len(rows) == query_count:
            break
    return rows


def _partition_images(args):
    """Return the image pools by name, and the withheld paths.

    Cases that withhold images draw from separate pools, so that no query has two correct answers.
    """
    paths = list_image_paths(args.image_directory)
    paths = [paths[index] for index in np.random.default_rng(args.seed).permutation(len(paths))]
    pool_size = min(round(1.15 * args.per_case), len(paths) // 20)
    object_paths = list(
        islice((path for path in paths if crop_isolated_object(_load_image(path))), 2 * pool_size)
    )
    remaining_paths = (path for path in paths if path not in object_paths)
    pools = {"wider": object_paths[::2], "tighter": object_paths[1::2]}
    for name, size in (("chart", pool_size), ("secondary", pool_size), ("absent", 2 * pool_size)):
        pools[name] = list(islice(remaining_paths, size))
    pools |= dict.fromkeys(SHARED_BACKGROUND_CASES, pools["absent"])
    lookalike_paths = [path for path in remaining_paths if path.parent.name == args.lookalikes]
    pools["lookalike"] = lookalike_paths[:pool_size] or pools["absent"]
    used_pools = set(args.cases.split(","))
    if not used_pools.isdisjoint(SHARED_BACKGROUND_CASES):
        used_pools.add("secondary")
    withheld_paths = {*pool for name, pool in pools.items() if name in used_pools}
    return pools | {"indexed": [path for path in paths if path not in withheld_paths]}, withheld_paths


def main():
    """Write the query set."""
    parser = create_parser(__doc__)
    parser.add_argument("image_directory", type=lambda path: Path(path).absolute())
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--per-case", type=int, default=200, help="number of queries per case")
    parser.add_argument(
        "--absent", type=int, default=2000, help="number of negative queries of mixed classes"
    )
    parser.add_argument("--lookalikes", default="objects", help="name of a subdirectory of similar images")
    parser.add_argument("--cases", default=",".join(ALL_CASES), help="comma-separated; default: all")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    for name in ("queries", "staged"):
        (args.output_directory / name).mkdir(parents=True)
    pools, withheld_paths = _partition_images(args)
    (args.output_directory / "withheld.txt").write_text(
        "".join(f"{path.relative_to(args.image_directory)}\n" for path in sorted(withheld_paths))
    )
    truth_path = args.output_directory / "queries/truth.csv"
    with truth_path.open("w", newline="") as file, ProcessPoolExecutor() as executor:
        writer = csv.writer(file)
        writer.writerow(["query", "class", "original", "outlines", "made from"])
        for rows in executor.map(partial(_write_case, args, pools), args.cases.split(",")):
            writer.writerows(rows)


if __name__ == "__main__":
    main()
