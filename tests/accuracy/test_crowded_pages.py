import io
import os
import threading

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from support.images import encode_image, encode_multipage_tiff, make_test_image

from qbli_faiss import Collection, Item
from qbli_faiss.evaluation.measuring import evaluate
from qbli_faiss.evaluation.synthetic.pages import PAGE_RENDERERS
from qbli_faiss.reporting.labels import TRUNCATION_NOTICE
from qbli_faiss.reporting.search_report import open_search_report
from qbli_faiss.search import auto, crowded_pages

IMAGES = [make_test_image(5000 + index) for index in range(60)]


@pytest.fixture(scope="module")
def indexed_collection(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    for index, image in enumerate(IMAGES):
        image.save(directory / f"{index}.png", compress_level=1)
    with Collection.create(directory / "collection") as collection:
        collection.add_many(Item(index, directory / f"{index}.png") for index in range(len(IMAGES)))
        yield collection


def get_matched_indexes(result):
    """Return the matched ids as integers, ordered by picture."""
    return [int(hit.id) for hit in sorted(result, key=lambda hit: hit.picture) if hit.match]


def build_grid_page(images, column_count=4, cell_size=240, gap=30):
    pitch = cell_size + gap
    page = Image.new(
        "RGB", (column_count * pitch + gap, -(-len(images) // column_count) * pitch + gap), "white"
    )
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        page.paste(ImageOps.contain(image, (cell_size, cell_size)), (gap + column * pitch, gap + row * pitch))
    return page


@pytest.mark.parametrize(
    ("image_count", "column_count", "cell_size", "gap"),
    [(20, 4, 460, 115), (60, 6, 260, 70), (24, 6, 200, 3), (30, 1, 300, 60)],
    ids=["contact_sheet_20", "contact_sheet_60", "tight_grid", "tall_page"],
)
def test_search_finds_every_image_in_reading_order(
    indexed_collection, image_count, column_count, cell_size, gap
):
    result = indexed_collection.search(build_grid_page(IMAGES[:image_count], column_count, cell_size, gap))
    assert get_matched_indexes(result) == list(range(image_count))
    assert (len(result.pictures), result.truncated) == (image_count, False)
    for hit in filter(lambda hit: hit.match, result):
        row, column = divmod(int(hit.id), column_count)
        expected_corner = gap + column * (cell_size + gap), gap + row * (cell_size + gap)
        assert hit.corners[0] == pytest.approx(expected_corner, abs=4)


@pytest.mark.parametrize("kind", PAGE_RENDERERS)
def test_recall_floor_of_page_kind(indexed_collection, kind):
    match_count = 0
    for seed in range(3):
        matched = get_matched_indexes(
            indexed_collection.search(PAGE_RENDERERS[kind](IMAGES[:20], np.random.default_rng(seed)))
        )
        assert set(matched) <= set(range(20))
        match_count += len(set(matched))
    assert match_count >= 57


def test_reading_order_follows_skewed_rows(indexed_collection):
    page = build_grid_page(IMAGES[:24], 8).rotate(5, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    assert get_matched_indexes(indexed_collection.search(page)) == list(range(24))


@pytest.mark.parametrize("absent_indexes", [{2, 7}, set(range(12))], ids=["some", "all"])
def test_absent_images_are_listed_as_unmatched(indexed_collection, absent_indexes):
    images = [make_test_image(index) if index in absent_indexes else IMAGES[index] for index in range(12)]
    result = indexed_collection.search(build_grid_page(images))
    assert [picture.found for picture in result.pictures] == [
        index not in absent_indexes for index in range(12)
    ]


def test_clutter_is_not_listed(indexed_collection):
    scene = Image.new("RGB", (640, 480), (190, 150, 90))
    scene.paste(IMAGES[0].resize((380, 280)), (30, 100))
    ImageDraw.Draw(scene).rectangle((440, 120, 610, 380), "white")
    assert [picture.found for picture in indexed_collection.search(scene).pictures] == [True]


def test_indexed_sheet_matches_as_one_picture(collection):
    page = build_grid_page(IMAGES[:12])
    collection.add_many([Item("sheet", page), *(Item(index, IMAGES[index]) for index in range(12))])
    result = collection.search(page)
    assert (result[0].id, result[0].verdict, len(result.pictures)) == ("sheet", "same", 1)


def test_each_crowded_page_of_a_file_object_is_divided(indexed_collection):
    pages = build_grid_page(IMAGES[:12]), IMAGES[12].copy(), build_grid_page(IMAGES[13:25])
    result = indexed_collection.search(io.BytesIO(encode_multipage_tiff(*pages)))
    assert get_matched_indexes(result) == list(range(25))
    assert [picture.page for picture in result.pictures] == [1] * 12 + [2] + [3] * 12


def test_named_pipe_is_read_once(indexed_collection, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    content = encode_image(build_grid_page(IMAGES[:12]), "JPEG")
    threading.Thread(target=path.write_bytes, args=(content,), daemon=True).start()
    result = indexed_collection.search(path)
    assert (get_matched_indexes(result), result.truncated) == (list(range(12)), False)


def test_single_image_is_not_decoded_again(indexed_collection, monkeypatch):
    monkeypatch.delattr(auto, "CrowdedPageSearch")
    assert get_matched_indexes(indexed_collection.search(IMAGES[3].resize((900, 660)))) == [3]
    assert get_matched_indexes(indexed_collection.search(make_test_image(1, (900, 660)))) == []


def test_view_limit_sets_truncated(indexed_collection, monkeypatch, tmp_path):
    monkeypatch.setattr(crowded_pages, "MAX_VIEWS", 5)
    build_grid_page(IMAGES[:30], 1).save(path := tmp_path / "page.jpg")
    result = indexed_collection.search(path)
    assert result.to_json()["truncated"] is True
    assert 5 <= len(get_matched_indexes(result)) < 30
    for name, expected_text in (("report.csv", ",true"), ("report.html", TRUNCATION_NOTICE)):
        with open_search_report(tmp_path / name, indexed_collection) as report:
            report.add(str(path), result)
        assert expected_text in (tmp_path / name).read_text(encoding="utf-8")


def test_evaluate_accepts_page_class(indexed_collection):
    (metrics,) = evaluate(indexed_collection, methods=["auto"], classes=["contact_sheet"], sample=20).figures
    assert (metrics.kind, metrics.queries, metrics.recall, metrics.false_matches) == (
        "contact_sheet",
        1,
        100,
        0,
    )
