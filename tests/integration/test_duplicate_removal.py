"""`qbli remove --duplicates`, which applies a CSV report."""

import pytest
from support.commands import invoke_command
from support.images import encode_multipage_tiff, make_test_image

from qbli_faiss import Item, SourceError
from qbli_faiss.reporting.duplicates_report import write_duplicates_csv
from qbli_faiss.reporting.spooling import open_report_file

pytestmark = pytest.mark.usefixtures("disabled_fsync")


@pytest.fixture
def report_path(tmp_path):
    return tmp_path / "duplicates.csv"


@pytest.fixture
def write_report(collection, report_path):
    """A function that adds the entries "a", "b" and "c", and writes them as one group."""
    collection.add_many(make_items("abc"))

    def write_group(**columns):
        members = [
            entry.to_json() | {"verdict": "same"} | {name: cells[index] for name, cells in columns.items()}
            for index, entry in enumerate(collection)
        ]
        with open_report_file(report_path) as file:
            write_duplicates_csv(file, [members], ["decision"] if "decision" in columns else [])

    return write_group


def make_items(ids):
    return [Item(id, make_test_image(0, (64, 48))) for id in ids]


def remove_duplicates(collection, report_path, *options):
    return invoke_command("remove", collection.path, "--duplicates", report_path, *options)


def list_ids(collection):
    return [entry.id for entry in collection]


def test_report_removes_copies_whatever_their_ids(collection, report_path):
    collection.add(make_test_image(0), "best")
    for id in ("=1+1", "caf\udce9", "-caf\udce9", 'a\t,"b"\n', " 007"):
        collection.add(make_test_image(0).resize((200, 147)), id)
    invoke_command("duplicates", collection.path, "--report", report_path, "--json")

    assert remove_duplicates(collection, report_path).stderr == "5 removed\n"
    assert list_ids(collection) == ["best"]


def test_metadata_and_unique_pages_are_not_lost(collection, report_path):
    collection.add(make_test_image(0), "best", {"tags": ["vase"]})
    small_copy = make_test_image(0).resize((200, 147))
    collection.add(small_copy, "copy", {"tags": ["vase"]})
    collection.add(small_copy, "catalogued", {"number": "C.12"})
    collection.add(encode_multipage_tiff(small_copy, make_test_image(1)), "document")
    invoke_command("duplicates", collection.path, "--report", report_path)

    assert remove_duplicates(collection, report_path, "--dry-run").stdout == "would remove copy\n"
    messages = remove_duplicates(collection, report_path).stderr

    assert list_ids(collection) == ["best", "catalogued", "document", "document#page=2"]
    assert "kept catalogued: the best copy lacks" in messages and "kept document: its later pages" in messages


@pytest.mark.parametrize(
    ("columns", "expected_ids"),
    [
        ({"verdict": ("same", "same", "edited")}, ["a", "c"]),
        ({"decision": ("remove", "undecided", "keep")}, ["b", "c"]),
        ({"decision": ("", "", "Remove")}, ["a", "b"]),
        ({"decision": ("undecided",) * 3}, ["a", "b", "c"]),
    ],
)
def test_decisions_take_precedence_over_verdicts(
    collection, report_path, write_report, columns, expected_ids
):
    write_report(**columns)
    assert remove_duplicates(collection, report_path).exit_code == 0
    assert list_ids(collection) == expected_ids


@pytest.mark.parametrize(
    ("columns", "expected_cause"),
    [
        ({"decision": ("remove",) * 3}, "line 2: every entry"),
        ({"decision": ("keep", "remove", "delete")}, "line 4: decision must be"),
        ({"id": ("removed since", "b", "c")}, "line 2: 0 entries have the id"),
        ({"width": (64, 64, 65)}, "line 4: 'c' has changed"),
    ],
)
def test_invalid_or_stale_report_removes_nothing(
    collection, report_path, write_report, columns, expected_cause
):
    write_report(**columns)
    error = remove_duplicates(collection, report_path).exception
    assert isinstance(error, SourceError) and expected_cause in str(error)
    assert list_ids(collection) == ["a", "b", "c"]
