"""Originals with transparency are found on any background, and white drawings are not blank."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps
from support.images import encode_image, make_test_image
from support.transparency import BACKGROUND_KINDS, flatten_image, make_background, make_cutout, make_drawing

from qbli_faiss import Collection, ImageError, Item, compare_images
from qbli_faiss.features.extraction import extract_columns
from qbli_faiss.features.thumbnail import MAX_THUMBNAIL_BYTES, decode_alpha_layer, is_valid_thumbnail
from qbli_faiss.imaging import compute_content_digest, decode
from qbli_faiss.imaging.decoder import has_content_digest
from qbli_faiss.models.settings import Settings

INDEXED_SEEDS, ABSENT_SEEDS = range(8), range(8, 12)


def make_original(kind, seed):
    return make_drawing(seed) if kind == "drawing" else make_cutout(make_test_image(seed), seed)


def make_logo(text, *, has_icon=False):
    logo = Image.new("RGBA", (400, 300))
    draw = ImageDraw.Draw(logo)
    if has_icon:
        logo.paste(make_test_image(0, (380, 200)), (10, 5))
    font = ImageFont.load_default(60 if has_icon else 140)
    draw.text((200, 250 if has_icon else 150), text, font=font, fill="white", anchor="mm")
    return logo


def get_matches(result):
    return {hit.id: hit.verdict for hit in result if hit.match}


@pytest.fixture(scope="module")
def populated_collection(tmp_path_factory):
    with Collection.create(tmp_path_factory.mktemp("collection"), step=10) as collection:
        collection.add_many(
            Item(f"{kind}-{seed}", make_original(kind, seed))
            for kind in ("cutout", "drawing")
            for seed in INDEXED_SEEDS
        )
        collection.add_many(Item(seed, make_test_image(seed)) for seed in range(100, 120))
        yield collection


@pytest.mark.parametrize(
    ("kind", "background_kind"),
    [
        (kind, background_kind)
        for kind in ("cutout", "drawing")
        for background_kind in BACKGROUND_KINDS
        if (kind, background_kind) != ("drawing", "white")
    ],
)
def test_recall_floor_on_each_background(populated_collection, kind, background_kind):
    def search_copy(seed):
        original = make_original(kind, seed)
        query = flatten_image(original, make_background(background_kind, original.size, seed))
        return get_matches(populated_collection.search(query))

    same_count = sum(search_copy(seed) == {f"{kind}-{seed}": "same"} for seed in INDEXED_SEEDS)

    assert same_count >= (6 if background_kind == "photo" else 7)
    assert [search_copy(seed) for seed in ABSENT_SEEDS] == [{}] * len(ABSENT_SEEDS)


def test_search_finds_transparent_original_flattened_on_black(collection):
    for index in range(10):
        original = ImageOps.autocontrast(make_test_image(index, (400, 400)))
        alpha = Image.new("L", original.size)
        ImageDraw.Draw(alpha).regular_polygon((200, 200, 170), 3 + index % 3, rotation=17 * index, fill=255)
        original.putalpha(alpha)
        collection.add(original, index)
        query = Image.alpha_composite(Image.new("RGBA", original.size, "black"), original).convert("RGB")
        assert get_matches(collection.search(query)) == {str(index): "same"}


def test_search_finds_white_drawing_on_transparent_background(collection):
    logo = encode_image(make_logo("Qb&7"))
    collection.add(logo, "logo")

    assert get_matches(collection.search(logo)) == {"logo": "same"}
    assert collection.preview("logo").convert("L").getextrema() == (0, 255)
    assert collection.original("logo", 400, load=lambda _: logo).convert("L").getextrema() == (0, 255)
    with pytest.raises(ImageError, match="is blank"):
        collection.search(Image.new("RGBA", (100, 100)))


def test_mark_on_a_plain_background_is_a_difference(collection):
    original = make_original("drawing", 0)
    collection.add(original, "drawing-0")
    background = Image.new("RGB", original.size, "navy")
    ImageDraw.Draw(background).text((10, 190), "SALE", "yellow", ImageFont.load_default(36))

    result = collection.search(flatten_image(original, background))

    assert get_matches(result) == {"drawing-0": "edited"}


@pytest.mark.parametrize("has_icon", [False, True])
def test_logos_that_differ_only_in_white_are_distinct(collection, has_icon):
    first, second = (make_logo(text, has_icon=has_icon) for text in ("Qb&7", "Qb&2"))
    smaller = first.resize((320, 240))
    collection.add_many([Item("first", first), Item("second", second), Item("smaller", smaller)])

    assert compare_images(first, smaller).verdict == "same"
    assert compare_images(first, second).verdict != "same"
    assert [[entry.id for entry in group] for group in collection.duplicates()] == [["first", "smaller"]]


def test_transparent_image_is_the_best_copy_of_its_flattened_version(collection):
    original = make_original("cutout", 0)
    flattened = Image.alpha_composite(Image.new("RGBA", original.size, "white"), original).convert("RGB")
    collection.add_many([Item("flattened", flattened), Item("original", original)])

    assert [[entry.id for entry in group] for group in collection.duplicates()] == [["original", "flattened"]]


def test_thumbnail_with_noisy_alpha_fits_and_corruption_is_detected():
    noise = np.random.default_rng(0).integers(0, 256, (256, 256, 4), np.uint8)
    value = next(extract_columns(noise, "noise", Settings(step=10)))[1]["thumbnails"]

    assert len(value) <= MAX_THUMBNAIL_BYTES
    assert decode_alpha_layer(value).alpha.mean() == pytest.approx(127.5, abs=2)
    assert is_valid_thumbnail(value)
    assert not is_valid_thumbnail(value[:-100] + value[-8:])


def test_digest_of_release_0_1_identifies_a_transparent_pillow_image():
    original = make_original("cutout", 0)
    old_digest = compute_content_digest(next(decode(original, side=300, colour=True)).image)

    assert has_content_digest(original, old_digest)
    assert not has_content_digest(make_original("cutout", 1), old_digest)
