"""Duplicate groups in the library, the command line and reports."""

import csv
import json
import random

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps
from support.images import encode_image, encode_multipage_tiff, make_test_image
from support.transparency import make_drawing

from qbli_faiss import ArgumentError, Collection, Entry, Item
from qbli_faiss.evaluation.synthetic import transforms
from qbli_faiss.evaluation.synthetic.families import make_family
from qbli_faiss.features import thumbnail
from qbli_faiss.features.thumbnail import resize_to_thumbnail
from qbli_faiss.imaging.color import composite_on_white
from qbli_faiss.ingest import inputs
from qbli_faiss.search.deduplication import finder, grouping

UNSAFE_TEXT = "=1+1<script>alert(1)</script>"


def list_groups(collection, **options):
    return [[member.id for member in group] for group in collection.duplicates(**options)]


def list_verdicts(collection, **options):
    return [[member.verdict for member in group] for group in collection.duplicates(**options)]


def add_images(collection, **images):
    collection.add_many(Item(id, image) for id, image in images.items())


def draw_icon(glyph):
    image = Image.new("RGBA", (256, 256))
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((16, 16, 240, 240), 40, fill="#2060c0")
    draw.text((128, 128), glyph, font=ImageFont.load_default(150), fill="white", anchor="mm", stroke_width=6)
    return image.resize((72, 72), Image.LANCZOS)


def draw_filled_form(seed):
    rng, font, page = random.Random(seed), ImageFont.load_default(13), Image.new("L", (620, 877), 255)
    draw = ImageDraw.Draw(page)
    draw.rectangle((50, 40, 570, 90), fill=60)
    for row in range(12):
        draw.rectangle((50, 120 + row * 55, 570, 175 + row * 55), outline=0, width=2)
        draw.text((60, 140 + row * 55), f"Field {row}", font=font, fill=0)
        value = "".join(rng.choices("etaoinshrd  ", k=rng.randint(6, 40)))
        draw.text((220, 140 + row * 55), value, font=font, fill=0)
    return page


def draw_invoice(total):
    rng, font, page = random.Random(0), ImageFont.load_default(14), Image.new("L", (800, 1100), 255)
    draw = ImageDraw.Draw(page)
    draw.rectangle((60, 40, 500, 90), fill=60)
    for row in range(30):
        text = "".join(rng.choices("etaoinshrd  ", k=rng.randint(30, 90)))
        draw.text((60, 130 + 30 * row), f"Total: {total}" if row == 10 else text, font=font, fill=0)
    return page


def add_caption(image, text, position=(60, 90)):
    image = image.copy()
    ImageDraw.Draw(image).text(
        position, text, "white", ImageFont.load_default(30), stroke_width=2, stroke_fill=0
    )
    return image


def make_colorway(gray_image, blue, red):
    """Tint the middle of `gray_image` without changing its luma."""
    chroma = [Image.new("L", gray_image.size, 128) for _ in range(2)]
    for channel, level in zip(chroma, (blue, red), strict=True):
        channel.paste(level, (110, 80, 190, 140))
    return Image.merge("YCbCr", [gray_image, *chroma]).convert("RGB")


@pytest.fixture
def add_format_1(collection, monkeypatch):
    def encode_format_1(luma, _picture):
        return cv2.imencode(".jpg", resize_to_thumbnail(luma))[1].tobytes()

    def add_items(items):
        with monkeypatch.context() as patch:
            patch.setattr(thumbnail, "encode_thumbnail", encode_format_1)
            collection.add_many(items)

    return add_items


def test_icons_are_distinct(collection):
    collection.add_many(Item(glyph, draw_icon(glyph)) for glyph in "ABCDEFGHJKLMPRSTVXY4")
    assert list_groups(collection) == []


def test_consecutive_frames_are_distinct(collection):
    frames = make_family("frame", make_test_image(3).convert("RGB"), 0)
    collection.add_many(Item(index, frame) for index, frame in enumerate(frames))
    assert list_groups(collection) == []


def test_filled_forms_group_only_with_their_copies(collection):
    collection.add_many(Item(seed, draw_filled_form(seed)) for seed in range(30))
    collection.add(draw_filled_form(17).resize((434, 614), Image.LANCZOS).rotate(90, expand=True), "copy")
    assert list_groups(collection) == [["17", "copy"]]


def test_originals_reveal_one_changed_digit(collection, tmp_path):
    draw_invoice(1040).save(tmp_path / "first.png")
    draw_invoice(1040).rotate(90, expand=True).save(tmp_path / "copy.jpg", quality=60)
    draw_invoice(1840).save(tmp_path / "second.jpg", quality=60)
    add_images(collection, **{path.stem: path for path in tmp_path.glob("*.*g")})

    assert [set(group) for group in list_groups(collection)] == [{"first", "copy"}]
    collection.remove("copy")
    ((_, member),) = collection.duplicates(include=["edited"])
    (difference,) = member.differences
    assert difference.region == pytest.approx((0.13, 0.39, 0.15, 0.41), abs=0.02)


