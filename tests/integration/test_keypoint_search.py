import numpy as np
import pytest
from PIL import Image, ImageOps
from support.images import make_random_signatures, make_test_image

from qbli_faiss import ArgumentError, Collection, Item
from qbli_faiss.evaluation.degradations import degrade
from qbli_faiss.evaluation.synthetic import backgrounds, transforms
from qbli_faiss.features.local_descriptors.hessian_detector import detect_keypoints

IMAGE_COUNT = 60


@pytest.fixture(scope="module")
def populated_collection(tmp_path_factory):
    with Collection.create(tmp_path_factory.mktemp("collection")) as populated_collection:
        populated_collection.add_many(Item(str(n), make_test_image(n), {"n": n}) for n in range(IMAGE_COUNT))
        yield populated_collection


def make_partial_copy(number):
    return degrade(make_test_image(number), "detail", np.random.default_rng(number)).image


def get_matched_ids(collection, image, **options):
    return [hit.id for hit in collection.search(image, **options) if hit.match]


@pytest.mark.parametrize("sigma", [2, 3.5, 7])
def test_detect_keypoints_locates_blob_position_and_scale(sigma):
    y, x = np.indices((120, 160)) + 0.5
    image = np.uint8(40 + 200 * np.exp(-((x - 70.3) ** 2 + (y - 55.8) ** 2) / (2 * sigma**2)))
    found = detect_keypoints(image, 100, 0)
    x, y, scale, _ = found[found[:, 3].argmax()]
    assert (x, y) == pytest.approx((70.3, 55.8), abs=0.3) and scale == pytest.approx(sigma, rel=0.1)


def test_search_matches_partial_copies_only_of_indexed_images(populated_collection):
    assert (
        sum(get_matched_ids(populated_collection, make_partial_copy(n)) == [str(n)] for n in range(30)) >= 28
    )
    assert not any(get_matched_ids(populated_collection, make_partial_copy(1000 + n)) for n in range(30))


@pytest.mark.parametrize("mirrored", [False, True])
def test_partial_copy_reports_corners_of_whole_image(populated_collection, mirrored):
    part = make_test_image(3).crop((100, 60, 250, 170)).resize((300, 220))
    hit = populated_collection.search(ImageOps.mirror(part) if mirrored else part, method="keypoints")[0]
    corners = np.array([(-200, -120), (400, -120), (400, 320), (-200, 320)])
    assert (hit.id, hit.match, hit.orientation) == ("3", True, 1 + mirrored)
    assert np.abs(hit.corners - (corners * (-1, 1) + (300, 0) if mirrored else corners)).max() < 10


def test_search_finds_pictures_in_clutter(populated_collection):
    scene = make_test_image(2000, (640, 480))
    outlines = {
        "4": [(60, 40), (300, 90), (280, 260), (30, 230)],
        "5": [(560, 200), (600, 440), (400, 460), (380, 230)],
    }
    for id, outline in outlines.items():
        transforms.paste_in_perspective(make_test_image(int(id)), scene, np.array(outline, float))
    scene.paste(make_test_image(2001, (120, 120)), (220, 30))
    hits = {hit.id: hit.corners for hit in populated_collection.search(scene) if hit.match}
    assert hits.keys() == outlines.keys()
    assert max(np.abs(np.subtract(hits[id], outlines[id])).max() for id in hits) < 8


def test_search_rejects_shared_frame_or_chart(tmp_path):
    stages = [backgrounds.add_color_chart, lambda image, rng: transforms.add_frames(image, rng, 3)[0]]
    with Collection.create(tmp_path / "c") as collection:
        for seed in range(12):
            original, other = (
                stages[seed % 2](make_test_image(n + seed), np.random.default_rng(seed)) for n in (0, 100)
            )
            collection.add(original, str(seed))
            assert get_matched_ids(collection, original, method="keypoints") == [str(seed)]
            assert not get_matched_ids(collection, other)


def test_keypoint_index_survives_mutations_and_maintenance(collection, image_directory, tmp_path, qbli):
    collection.rebuild(drop_methods=["keypoints"])
    collection.add_many(image_directory, relative_to=image_directory)
    collection.add_signatures(["bare"], make_random_signatures(1))
    make_partial_copy(3).save(tmp_path / "detail.png")
    assert "--method keypoints" in qbli("search", collection.path, "detail.png").stderr
    with pytest.raises(ArgumentError, match="rebuild --method keypoints"):
        collection.search(make_partial_copy(3), method="keypoints")
    collection.rebuild(methods=["keypoints"])
    collection.add(make_test_image(3), "twin", {"copy": True})
    assert sorted(get_matched_ids(collection, make_partial_copy(3))) == ["03.png", "twin"]
    assert get_matched_ids(collection, make_partial_copy(3), where={"copy": True}) == ["twin"]
    collection.remove("03.png")
    assert get_matched_ids(collection, make_partial_copy(3)) == ["twin"]
    collection.rebuild()
    collection.backup(tmp_path / "copy")
    collection.export(tmp_path / "export")
    for other in (
        Collection.open(tmp_path / "copy"),
        Collection.import_from(tmp_path / "export", tmp_path / "new"),
    ):
        assert get_matched_ids(other, make_partial_copy(3)) == ["twin"]
    next(collection.path.rglob("keypoints.postings.npy")).write_bytes(b"")
    assert "keypoints.postings" in collection.check().damage[0]


@pytest.mark.parametrize("size", [(2, 1), (1, 900), (3000, 7), (30, 30)])
def test_keypoints_accept_extreme_dimensions(tmp_path, size):
    image = Image.fromarray((np.indices(size[::-1]).sum(0) * 255 // (sum(size) - 2)).astype(np.uint8))
    with Collection.create(tmp_path / "c") as collection:
        collection.add(image, "odd")
        collection.rebuild()
        assert (
            len(collection.search(image, method="keypoints"))
            == len(collection.search(make_test_image(0)))
            == 1
        )
