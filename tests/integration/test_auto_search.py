import io
from itertools import islice

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.images import encode_image, encode_multipage_tiff, make_random_signatures, make_test_image

from qbli_faiss import ArgumentError, Collection, ImageError, Item, query_signature, signatures
from qbli_faiss.evaluation.datasets import list_sample_images
from qbli_faiss.evaluation.degradations import DEGRADATIONS, degrade, simulate_reproduction
from qbli_faiss.evaluation.synthetic import backgrounds, documents, transforms
from qbli_faiss.geometry.quadrilateral import compute_area, compute_intersection_area

IMAGE_COUNT, QUERY_COUNT = 200, 20
MIN_MATCH_COUNTS = dict.fromkeys(DEGRADATIONS, 19) | {"mixed": 17, "covered_part": 16}
# The outline of a mixed copy is that of the cropped image, so it differs from the corners of the original.
OUTLINED_KINDS = {"page", "framed", "photo", "letter", "nested", "wall", "photocopy"}


@pytest.fixture(scope="module")
def photographs():
    return {
        path.name: transforms.resize_long_side(Image.open(path).convert("RGB"), 300)
        for path in list_sample_images()
    }


@pytest.fixture(scope="module")
def populated_collection(tmp_path_factory, photographs):
    with Collection.create(tmp_path_factory.mktemp("collection")) as populated_collection:
        populated_collection.add_many(
            Item(str(n), make_test_image(n), {"room": {"number": n // 20}}) for n in range(IMAGE_COUNT)
        )
        populated_collection.add_many(Item(name, image) for name, image in photographs.items())
        yield populated_collection


def compute_iou(first, second):
    first, second = np.float32(first), np.float32(second)
    return compute_intersection_area(first, second) / (
        compute_area(first) + compute_area(second) - compute_intersection_area(first, second)
    )


@pytest.mark.parametrize("kind", MIN_MATCH_COUNTS)
def test_recall_floor(populated_collection, photographs, kind):
    rng = np.random.default_rng(1)
    real = ("astronaut.jpg", "camera.jpg", "chelsea.jpg", "coffee.jpg", "retina.jpg", "rocket.jpg")
    originals = [
        *((name, photographs[name]) for name in real),
        *((str(n), make_test_image(n)) for n in range(40)),
    ]
    copies = ((id, copy) for id, image in originals if (copy := degrade(image, kind, rng)))
    match_count, ious = 0, []
    for id, copy in islice(copies, QUERY_COUNT):
        hit = populated_collection.search(copy.image, k=1)[0]
        match_count += hit.id == id and hit.match
        ious += [compute_iou(hit.corners, outline) for outline in copy.outlines]
    assert match_count >= MIN_MATCH_COUNTS[kind]
    assert bool(ious) == (kind in OUTLINED_KINDS | {"mixed"})
    if kind in OUTLINED_KINDS:
        assert np.median(ious) >= 0.9


@pytest.mark.parametrize("degrees", [16, 26, 135])
def test_search_finds_rotation_with_clipped_corners(populated_collection, photographs, degrees):
    queries = [image.rotate(degrees, Image.Resampling.BICUBIC) for image in photographs.values()]
    matches = [
        [hit.id for hit in result if hit.match] for result in populated_collection.search_many(queries)
    ]
    assert matches == [[name] for name in photographs]


def test_search_rejects_absent_images(populated_collection):
    rng = np.random.default_rng(2)
    copies = [degrade(make_test_image(1000 + n), kind, rng) for n, kind in enumerate(DEGRADATIONS)]
    for image in [*(copy.image for copy in copies if copy), documents.render_letter([], rng)[0]]:
        result = populated_collection.search(image, k=3)
        assert len(result) == 3 * len(result.pictures) > 0
        assert not any(hit.match or hit.score >= 0.5 for hit in result)
        assert not any(picture.found for picture in result.pictures)


@pytest.mark.parametrize("transposition", [None, *Image.Transpose])
@pytest.mark.parametrize("negative", [False, True])
def test_hit_reports_orientation_and_polarity(populated_collection, transposition, negative):
    original = make_test_image(3)
    copy = original if transposition is None else original.transpose(transposition)
    hit = populated_collection.search(ImageOps.invert(copy) if negative else copy)[0]
    copy.getexif()[0x0112] = hit.orientation
    assert (hit.id, hit.negative) == ("3", negative)
    assert ImageOps.exif_transpose(copy).tobytes() == original.tobytes()
    corner_labels = Image.new("L", original.size)
    corner_labels.putpixel((0, 0), 255)
    corner_labels = corner_labels if transposition is None else corner_labels.transpose(transposition)
    assert hit.corners[0] == pytest.approx(corner_labels.getbbox()[:2], abs=3)


@pytest.mark.parametrize("format", ["TIFF", "PDF"])
def test_search_reports_each_picture_and_skips_cover_page(populated_collection, format):
    rng = np.random.default_rng(5)
    cover, letter = (
        documents.render_letter([], rng)[0],
        documents.render_letter([make_test_image(7), make_test_image(999), make_test_image(8)], rng)[0],
    )
    cover, letter = (page.resize((documents.PAGE_WIDTH, documents.PAGE_HEIGHT)) for page in (cover, letter))
    result = populated_collection.search(
        encode_image(cover, format, save_all=True, append_images=[letter], dpi=(200, 200)), k=2
    )
    assert [(picture.page, picture.found) for picture in result.pictures] == [
        (2, True),
        (2, False),
        (2, True),
    ]
    assert {hit.id for hit in result[:2]} == {"7", "8"}
    assert [hit.match for hit in result] == [True] * 2 + [False] * 4
    assert sorted(hit.picture for hit in result) == [0, 0, 1, 1, 2, 2]


def test_search_ignores_backdrop_and_color_chart(collection):
    def add_chart(number):
        return backgrounds.add_color_chart(make_test_image(number), np.random.default_rng(0))

    def add_white_backdrop(number, low, high):
        return backgrounds.add_backdrop(make_test_image(number), (255,) * 3, rng, low, high)

    rng = np.random.default_rng(3)
    collection.add_many(
        [
            Item("chart", add_chart(0)),
            Item("far", add_white_backdrop(1, 0.3, 0.5)),
            Item("near", add_white_backdrop(2, 0, 0.05)),
        ]
    )
    for id, image in (
        ("chart", make_test_image(0)),
        ("far", add_white_backdrop(1, 0, 0.05)),
        ("near", add_white_backdrop(2, 0.3, 0.5)),
    ):
        assert [
            hit.id for hit in collection.search(simulate_reproduction(image, rng).image) if hit.match
        ] == [id]
    assert not collection.search(add_chart(5))[0].match


def test_search_matches_all_duplicates_but_not_partial_overlap(collection):
    original, similar = make_test_image(0), make_test_image(0)
    similar.paste(make_test_image(1).crop((0, 0, 300, 130)))
    collection.add_many(Item(f"copy {q}", transforms.compress_jpeg(original, q)) for q in range(30, 100, 5))
    collection.add(similar, "similar")
    result = collection.search(degrade(original, "fax", np.random.default_rng(0)).image, k=20)
    assert [hit.match for hit in result] == [True] * 14 + [False]


def test_k_min_score_and_group_by(populated_collection):
    assert len({hit.id for hit in populated_collection.search(make_test_image(4), k=150)}) == 150
    assert len(populated_collection.search(make_test_image(4), k=10**9)) == len(populated_collection)
    assert [hit.id for hit in populated_collection.search(make_test_image(4), min_score=0.5)] == ["4"]
    for method in ("auto", "signature"):
        hits = populated_collection.search(make_test_image(4), k=14, group_by="room.number", method=method)
        rooms = [hit.metadata["room"]["number"] for hit in hits if hit.metadata]
        assert len(hits) == 14 and len(rooms) == len(set(rooms))
    for options in ({"min_score": 2}, {"min_score": 0.5, "method": "signature"}, {"method": "best"}):
        with pytest.raises(ArgumentError):
            populated_collection.search(make_test_image(4), **options)


def test_hit_distance_equals_signature_distance(populated_collection):
    hit = populated_collection.search(make_test_image(1004, (256, 256)), k=1)[0]
    vector, percent = query_signature(make_test_image(1004, (256, 256)))
    distances = {
        hit.id: hit.distance
        for hit in populated_collection.search_signature(vector, percent, k=len(populated_collection))
    }
    assert hit.distance == pytest.approx(distances[hit.id], rel=0.02)


def test_signature_only_entry_is_ranked_without_verification(collection):
    collection.add(make_test_image(0), "pictured")
    collection.add_signatures(
        ["noise", "bare"], [make_random_signatures(1)[0] * 50, signatures(make_test_image(1))]
    )
    assert [(hit.id, hit.match) for hit in collection.search(make_test_image(1), k=1)] == [("bare", None)]
    assert [hit.match for hit in collection.search(make_test_image(0))] == [True, None, None]


@pytest.mark.parametrize("size", [(2, 1), (1, 900), (3000, 7), (9, 9)])
def test_search_accepts_extreme_dimensions(populated_collection, size):
    image = Image.fromarray((np.indices(size[::-1]).sum(0) * 255 // (sum(size) - 2)).astype(np.uint8))
    assert len(populated_collection.search(image, k=2)) == 2


def test_search_in_empty_collection_returns_no_hits(collection):
    result = collection.search(encode_multipage_tiff(make_test_image(0), make_test_image(1)))
    assert not result and [picture.found for picture in result.pictures] == [False, False]


def test_search_many_streams_results_and_errors_in_order(populated_collection):
    def iter_queries():
        for number in range(10**6):
            with io.BytesIO(b"junk" if number == 2 else encode_image(make_test_image(number))) as file:
                yield file

    first, second, error, fourth = islice(populated_collection.search_many(iter_queries(), k=1, workers=2), 4)
    assert [result[0].id for result in (first, second, fourth)] == ["0", "1", "3"]
    assert isinstance(error, ImageError)


def test_duplicates_are_grouped_once_each(collection):
    rng = np.random.default_rng(0)
    collection.add_many(Item(f"{n:02}", make_test_image(n)) for n in range(70))
    collection.add_many(
        Item(f"05 copy {n:02}", transforms.compress_jpeg(make_test_image(5), 20 + n)) for n in range(20)
    )
    collection.add(transforms.add_frames(make_test_image(9), rng, 2)[0], "framed")
    collection.add(transforms.crop_randomly(make_test_image(60), rng, 0.05, 0.08).rotate(180), "cropped")
    groups = [[entry.id for entry in group] for group in collection.duplicates(workers=2)]
    assert groups == [["05", *(f"05 copy {n:02}" for n in range(20))], ["09", "framed"], ["60", "cropped"]]


def test_preview_falls_back_to_thumbnail_after_source_changes(collection, image_directory):
    id = collection.add(image_directory / "00.png", relative_to=image_directory)
    assert (collection.preview(id, 150).size, collection.preview(id).mode) == ((150, 110), "RGB")
    make_test_image(1).save(image_directory / "00.png")
    thumbnail = collection.preview(id, 300)
    assert (thumbnail.size, thumbnail.mode) == ((300, 220), "RGB")
    assert np.abs(np.asarray(thumbnail, int) - np.asarray(make_test_image(0))).mean() < 6
    assert collection.search(collection.preview(id))[0].match
