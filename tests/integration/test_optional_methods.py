"""Distance search with the optional methods, and registration of a new one."""

import json

import numpy as np
import pytest
from PIL import ImageEnhance
from support.descriptors import VECTOR_METHODS, compute_descriptor
from support.images import make_random_signatures, make_test_image

from qbli_faiss import ArgumentError, Collection, Item
from qbli_faiss.features.base import FeatureExtractor
from qbli_faiss.features.registry import METHODS, Method
from qbli_faiss.models.column_spec import DenseVectorSpec


class ChannelMeanExtractor(FeatureExtractor):
    name = "channel-mean"
    version = 1

    def __init__(self, uses_color):
        self.uses_color = uses_color

    def get_column_spec(self, settings):
        return DenseVectorSpec((self.name,), dimension=3 if self.uses_color else 1, metric="l2")

    def extract_features(self, page, settings):
        return np.asarray(page.picture.image).mean((0, 1)).astype(np.float32).tobytes()


@pytest.fixture
def populated_collection(tmp_path):
    with Collection.create(tmp_path / "collection", step=10, methods=VECTOR_METHODS) as collection:
        collection.add_many(Item(str(seed), make_test_image(seed), {"n": seed}) for seed in range(12))
        collection.add_signatures(["signature-only"], make_random_signatures(1, shape=(9, 19)), [{"n": 0}])
        yield collection


@pytest.mark.parametrize(("uses_color", "channel_count"), [(True, 3), (False, 1)])
def test_registered_method_supports_add_search_and_export(tmp_path, monkeypatch, uses_color, channel_count):
    extractor = ChannelMeanExtractor(uses_color)
    monkeypatch.setitem(METHODS, extractor.name, Method(extractor))
    image = np.zeros((64, 64), np.uint8)
    image[32:] = 100

    with Collection.create(tmp_path / "collection", step=10, methods=[extractor.name]) as collection:
        collection.add(image, "dark")
        collection.add(image + 40, "light")
        hits = collection.search(image + 30, method=extractor.name)
        collection.export(tmp_path / "export")

    assert [hit.id for hit in hits] == ["light", "dark"]
    assert [hit.distance for hit in hits] == pytest.approx(np.array([10, 30]) * channel_count**0.5)
    with Collection.import_from(tmp_path / "export", tmp_path / "imported") as imported:
        assert imported.search_like("dark")[0].distance == pytest.approx(40 * channel_count**0.5)


@pytest.mark.parametrize("method", VECTOR_METHODS)
def test_search_matches_a_numpy_scan(populated_collection, tmp_path, method):
    collection = populated_collection
    query = ImageEnhance.Brightness(make_test_image(3)).enhance(0.9)
    descriptors = np.array([compute_descriptor(method, make_test_image(seed)) for seed in range(12)])
    norm_order = 2 if method == "regions" else 1
    distances = np.linalg.norm(descriptors - compute_descriptor(method, query), norm_order, axis=1)
    collection.rebuild()
    collection.export(tmp_path / "export")

    with Collection.import_from(tmp_path / "export", tmp_path / "imported") as imported:
        for hits in (collection.search(query, 20, method=method), imported.search(query, 20, method=method)):
            assert [hit.distance for hit in hits] == pytest.approx(np.sort(distances), rel=1e-4)
    median_distance = np.median(distances)
    assert len(collection.search(query, 20, method=method, max_distance=median_distance)) == 6
    assert (
        len(collection.search(query, 20, method=method, max_fraction=median_distance / distances.max())) == 6
    )
    assert {hit.id for hit in collection.search(query, method=method, where={"n": {"$lt": 2}})} == {"0", "1"}
    expected_ids = np.argsort(np.linalg.norm(descriptors - descriptors[5], norm_order, axis=1))[1:4]
    assert [hit.id for hit in collection.search_like("5", 3, method=method)] == list(map(str, expected_ids))


def test_rebuild_adds_and_drops_a_method(qbli, image_directory, tmp_path):
    qbli("add", "c", image_directory, "--relative-to", image_directory)
    process = qbli("search", "c", image_directory, "--method", "regions", status=2)
    assert "qbli rebuild --method regions" in process.stderr

    qbli("rebuild", "c", "--method", "regions", "--colours", 4)
    process = qbli(
        "search", "c", image_directory / "03.png", "--method", "regions", "--max-distance", 1, "--json"
    )
    assert [hit["id"] for hit in json.loads(process.stdout)["hits"]] == ["03.png"]
    assert len(json.loads(qbli("like", "c", "03.png", "--json").stdout)["hits"]) == 10

    with Collection.open(tmp_path / "c") as collection:
        collection.rebuild(drop_methods=["regions"], load=lambda entry: pytest.fail("loaded an original"))
    assert not list(tmp_path.rglob("regions*"))


def test_rebuild_stores_methods_in_registry_order(tmp_path):
    with Collection.create(tmp_path / "collection", step=10, methods=["keypoints"]) as collection:
        collection.rebuild(methods=VECTOR_METHODS[::-1])
        assert collection.settings.methods == (*VECTOR_METHODS, "keypoints")


def test_collection_rejects_arguments_incompatible_with_the_method(populated_collection):
    for operation in (
        lambda: populated_collection.search(make_test_image(0), max_distance=5),
        lambda: populated_collection.search_like("signature-only", method="regions"),
        lambda: populated_collection.search_like("0", method="auto"),
        lambda: populated_collection.rebuild(methods=["sift"]),
        lambda: populated_collection.rebuild(colours=2),
    ):
        with pytest.raises(ArgumentError):
            operation()