def test_document_is_decoded_once_for_all_its_pages(collection):
    pages = [make_test_image(seed, (500, 400)).convert("L") for seed in range(3)]
    files = {
        "a": encode_multipage_tiff(*pages, draw_invoice(1040)),
        "b": encode_multipage_tiff(*(page.resize((450, 360)) for page in pages), draw_invoice(1840)),
    }
    add_images(collection, **files)
    loaded_ids = []

    def load_original(entry):
        loaded_ids.append(entry.original_id)
        return files[entry.original_id]

    groups = list_groups(collection, load=load_original, workers=1)

    assert groups == [["a", "b"], ["a#page=2", "b#page=2"], ["a#page=3", "b#page=3"]]
    assert loaded_ids == ["a", "b"]


def test_reoriented_symbol_is_only_a_possible_copy(collection):
    arrow = Image.new("RGB", (300, 300), "white")
    outline = [(40, 120), (160, 120), (160, 60), (270, 150), (160, 240), (160, 180), (40, 180)]
    ImageDraw.Draw(arrow).polygon(outline, "navy")
    add_images(collection, right=arrow, small=arrow.resize((200, 200)), left=ImageOps.mirror(arrow))

    assert list_groups(collection) == [["right", "small"]]
    assert "possible" in list_verdicts(collection, include=["possible"])[0]


def test_best_copy_is_most_complete_then_most_detailed(collection):
    image = make_test_image(1, (600, 440))
    add_images(
        collection,
        cropped=image.crop((30, 22, 570, 418)).resize((648, 475), Image.LANCZOS),
        gray=image.convert("L").resize((660, 484), Image.LANCZOS),
        original=image,
        small=image.resize((300, 220), Image.LANCZOS),
    )
    (group,) = collection.duplicates()
    assert [member.id for member in group] == ["original", "cropped", "small", "gray"]
    assert isinstance(group[0], Entry)
    assert collection.get("original") == group[0]


def test_original_precedes_framed_copy(collection):
    add_images(
        collection, framed=ImageOps.expand(make_test_image(9), 30, "white"), original=make_test_image(9)
    )
    assert list_groups(collection) == [["original", "framed"]]


def test_caption_in_border_is_never_deletable(collection):
    image = make_test_image(2, (600, 440))
    captioned = add_caption(ImageOps.expand(image.resize((300, 220)), 40, "gray"), "Lot 12", (120, 262))
    add_images(collection, captioned=captioned, original=image)
    assert not any("captioned" in group[1:] for group in list_groups(collection))


def test_gray_copy_of_two_colorways_joins_neither(collection):
    gray = make_test_image(4).convert("L").point(lambda level: 60 + level // 2)
    add_images(collection, red=make_colorway(gray, 110, 165), gray=gray.resize((450, 330), Image.LANCZOS))
    assert list_groups(collection) == [["red", "gray"]]
    collection.add(make_colorway(gray, 160, 100), "blue")
    assert list_groups(collection) == []


def test_blank_images_group_only_if_byte_identical(collection):
    white = Image.new("L", (200, 200), 255)
    add_images(collection, a=encode_image(white), b=encode_image(white), c=white.resize((300, 300)))
    add_images(collection, x=encode_multipage_tiff(white, white), y=encode_multipage_tiff(white, white))
    assert list_groups(collection) == [["a", "b"], ["x", "y"], ["x#page=2", "y#page=2"]]


def test_include_lists_edits_and_variants(collection):
    image = make_test_image(5)
    add_images(collection, a=image, b=add_caption(image, "First"))
    assert list_groups(collection) == list_groups(collection, include=["variant"]) == []
    ((_, edit),) = collection.duplicates(include=["edited"])
    left, top, right, bottom = edit.differences[0].region
    assert (edit.verdict, left < 0.3 < right, top < 0.5 < bottom) == ("edited", True, True)
    collection.add(add_caption(image, "Second"), "c")
    assert list_groups(collection, include=["edited"]) == []
    assert list_verdicts(collection, include=["variant"]) == [["same", "variant", "variant"]]


def test_filter_limits_compared_entries(collection):
    image = make_test_image(6)
    collection.add_many(
        Item(index, image.resize((300 - 30 * index, 220 - 22 * index)), {"room": room})
        for index, room in enumerate(["attic", "hall", "hall"])
    )
    assert (
        list_groups(collection, where={"room": "hall"})
        == list_groups(collection, text="hall")
        == [["1", "2"]]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"include": "edited"}, "list"), ({"include": ["copy"]}, "'copy'"), ({"where": {"rom": 1}}, "rom")],
)
def test_invalid_options_raise_before_iteration(collection, options, message):
    collection.add(make_test_image(0), "a", {"room": "hall"})
    with pytest.raises(ArgumentError, match=message):
        collection.duplicates(**options)


