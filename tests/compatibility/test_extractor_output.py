"""The extractors reproduce the descriptors of release 0.1.0.

Tolerances allow for rounding on other CPUs. If one of these fails after an intended change, increment
the `version` of that column's extractor.
"""

import hashlib
import io
import json
from importlib.resources import files
from itertools import pairwise

import numpy as np
import pytest
from format_1_fixtures import extract_fixture
from PIL import Image

from qbli_faiss import Collection
from qbli_faiss.features.registry import get_all_extractors

# Append a line for new weights. Never edit one.
KEYPOINT_WEIGHTS_SHA256_BY_VERSION = {
    1: "8d42b4afd8f2358f520a085007fe98cb67d8d840d976a8d982b475b66cb56ed3",
}
KEYPOINT_RECORD = np.dtype([("code", np.uint8, 12), ("location", "<u4")])


@pytest.fixture(scope="module")
def export_pairs(tmp_path_factory):
    """By fixture name: the old export, and an export of the same originals extracted now."""
    pairs = {}
    for name in ("all_methods", "custom_settings"):
        directory = tmp_path_factory.mktemp(name)
        fixture = extract_fixture(name, directory)
        settings = json.loads((fixture.export_path / "collection.json").read_text())["settings"]
        with Collection.create(directory / "collection", **settings) as collection:
            collection.add_many(fixture.originals, relative_to=fixture.originals)
            collection.export(directory / "export")
        pairs[name] = fixture.export_path, directory / "export"
    return pairs


def load_column(export_path, column):
    """Return the column's values by id, for the entries that have an image."""
    values = np.load(export_path / f"{column}.npy")
    if (offsets_path := export_path / f"{column}.offsets.npy").exists():
        values = [values[start:stop] for start, stop in pairwise(np.load(offsets_path))]
    entries = map(json.loads, (export_path / "entries.jsonl").read_text().splitlines())
    return {entry["id"]: value for entry, value in zip(entries, values, strict=True) if entry["width"]}


def load_value_pairs(export_pair, column):
    expected, actual = (load_column(export_path, column) for export_path in export_pair)
    assert len(expected) == 11
    return [(actual[id], value) for id, value in expected.items()]


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("all_methods", "signatures"),
        ("all_methods", "regions"),
        ("all_methods", "histogram-median"),
        ("all_methods", "histogram-edges"),
        ("all_methods", "histogram-laplacian"),
        ("custom_settings", "signatures"),
        ("custom_settings", "regions"),
    ],
)
def test_vectors_match_version_1(export_pairs, name, column):
    for actual, expected in load_value_pairs(export_pairs[name], column):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_thumbnails_add_color_and_resolution_to_version_1(export_pairs):
    for value, old_value in load_value_pairs(export_pairs["all_methods"], "thumbnails"):
        thumbnail, old_thumbnail = Image.open(io.BytesIO(value)), Image.open(io.BytesIO(old_value))

        assert (thumbnail.format, thumbnail.mode, thumbnail.size) == ("JPEG", "RGB", (256, 256))
        assert (old_thumbnail.mode, old_thumbnail.size) == ("L", (128, 128))
        luma = np.asarray(thumbnail.convert("L").reduce(2), float)
        assert np.abs(luma - np.asarray(old_thumbnail)).mean() < 6  # JPEG noise of both


def test_layouts_match_version_1(export_pairs):
    for pair in load_value_pairs(export_pairs["all_methods"], "layouts"):
        actual, expected = (value.view(np.int8).astype(int) for value in pair)
        np.testing.assert_allclose(actual, expected, atol=1)
        assert np.mean(actual != expected) < 0.03


def test_keypoints_match_version_1(export_pairs):
    for pair in load_value_pairs(export_pairs["all_methods"], "keypoints"):
        actual, expected = (value.view(KEYPOINT_RECORD) for value in pair)
        # Rounding can reorder keypoints, move one to the next bin, or flip a bit whose value is near zero.
        same_location = expected["location"][:, None] == actual["location"]
        hamming_distances = np.bitwise_count(expected["code"][:, None] ^ actual["code"]).sum(2)
        assert len(actual) == pytest.approx(len(expected), rel=0.02)
        assert (same_location & (hamming_distances <= 2)).any(1).mean() > 0.97


def test_keypoint_weights_match_the_extractor_version():
    digest = hashlib.sha256(
        files("qbli_faiss.features.local_descriptors").joinpath("projection.npy").read_bytes()
    ).hexdigest()

    assert digest == KEYPOINT_WEIGHTS_SHA256_BY_VERSION[get_all_extractors()["keypoints"].version]
