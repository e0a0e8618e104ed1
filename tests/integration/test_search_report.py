"""CSV and HTML search reports."""

import csv
import os
import shutil
import subprocess
import sys
import tracemalloc
from html.parser import HTMLParser

import pytest
from PIL import Image
from support.commands import invoke_command
from support.images import make_test_image

from qbli_faiss import Collection, Difference, Hit, ImageError, SearchResult, SeenPicture, Verdict
from qbli_faiss.cli.search import _print_outcome
from qbli_faiss.reporting.labels import get_query_status
from qbli_faiss.reporting.rendering import load_template
from qbli_faiss.reporting.search_report import open_search_report

UNSAFE_TEXT = "=1+1<script>alert(1)</script>"


@pytest.fixture
def query_directory(tmp_path):
    with Collection.create(tmp_path / "c") as collection:
        collection.add(make_test_image(0), UNSAFE_TEXT, {"title": UNSAFE_TEXT, "id": "Ō", "year": -300})
    (directory := tmp_path / "query_directory").mkdir()
    make_test_image(0).save(directory / "a.png")
    make_test_image(1).save(directory / "b.png")
    (directory / "c.tif").touch()
    return directory


def test_csv_report_has_row_per_query_and_escapes_formulas(query_directory, tmp_path):
    assert (
        invoke_command("search", tmp_path / "c", query_directory, "--report", tmp_path / "out.CSV").exit_code
        == 1
    )
    rows = list(csv.DictReader((tmp_path / "out.CSV").read_text("utf-8-sig").splitlines()))
    assert [row["status"] for row in rows] == ["found", "not found", "unreadable"]
    assert [rows[0][name] for name in ("id", "title", "metadata.id", "year")] == [
        f"'{UNSAFE_TEXT}",
        f"'{UNSAFE_TEXT}",
        "Ō",
        "-300",
    ]
    assert rows[1]["id"] == "" and "c.tif" in rows[2]["error"]


def test_html_report_is_self_contained_and_escapes_metadata(query_directory, tmp_path):
    assert (
        invoke_command("search", tmp_path / "c", query_directory, "--report", tmp_path / "out.html").exit_code
        == 1
    )
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "out.html").read_text("utf-8-sig"))
    assert [attributes["src"][:5] for tag, attributes in tags if tag == "img"] == ["data:"] * 3
    assert UNSAFE_TEXT in texts and "script" not in dict(tags)
    assert "3 queries: 1 found, 1 not found, 1 unreadable." in texts


@pytest.mark.parametrize(
    ("verdict", "is_ambiguous", "expected_status", "expected_label"),
    [
        (Verdict.EDITED, False, "found", "edited"),
        (Verdict.EDITED, True, "ambiguous", "edited (ambiguous)"),
        (Verdict.VARIANT, False, "variant", "variant"),
        (Verdict.POSSIBLE, False, "possible", "possible"),
    ],
)
def test_reports_and_table_show_verdict_and_differences(
    collection, tmp_path, capsys, verdict, is_ambiguous, expected_status, expected_label
):
    differences = (Difference("color", (0.1, 0.2, 0.5, 0.6)),)
    hit = Hit(
        "a",
        {},
        page=1,
        picture=0,
        score=0.5,
        match=verdict.is_match,
        verdict=verdict,
        differences=differences,
    )
    result = SearchResult(
        (hit,), (SeenPicture(1, ((0, 0), (9, 0), (9, 9), (0, 9)), hit.match, is_ambiguous),)
    )
    for name in ("out.csv", "out.html"):
        with open_search_report(tmp_path / name, collection) as report:
            report.add("query.png", result)
    [row] = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert (row["status"], row["id"], row["verdict"]) == (expected_status, "a", verdict)
    assert row["differences"] == "color 0.10,0.20,0.50,0.60"
    html = (tmp_path / "out.html").read_text("utf-8-sig")
    assert f">{expected_status}</span>" in html and f"{expected_label}, 0.50" in html and "in color" in html
    _print_outcome("query.png", result, as_json=False)
    assert capsys.readouterr().out.endswith(f"\t{expected_label}\t{row['differences']}\n")


@pytest.mark.parametrize(
    ("is_other_found", "expected_status"), [(True, "ambiguous"), (False, "partly found")]
)
def test_ambiguous_picture_counts_as_a_match_in_query_status(is_other_found, expected_status):
    corners = ((0, 0), (9, 0), (9, 9), (0, 9))
    pictures = SeenPicture(1, corners, True, True), SeenPicture(2, corners, is_other_found, False)
    assert get_query_status(SearchResult((), pictures)) == expected_status


def test_reports_account_for_every_file_and_picture_and_name_the_filter(query_directory, tmp_path):
    for path in query_directory.iterdir():
        path.unlink()
    sheet = Image.new("RGB", (800, 400), "white")
    for seed in (0, 1):
        sheet.paste(make_test_image(seed), (60 + 380 * seed, 90))
    sheet.save(query_directory / "sheet.png")
    (query_directory / "notes.txt").write_text("notes")
    for name in ("out.csv", "out.html"):
        options = "--where", '{"year": -300}', "--report", tmp_path / name
        result = invoke_command("search", tmp_path / "c", query_directory, *options)
        assert result.exit_code == 0

    assert result.stderr == "1 query: 1 partly found; 1 other file is not an image\n"
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["status"], row["picture"]) for row in rows] == [
        ("skipped", ""),
        ("found", "1"),
        ("not found", "2"),
    ]
    assert {row["filter"] for row in rows} == {'where {"year": -300}, which passes 1 of 1 entries'}
    html = (tmp_path / "out.html").read_text("utf-8-sig")
    for text in (
        "1 query: 1 partly found.",
        "2 pictures: 1 found, 1 not found.",
        "notes.txt",
        "Filter: where",
    ):
        assert text in html


def test_html_report_memory_is_independent_of_batch_size(collection, tmp_path):
    load_template("search_report.html")
    error = ImageError("x" * 20_000)
    tracemalloc.start()
    try:
        with open_search_report(tmp_path / "out.html", collection) as report:
            for index in range(1000):
                report.add(f"{index}.tif", error)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 3_000_000 and (tmp_path / "out.html").stat().st_size > 20_000_000


def test_import_defers_jinja2():
    code = "import sys, qbli_faiss.reporting.search_report; assert 'jinja2' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_search_rejects_invalid_report_path_before_searching(qbli, query_directory):
    for name in ("out.xlsx", "missing/out.csv"):
        assert not qbli("search", "c", query_directory, "--report", name, status=2).stdout


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_text"),
    [
        ("search c query_directory --json --report out.csv", 1, "c.tif,unreadable"),
        ("duplicates c --json --report out.csv", 0, "1,false,"),
        ("compare copy.png query_directory/a.png --json --report out.html", 0, "data:image/jpeg"),
    ],
)
def test_report_is_complete_after_output_pipe_closes(
    query_directory, tmp_path, arguments, expected_status, expected_text
):
    with Collection.open(tmp_path / "c") as collection:
        collection.add(shutil.copy(query_directory / "a.png", tmp_path / "copy.png"))
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        command = [sys.executable, "-m", "qbli_faiss", *arguments.split()]
        assert subprocess.run(command, stdout=pipe, stderr=pipe, cwd=tmp_path).returncode == expected_status
    assert expected_text in (tmp_path / arguments.split()[-1]).read_text("utf-8-sig")
