"""Write format_1.tar.xz beside this script.

The fixtures are evidence only if release 0.1.0 (commit 63114b9) wrote them, so this script uses that
release's API and refuses any other. With a checkout of that commit:

    PYTHONPATH=CHECKOUT python tests/compatibility/generate_format_1.py
"""

import json
import shutil
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from qbli_faiss import Collection

OUTPUT_DIRECTORY = Path(__file__).parent
# A collection records the absolute root of its relative sources, so this path is fixed.
BUILD_DIRECTORY = Path("/tmp/qbli-format-1")
ORIGINALS, QUERIES = BUILD_DIRECTORY / "originals", BUILD_DIRECTORY / "queries"

IMAGE_SIZE = (288, 216)
RANKING_METHODS = ["regions", "histogram-median", "histogram-edges", "histogram-laplacian"]
ALL_METHODS = [*RANKING_METHODS, "keypoints"]
COLLECTION_OPTIONS = {
    "plain": {},
    "all_methods": {"methods": ALL_METHODS},
    "sharded": {"methods": ALL_METHODS, "shards": 2},
    "custom_settings": {
        "metric": "l2",
        "wavelet": "db2",
        "levels": 4,
        "step": 5,
        "methods": ["regions"],
        "colours": 4,
    },
}
FILTERS = [
    {"where": {"category": "print"}},
    {"where": {"year": {"$gte": 1905, "$lt": 1909}}},
    {"where": {"room.floor": 1}},
    {"where": {"tags": "tag-2"}},
    {"where": {"on_display": True}},
    {"where": {"declared_only": "value"}},
    {"text": "sevres"},
]


def make_image(seed):
    """Return colored polygons at many scales over a smooth background."""
    rng = np.random.default_rng(seed)
    background = Image.fromarray(rng.integers(0, 256, (4, 5, 3), np.uint8))
    image = background.resize(IMAGE_SIZE, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for radius in np.geomspace(60, 4, 110):
        vertices = rng.random(2) * IMAGE_SIZE + rng.uniform(-radius, radius, (rng.integers(3, 7), 2))
        draw.polygon([tuple(vertex) for vertex in vertices], tuple(rng.integers(0, 256, 3).tolist()))
    return image


def write_images():
    ORIGINALS.mkdir(parents=True)
    QUERIES.mkdir()
    for index in range(10):
        make_image(index).save(ORIGINALS / f"{index:02}.jpg", quality=80)
    first_page, second_page = (make_image(seed).quantize(64).convert("RGB") for seed in (20, 21))
    first_page.save(
        ORIGINALS / "document.tif", save_all=True, append_images=[second_page], compression="tiff_deflate"
    )
    make_image(1).resize((200, 150)).save(QUERIES / "resized.jpg", quality=70)
    make_image(8).transpose(Image.Transpose.ROTATE_90).save(QUERIES / "rotated_pending.jpg", quality=70)
    make_image(3).save(QUERIES / "deleted.jpg", quality=70)
    second_page.save(QUERIES / "second_page.jpg", quality=70)
    page = Image.new("RGB", (480, 400), "white")
    page.paste(make_image(5), (70, 110))
    page.save(QUERIES / "embedded.jpg", quality=70)


def make_metadata(index):
    return {
        "title": "Sèvres vase" if index % 4 == 1 else f"Object {index}",
        "category": ["painting", "print"][index % 2],
        "year": 1900 + index,
        "weight": index / 4,
        "on_display": index % 3 == 0,
        "tags": [f"tag-{index % 3}", "common"],
        "room": {"floor": index % 2},
        "note": None,
    }


def populate_collection(collection):
    def add_file(name, index):
        collection.add(ORIGINALS / name, metadata=make_metadata(index), relative_to=ORIGINALS)

    for index in range(8):
        add_file(f"{index:02}.jpg", index)
    add_file("document.tif", 12)
    signatures = np.random.default_rng(0).random((1, *collection.settings.shape), np.float32).round(2)
    collection.add_signatures(["signature-only"], signatures, [make_metadata(13)])
    collection.rebuild()  # moves the pending rows into a segment
    collection.remove("03.jpg")
    collection.update("02.jpg", {"title": "Updated"}, merge=True)
    add_file("08.jpg", 8)
    add_file("09.jpg", 9)
    info = collection.info()
    assert (info.segments, info.pending, info.deleted) == (info.shards, 2, 1), info


def record_expectations(collection):
    """Return the expected behavior, without the scores, which depend on the verifier's weights."""
    methods = collection.settings.methods
    rankings, matches = [], []
    for query in sorted(QUERIES.iterdir()):
        for method in ["signature", *(name for name in methods if name in RANKING_METHODS)]:
            hits = [[hit.id, hit.distance] for hit in collection.search(query, 3, method=method)]
            rankings.append({"query": query.name, "method": method, "hits": hits})
        for method in ["auto", *(name for name in methods if name == "keypoints")]:
            hits = [hit for hit in collection.search(query, 3, method=method) if hit.match]
            assert len(hits) == (query.name != "deleted.jpg"), (query, method, hits)
            records = [{"id": h.id, "corners": h.corners, "orientation": h.orientation} for h in hits]
            matches.append({"query": query.name, "method": method, "hits": records})
    return {
        "info": collection.info().to_json(),
        "entries": [entry.to_json() for entry in collection],
        "filters": [
            {"options": options, "ids": [entry.id for entry in collection.list(**options)]}
            for options in FILTERS
        ],
        "rankings": rankings,
        "matches": matches,
    }


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    if find_spec("qbli_faiss.storage") or find_spec("qbli_faiss.store.serialization"):
        sys.exit("PYTHONPATH must name a checkout of commit 63114b9")
    BUILD_DIRECTORY.mkdir()
    try:
        write_images()
        expected = {}
        for name, options in COLLECTION_OPTIONS.items():
            path = BUILD_DIRECTORY / "collections" / name
            with Collection.create(path, fields=["declared_only"], **options) as collection:
                populate_collection(collection)
                collection.export(BUILD_DIRECTORY / "exports" / name)
                expected[name] = record_expectations(collection)
        (BUILD_DIRECTORY / "expected.json").write_text(json.dumps(expected, indent=1))
        with tarfile.open(OUTPUT_DIRECTORY / "format_1.tar.xz", "w:xz", preset=9) as archive:
            for path in sorted(BUILD_DIRECTORY.iterdir()):
                archive.add(path, path.name, filter=remove_owner)
    finally:
        shutil.rmtree(BUILD_DIRECTORY)


if __name__ == "__main__":
    main()
