"""Reproduce the experiments of the three papers in docs/methods.md.

COREL_DIRECTORY contains Corel-1000 as 000.jpg to 999.jpg; an image's category is its number // 100. The
tables are printed as Markdown, with the published results. Faxes are simulated.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from qbli_faiss import Collection, Item
from qbli_faiss.concurrency import map_ordered, resolve_worker_count
from qbli_faiss.evaluation.baselines import (
    BASELINES,
    Baseline,
    make_signature_baseline,
    resize_bilinear,
    resize_nearest,
)
from qbli_faiss.evaluation.degradations import is_blank, simulate_fax
from qbli_faiss.evaluation.synthetic.transforms import clip_to_image, compress_jpeg, resize_long_side
from qbli_faiss.imaging import decode
from qbli_faiss.models.settings import Settings
from tools.arguments import create_parser
from tools.benchmarks.measurement import print_table_row
from tools.benchmarks.query_sets import list_image_paths

PAPER_1_IMAGE_COUNT = 1062  # As published.
PAPER_1_QUERY_COUNT = 200  # Ten times the published 20.
PAPER_2_SAMPLE_COUNT = 5  # Random samples of the published 30 queries.
PAPER_3_HIT_COUNT = 30
COREL_CATEGORY_SIZE = 100


def _map_in_threads(function, items):
    return list(map_ordered(function, items, resolve_worker_count(None)))


def _change_exposure(image, rng):
    factors = [(1.75, 1), (0.25, 1), (1, 1.75), (1, 0.25), rng.uniform(0.25, 1.75, 2)]
    brightness, contrast = factors[rng.integers(5)]
    return ImageEnhance.Contrast(ImageEnhance.Brightness(image).enhance(brightness)).enhance(contrast)


def _quantize_intensities(image, rng):
    step = 256 // rng.choice([2, 4, 8, 16])
    return image.convert("L").point(lambda intensity: intensity // step * step)


def _add_noise(sigma, image, rng):
    pixels = np.asarray(image.convert("L"), float)
    return clip_to_image(pixels + rng.normal(0, 255 * sigma, pixels.shape))


def _apply_box_blur(radius, image, _rng):
    return image.filter(ImageFilter.BoxBlur(radius))


def _compress_image(quality, image, _rng):
    return compress_jpeg(image, quality)


def _resize_image(long_side, image, _rng):
    return resize_long_side(image, long_side)


def _make_fax(image, rng):
    return simulate_fax(image, rng).image


@dataclass(frozen=True)
class Experiment:
    """One row of a table in paper 1. `published` is the top-1 and top-5 percentages, or "-" if not given."""

    table: str
    name: str
    published: tuple
    method: Baseline | Settings
    degrade_image: Callable = _make_fax
    normalize: bool = False
    image_count: int = PAPER_1_IMAGE_COUNT


def _list_paper_1_experiments(total_image_count):
    default, euclidean, manhattan = Settings(), Settings("l2", "db4"), Settings("l1", "db4")
    for name, published in (("pixel", (95, 95)), ("pwt", (10, 15)), ("hu", (30, 30)), ("fourier", (25, 30))):
        yield Experiment("1", name, published, BASELINES[name])
    yield Experiment("1", "signature, db4, Euclidean", (65, 100), euclidean)
    yield Experiment("2", "Manhattan", (70, 100), manhattan)
    yield Experiment("2", "normalized Euclidean", (90, 95), euclidean, normalize=True)
    yield Experiment("2", "normalized Manhattan", (75, 95), manhattan, normalize=True)
    for levels, published in ((5, (65, 80)), (4, (35, 80)), (3, (20, 55))):
        yield Experiment("3", f"{levels} levels", published, replace(manhattan, levels=levels))
    wavelets = {"db2": (65, 100), "db4": (55, 85), "coif1": (90, 100), "sym4": (95, 95), "haar": (70, 85)}
    for wavelet, published in wavelets.items():
        yield Experiment("4", wavelet, published, Settings(wavelet=wavelet))
    for step, published in ((0.5, (90, 100)), (2, (70, 85)), (5, (60, 85)), (10, (40, 70))):
        yield Experiment("5", f"step {step}%", published, Settings(step=step))
    yield Experiment("6.6.1", "exposure", (100, 100), default, _change_exposure)
    for quality in (0, 5, 10, 20, 30):
        yield Experiment("6.6.2", f"JPEG {quality}", ("-", 100), default, partial(_compress_image, quality))
    for long_side, published in ((32, (30, 55)), (64, (55, 85)), (128, (85, 95))):
        yield Experiment("6", f"{long_side} pixels", published, default, partial(_resize_image, long_side))
    yield Experiment("6.6.4", "quantized", (100, 100), default, _quantize_intensities)
    for level, published in ((0.005, (85, 95)), (0.01, (85, 95)), (0.02, (60, 65))):
        yield Experiment("7", f"noise, deviation {level}", published, default, partial(_add_noise, level))
        yield Experiment("7", f"noise, variance {level}", published, default, partial(_add_noise, level**0.5))
    for radius in (5, 2):
        name = f"blur, {2 * radius + 1}-pixel kernel"
        yield Experiment("7", name, (55, 70), default, partial(_apply_box_blur, radius))
    yield Experiment(
        "6.7", f"{total_image_count:,} images", (65, "-"), default, image_count=total_image_count
    )


def _binarize_picture(picture):
    """Threshold a query before it is resized, as in the paper's flow chart."""
    pixels = np.asarray(picture.image)
    white_mask = pixels >= (int(pixels.min()) + int(pixels.max()) + 1) // 2
    return replace(picture, image=Image.fromarray(np.uint8(255 * white_mask)))


