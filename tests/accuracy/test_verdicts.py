from itertools import combinations, product

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps
from support.images import make_test_image

from qbli_faiss import Collection, Item, compare_images
from qbli_faiss.evaluation.datasets import list_sample_images
from qbli_faiss.evaluation.degradations import degrade
from qbli_faiss.evaluation.synthetic.edits import EDITS, rotate_hue
from qbli_faiss.evaluation.synthetic.families import FAMILIES, make_family
from qbli_faiss.evaluation.synthetic.transforms import compress_jpeg, resize_long_side
from qbli_faiss.search.rerankers import verdicts

PHOTOS = {path.stem: resize_long_side(Image.open(path).convert("RGB"), 384) for path in list_sample_images()}
COLOR_PHOTOS = [PHOTOS[name] for name in ("astronaut", "chelsea", "coffee", "rocket")]


def get_verdicts(collection, image, **options):
    return {hit.id: hit.verdict for hit in collection.search(image, **options) if hit.verdict != "different"}


def get_matched_ids(collection, image, **options):
    return [hit.id for hit in collection.search(image, **options) if hit.match]


def reduce_image(image):
    return compress_jpeg(resize_long_side(image, 0.75 * max(image.size)), 70)


def draw_filled_form(seed):
    rng, font, page = np.random.default_rng(seed), ImageFont.load_default(13), Image.new("L", (620, 877), 255)
    draw = ImageDraw.Draw(page)
    draw.rectangle((50, 40, 570, 90), fill=60)
    for row in range(12):
        draw.rectangle((50, 120 + row * 55, 570, 175 + row * 55), outline=0, width=2)
        draw.text((60, 140 + row * 55), f"Field {row}", font=font, fill=0)
        draw.text(
            (220, 140 + row * 55), "".join(rng.choice(list("etaoinshrd  "), rng.integers(6, 41))), 0, font
        )
    return page


def test_only_right_family_member_matches(collection):
    right_count = wrong_count = 0
    for seed, kind in enumerate(FAMILIES):
        members = make_family(kind, COLOR_PHOTOS[seed % 4], seed, 5)
        collection.add_many((Item(index, members[index]) for index in range(4)), replace=True)
        right_count += sum(
            get_matched_ids(collection, reduce_image(members[n])) == [str(n)] for n in range(4)
        )
        wrong_count += bool(get_matched_ids(collection, reduce_image(members[4])))
    assert right_count >= 46 and wrong_count <= 1


@pytest.mark.parametrize("shards", [None, 3])
def test_filter_and_exclusion_never_turn_variant_into_match(tmp_path, shards):
    members = make_family("poster", PHOTOS["coffee"], 1)
    with Collection.create(tmp_path / "collection", shards=shards) as collection:
        collection.add_many(Item(index, member, {"n": index}) for index, member in enumerate(members))
        query = reduce_image(members[0])
        assert get_verdicts(collection, query) == {"0": "same"} | dict.fromkeys("123", "variant")
        assert get_verdicts(collection, query, exclude=["0"]) == dict.fromkeys("123", "variant")
        assert get_verdicts(collection, query, where={"n": 2}) == {"2": "variant"}