def test_format_1_pair_needs_originals(collection, add_format_1, caplog):
    files = {
        "large": encode_image(make_test_image(7)),
        "small": encode_image(make_test_image(7).resize((240, 176))),
    }
    add_format_1(Item(id, content) for id, content in files.items())
    assert list_groups(collection, load=lambda entry: files[entry.id]) == [["large", "small"]]
    assert "omitted" not in caplog.text
    assert list_groups(collection) == []
    assert "Possible duplicate pairs omitted: 1." in caplog.text
    assert list_verdicts(collection, include=["possible"]) == [["same", "possible"]]
    assert list_groups(collection, load=lambda _: files["large"]) == []


def test_format_1_white_drawings_with_one_digest_are_distinct(collection, add_format_1, monkeypatch):
    drawings = {"first": make_drawing(0), "second": make_drawing(1), "copy": make_drawing(0)}
    photo = make_test_image(2)
    with monkeypatch.context() as patch:  # Format 1 read a Pillow image as composited on white.
        patch.setattr(inputs, "copy_image_input", lambda image, _: composite_on_white(image, "RGB"))
        add_format_1(Item(id, drawing) for id, drawing in drawings.items())
    add_format_1([Item("photo 1", photo), Item("photo 2", photo)])

    assert collection.get("first").fingerprint.digest == collection.get("second").fingerprint.digest
    assert list_groups(collection) == [["photo 1", "photo 2"]]
    groups = list_groups(collection, load=lambda entry: drawings.get(entry.id, photo))
    assert groups == [["copy", "first"], ["photo 1", "photo 2"]]


def test_format_1_colorways_are_reread_from_source(collection, add_format_1, tmp_path):
    gray = make_test_image(4).convert("L").point(lambda level: 60 + level // 2)
    red = make_colorway(gray, 110, 165)
    for id, image in {
        "red": red,
        "blue": make_colorway(gray, 160, 100),
        "small": red.resize((240, 176)),
    }.items():
        image.save(tmp_path / f"{id}.png")
        add_format_1([Item(id, tmp_path / f"{id}.png")])
    assert list_groups(collection, include=["possible"]) == [["red", "small"]]


def test_comparison_count_is_linear_in_group_size(collection, monkeypatch):
    judged_pairs, judge_pair = [], grouping.judge_pair
    monkeypatch.setattr(grouping, "judge_pair", lambda *pair: judged_pairs.append(1) or judge_pair(*pair))
    image, progress_calls = make_test_image(8), []
    collection.add_many(Item(quality, transforms.compress_jpeg(image, quality)) for quality in range(50, 90))
    (group,) = collection.duplicates(progress=lambda *counts: progress_calls.append(counts))
    assert (len(group), len(judged_pairs)) == (40, 39)
    assert progress_calls == [(32, 40), (40, 40)]


def test_command_writes_json_and_reports(qbli, tmp_path):
    path = tmp_path / "a.png"
    make_test_image(0).save(path)
    with Collection.create(tmp_path / "c", shards=2) as collection:
        add_images(collection, a=path, **{UNSAFE_TEXT: np.asarray(make_test_image(0).resize((240, 176)))})
    group = json.loads(qbli("duplicates", "c", "--json", "--report", "out.csv").stdout)
    assert group["ids"] == ["a", UNSAFE_TEXT]
    assert [(m["verdict"], m["width"], m["file_size"]) for m in group["members"]] == [
        ("same", 300, path.stat().st_size),
        ("same", 240, None),
    ]
    best, copy = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert (best["best"], best["source"], best["verdict"]) == ("true", str(path), "same")
    assert (copy["best"], copy["id"], copy["group"]) == ("false", f"'{UNSAFE_TEXT}", "1")
    output = qbli("duplicates", "c", "--include", "edited", "--report", "out.html").stdout
    assert output.splitlines()[0] == f"group 1\ta\t300 x 220\tbest\t{path.stat().st_size}\t{path}"
    html = (tmp_path / "out.html").read_text("utf-8-sig")
    assert (html.count("<img"), html.count('class="best"'), html.count("<script")) == (2, 1, 0)


@pytest.mark.parametrize("shards", [None, 3])
def test_groups_stream_before_the_scan_ends(tmp_path, monkeypatch, shards):
    monkeypatch.setattr(finder, "BATCH_SIZE", 2)
    monkeypatch.setattr(finder, "BATCHES_PER_WORKER", 1)
    completed_counts = []
    with Collection.create(tmp_path / "collection", shards=shards) as collection:
        collection.add_many(Item(f"a{seed}", make_test_image(seed)) for seed in range(8))
        collection.add_many(Item(f"b{seed}", make_test_image(seed).resize((200, 147))) for seed in (0, 7))

        groups = collection.duplicates(workers=1, progress=lambda count, _: completed_counts.append(count))

        assert [member.id for member in next(groups)] == ["a0", "b0"]
        assert completed_counts[-1] == 3
        assert [[member.id for member in group] for group in groups] == [["a7", "b7"]]
        assert completed_counts == sorted(completed_counts) and completed_counts[-1] == 10


def test_identical_file_with_metadata_is_the_best_copy(collection):
    content = encode_image(make_test_image(0))
    collection.add_many([Item("a", content), Item("b", content, {"title": "Vase"})])
    assert list_groups(collection) == [["b", "a"]]