def _reproduce_paper_1(paths):
    paths = [paths[index] for index in np.random.default_rng(1).permutation(len(paths))]
    originals = _map_in_threads(lambda path: next(decode(path, side=4096)), paths)

    @cache
    def extract_database(extract_features, image_count):
        return np.stack(_map_in_threads(extract_features, originals[:image_count]))

    @cache
    def get_signature_extractor(settings, resize):
        """Return one function per configuration, so that `extract_database` reuses its result."""
        return make_signature_baseline(settings, resize).extract_features

    @cache
    def generate_queries(degrade_image):
        def generate_query(index):
            return degrade_image(Image.open(paths[index]).convert("RGB"), np.random.default_rng(index))

        images = _map_in_threads(generate_query, range(min(PAPER_1_QUERY_COUNT, len(paths))))
        return [(index, next(decode(image))) for index, image in enumerate(images) if not is_blank(image)]

    def measure_accuracy(experiment, baseline, extract_features, binarize=False):
        database = extract_database(extract_features, experiment.image_count)

        def compute_rank(query):
            original_index, picture = query
            distances = baseline.compute_distances(
                database, _binarize_picture(picture) if binarize else picture
            )
            return np.count_nonzero(distances <= distances[original_index])

        ranks = np.array(_map_in_threads(compute_rank, generate_queries(experiment.degrade_image)))
        return f"{100 * np.mean(ranks == 1):.0f}, {100 * np.mean(ranks <= 5):.0f}"

    print_table_row("Table", "Top-1, top-5", "Published", "Bilinear", "Nearest neighbor", "Binarized first")
    for experiment in _list_paper_1_experiments(len(paths)):
        method = experiment.method
        if isinstance(method, Baseline):
            cells = [measure_accuracy(experiment, method, method.extract_features), "", ""]
        else:
            cells = [
                measure_accuracy(
                    experiment,
                    make_signature_baseline(method, resize, experiment.normalize),
                    get_signature_extractor(replace(method, metric="l1"), resize),
                    binarize,
                )
                for resize, binarize in (
                    (resize_bilinear, False),
                    (resize_nearest, False),
                    (resize_bilinear, True),
                )
            ]
        print_table_row(experiment.table, experiment.name, ", ".join(map(str, experiment.published)), *cells)


def _get_category(image_id):
    return int(image_id) // COREL_CATEGORY_SIZE


def _change_brightness(image, rng):
    return ImageEnhance.Brightness(image).enhance(rng.choice([0.5, 1.5]))


def _compress_heavily(image, rng):
    image.save(
        buffer := io.BytesIO(), "JPEG", quality=int(rng.choice([5, 2]))
    )  # Published as 0.05 and 0.025.
    return Image.open(buffer)


PAPER_2_DEGRADATIONS = {"brightness": _change_brightness, "compression": _compress_heavily}