def test_colorway_needs_color_to_be_identified(collection):
    def paint(*chroma):
        luma = PHOTOS["astronaut"].convert("L").point(lambda level: 70 + level // 2)
        return Image.merge("YCbCr", (luma, *(Image.new("L", luma.size, level) for level in chroma))).convert(
            "RGB"
        )

    colorways = {"red": paint(108, 168), "blue": paint(165, 110), "green": paint(105, 100)}
    collection.add_many(Item(name, image) for name, image in colorways.items())
    result = collection.search(reduce_image(colorways["blue"]))
    assert [(hit.id, hit.verdict) for hit in result if hit.match] == [("blue", "same")]
    assert not result.pictures[0].ambiguous
    assert all("color" in {difference.kind for difference in hit.differences} for hit in result[1:])
    result = collection.search(colorways["blue"].convert("L"))
    assert [hit.verdict for hit in result] == ["same"] * 3 and result.pictures[0].ambiguous


def test_hue_rotations_of_photograph_are_distinct(collection):
    images = [rotate_hue(PHOTOS["astronaut"], quarter / 4) for quarter in range(4)]
    collection.add_many(Item(index, image) for index, image in enumerate(images))
    assert [get_matched_ids(collection, image.resize((230, 230))) for image in images] == [
        [n] for n in "0123"
    ]


def test_duplicates_of_one_image_are_not_ambiguous(collection):
    collection.add_many(Item(quality, compress_jpeg(PHOTOS["coffee"], quality)) for quality in (30, 60, 90))
    result = collection.search(reduce_image(PHOTOS["coffee"]))
    assert [hit.verdict for hit in result] == ["same"] * 3 and not result.pictures[0].ambiguous


def test_copy_of_a_match_also_matches_if_their_alignments_disagree(collection, monkeypatch):
    monkeypatch.setattr(verdicts, "relate_entries", lambda *_: None)
    collection.add_many([Item("large", PHOTOS["coffee"]), Item("small", reduce_image(PHOTOS["coffee"]))])
    assert get_verdicts(collection, compress_jpeg(PHOTOS["coffee"], 50)) == {"large": "same", "small": "same"}


def test_part_under_large_captions_matches_only_its_original(collection):
    collection.add_many(Item(name, photo) for name, photo in PHOTOS.items())
    match_count = 0
    for name, seed in product(("astronaut", "chelsea", "coffee", "rocket"), range(6, 12)):
        query = degrade(PHOTOS[name], "covered_part", np.random.default_rng(seed)).image
        match_count += get_matched_ids(collection, query) == [name]
        assert get_matched_ids(collection, query, exclude=[name]) == []
    assert match_count >= 22  # of 24; the classifier alone accepts 16


def test_absent_filled_form_matches_no_other(collection):
    collection.add_many(Item(seed, draw_filled_form(seed)) for seed in range(60))
    assert get_matched_ids(collection, draw_filled_form(1000)) == []
    assert get_matched_ids(collection, reduce_image(draw_filled_form(41))) == ["41"]


def test_difference_locates_sticker(collection):
    collection.add(image := make_test_image(0, (400, 300)), "original")
    ImageDraw.Draw(image).ellipse((280, 60, 340, 120), "yellow", "black", 3)
    hit = collection.search(ImageOps.mirror(image))[0]
    assert (hit.verdict, hit.match) == ("edited", True) and hit.score >= 0.5
    region = next(difference.region for difference in hit.differences if difference.kind == "content")
    assert region == pytest.approx((0.7, 0.2, 0.85, 0.4), abs=0.1)


@pytest.mark.parametrize("kind", [*EDITS, "fax", "halftone", "tiny64", "scan"])
def test_verdict_of_entry_without_siblings(collection, kind):
    collection.add_many(Item(index, photo) for index, photo in enumerate(COLOR_PHOTOS))
    rng, expected = np.random.default_rng(0), "edited" if kind in EDITS else "same"
    queries = [
        reduce_image(EDITS[kind](photo, rng)) if kind in EDITS else degrade(photo, kind, rng).image
        for photo in COLOR_PHOTOS * 3
    ]
    assert sum(result[0].verdict == expected for result in collection.search_many(queries)) >= 11


def test_featureless_images_do_not_match_one_another(collection):
    def draw_gradient(dark, light, make_ramp=Image.linear_gradient):
        return ImageOps.colorize(make_ramp("L").resize((400, 300)), dark, light)

    def draw_speck(level, x):
        image = Image.new("L", (400, 300), level)
        ImageDraw.Draw(image).ellipse((x, 150, x + 4, 154), 0)
        return image

    images = [
        draw_gradient("black", "white"),
        draw_gradient("navy", "white", Image.radial_gradient),
        draw_speck(250, 200),
    ]
    collection.add_many(Item(index, image) for index, image in enumerate(images))
    queries = [
        draw_gradient("gray", "silver"),
        draw_gradient("maroon", "orange"),
        draw_gradient("black", "silver", Image.radial_gradient),
        draw_speck(235, 201),
    ]
    assert [get_matched_ids(collection, query) for query in queries] == [[]] * 4


def test_absent_member_does_not_match_entries_that_share_only_its_template(collection):
    def make_card(seed):
        card = draw_filled_form(0).convert("RGB").resize((300, 420))
        card.paste(make_test_image(seed).convert("RGB").resize((240, 190)), (30, 50))
        return card

    collection.add_many(Item(seed, make_card(seed)) for seed in range(12))
    rng = np.random.default_rng(0)
    matched_ids = [
        get_matched_ids(collection, degrade(make_card(seed), "snapshot", rng).image) for seed in range(8, 20)
    ]
    assert matched_ids == [[str(seed)] for seed in range(8, 12)] + [[]] * 8


@pytest.mark.parametrize(("contrast", "photo_count"), [(1, 10), (0.4, 5)])
def test_template_with_another_picture_is_not_same(contrast, photo_count):
    photos = [ImageEnhance.Contrast(photo).enhance(contrast) for photo in PHOTOS.values()]
    stamps = [make_family("stamp", photo, 0, 1)[0] for photo in photos[:photo_count]]
    assert "same" not in {compare_images(*pair).verdict for pair in combinations(stamps, 2)}
    assert {compare_images(stamp, reduce_image(stamp)).verdict for stamp in stamps} == {"same"}


def test_caption_across_the_width_is_not_a_page_boundary(collection):
    collection.add_many(Item(index, photo) for index, photo in enumerate(COLOR_PHOTOS))
    for photo, level in product(COLOR_PHOTOS, (0, 255)):
        draw, (width, height) = ImageDraw.Draw(query := photo.copy()), photo.size
        draw.rectangle((0, 0.04 * height, width, 0.36 * height), (level,) * 3)
        draw.text((9, 0.1 * height), "ARCHIVE COPY", (255 - level,) * 3, ImageFont.load_default(48))
        assert collection.search(reduce_image(query))[0].verdict == "edited"