def _evaluate_paper_2_sample(collection, corel_paths, rng):
    """Yield each query's degradation, and its precision, recall and precision by category."""
    sampled_paths = [
        corel_paths[COREL_CATEGORY_SIZE * category + index]
        for category in range(10)
        for index in rng.choice(COREL_CATEGORY_SIZE, 3, replace=False)
    ]
    copies = {
        f"{path.stem} {degradation}": degrade_image(Image.open(path).convert("RGB"), rng)
        for path in sampled_paths
        for degradation, degrade_image in PAPER_2_DEGRADATIONS.items()
    }
    collection.add_many(Item(entry_id, image) for entry_id, image in copies.items())
    for entry_id, image in copies.items():
        original_id, degradation = entry_id.split()
        hits = collection.search(image, len(collection), method="regions", max_distance=700)
        hit_ids = [hit.id.split()[0] for hit in hits]
        relevant_count = hit_ids.count(original_id)
        category_count = sum(_get_category(hit_id) == _get_category(original_id) for hit_id in hit_ids)
        yield degradation, (relevant_count / len(hits), relevant_count / 3, category_count / len(hits))
    collection.remove_many(list(copies))


def _reproduce_paper_2(corel_paths):
    published_results = {
        0: ("95.8, 86.7", "88.8, 70.9"),
        3: ("100, 82.2", "92.6, 81.1"),
        4: ("99.2, 83.3", "94.2, 86.7"),
        5: ("99.2, 84.4", "96.9, 85.6"),
        6: ("99.2, 85.6", "98.1, 86.7"),
        7: ("99.2, 86.7", "95.8, 86.7"),
        8: ("99.2, 86.7", "96.4, 86.7"),
    }
    print_table_row("K", "Brightness, published", "Measured", "Compression, published", "Measured")
    for color_count, published in published_results.items():
        metrics = {degradation: [] for degradation in PAPER_2_DEGRADATIONS}
        with (
            TemporaryDirectory() as directory,
            Collection.create(directory, step=10, methods=["regions"], colours=color_count) as collection,
        ):
            collection.add_many(Item(path.stem, path) for path in corel_paths)
            for seed in range(PAPER_2_SAMPLE_COUNT):
                rng = np.random.default_rng(seed)
                for degradation, query_metrics in _evaluate_paper_2_sample(collection, corel_paths, rng):
                    metrics[degradation].append(query_metrics)
        measured = ["{:.1f}, {:.1f} ({:.1f})".format(*100 * np.mean(rows, 0)) for rows in metrics.values()]
        print_table_row(color_count or "Off", published[0], measured[0], published[1], measured[1])


def _check_categories(collection, image_id, hit_count, **options):
    """Return whether each of the nearest entries is in the category of `image_id`."""
    hits = collection.search_like(image_id, hit_count, **options)
    return [_get_category(hit.id) == _get_category(image_id) for hit in hits]


def _reproduce_paper_3(corel_paths):
    # Method to precision in percent, and cutoff as a fraction of the maximum distance.
    published_results = {
        "histogram-median": (34, 0.002),
        "histogram-edges": (35, 0.002),
        "histogram-laplacian": (40, 0.004),
    }
    print_table_row(
        "Method", "Published", "With the query", "Without it", "Hits at the cutoff", "Precision at the cutoff"
    )
    with (
        TemporaryDirectory() as directory,
        Collection.create(directory, step=10, methods=published_results) as collection,
    ):
        collection.add_many(Item(path.stem, path) for path in corel_paths)
        for method, (published_precision, max_fraction) in published_results.items():
            relevance, cutoff_metrics = [], []
            for path in corel_paths:
                relevance.append(_check_categories(collection, path.stem, PAPER_3_HIT_COUNT, method=method))
                flags = _check_categories(
                    collection, path.stem, 1000, method=method, max_fraction=max_fraction
                )
                cutoff_metrics.append((len(flags) + 1, 100 * np.mean([True, *flags])))
            # Counted as a hit, the query displaces the last one.
            precision_with_query = 100 * np.mean([[True, *flags[:-1]] for flags in relevance])
            print_table_row(
                method,
                published_precision,
                precision_with_query,
                100 * np.mean(relevance),
                *np.mean(cutoff_metrics, 0),
            )


def main():
    """Print the tables of the selected papers."""
    parser = create_parser(__doc__)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("corel_directory", type=Path)
    parser.add_argument("--papers", default="123", help="paper numbers; default: %(default)s")
    args = parser.parse_args()
    corel_paths = sorted(list_image_paths(args.corel_directory), key=lambda path: int(path.stem))
    reproductions = {
        "1": partial(_reproduce_paper_1, list_image_paths(args.image_directory)),
        "2": partial(_reproduce_paper_2, corel_paths),
        "3": partial(_reproduce_paper_3, corel_paths),
    }
    for paper_number in args.papers:
        reproductions[paper_number]()
        print()


if __name__ == "__main__":
    main()
