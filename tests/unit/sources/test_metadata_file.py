import csv

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from qbli_faiss.errors import SourceError
from qbli_faiss.sources import tabular
from qbli_faiss.sources.metadata_file import MetadataFile, MetadataRow
from qbli_faiss.sources.tabular import read_table


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse_table(directory, content, name="table.csv"):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_table(path, required=["path"], optional=["id"]))


def make_metadata_file(directory, text, files=(), roots=("images",)):
    for name in ("sheets/rows.csv", *files):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8")
    return MetadataFile(directory / "sheets/rows.csv", roots=roots)


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ("path,id,Price\na.jpg,007,1901.10", 2),
        ("\ufeff PATH ;Id; Price;;\r\n;;;;\r\na.jpg;007;1901.10;;\r\n", 3),
        ("sep=;\npath;id;Price\na.jpg;007;1901.10\n", 3),
        ('"Vases, jugs\n\npath\tid\tPrice\tnote\na.jpg\t007\t1901.10\n', 4),
        ('id, "path", Price\n007, "a.jpg", 1901.10\n', 2),
        ("|path|id|Price\r|a.jpg|007|1901.10\r", 2),
        ('\n{"Path": "a.jpg", " ID": "007", "Price": "1901.10"}\n\n', 2),
    ],
)
def test_read_table_parses_every_dialect(tmp_path, text, line_number):
    assert parse_table(tmp_path, text) == [(line_number, {"path": "a.jpg", "id": "007", "Price": "1901.10"})]


def test_read_table_parses_long_cells_and_quoted_newlines(tmp_path):
    note = "x" * 200_000 + "\r\ny"
    rows = parse_table(tmp_path, f'path,note\na,"{note}"\nb,\n')
    assert rows == [(2, {"path": "a", "note": note}), (4, {"path": "b"})]


CELL_STRATEGY = st.text(
    st.sampled_from(',;\t|"\r\n 0') | st.characters(codec="utf-8", min_codepoint=1), max_size=8
)


@seed(1)
@settings(deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(CELL_STRATEGY, CELL_STRATEGY, CELL_STRATEGY), max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_read_table_round_trips_csv(tmp_path_factory, rows, delimiter, quoting, encoding):
    names = ("size, cm", "path", "note")
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([["Title"], names, *rows])
    expected_rows = [
        {name: cell for name, cell in zip(names, row, strict=True) if cell.strip()} for row in rows
    ]
    assert [row for _, row in read_table(path, required=["path"])] == list(filter(None, expected_rows))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: no header.*empty"),
        ("file,title\na,b\n", r"line 1: no header.*\(path\).*file,title"),
        ("Title\npath,Path\n", "line 2: the name 'path' is used 2 times"),
        ("path,title,\na,Vase, blue\n", "line 2: the cell ' blue' has no column"),
        ('path,title\na,b\nc,"Vase\nd,e\n', "line 3: unterminated quoted cell"),
        ("path\na\ncafé\n".encode("cp1252"), "line 3: .*save the file as UTF-8"),
        ("path\na\n".encode("utf-16-le"), "line 1: a NUL character.*save the file as UTF-8"),
        (b"PK\x03\x04\x14\0", r"line 1: .*\.xlsx"),
        ('{"path": "a"}\n[1]', "line 2: expected an object, not list"),
        ('{\n"path": "a"}', "line 1: .*on each line"),
        ('{"path": "a", "x": NaN}', "line 1: NaN is not a finite"),
        ('{"path": "a", "x": 1e999}', "line 1: 1e999 is not a finite"),
        ('{"path": "a", "PATH": "b"}', "line 1: the name 'path' is used"),
        ('{"file": "a"}', r"line 1: no object has .*\(path\)"),
        pytest.param('{"x":' + "[" * 40 + "]" * 40 + "}", "line 1: .*nested", id="deep"),
        pytest.param('{"x":' + "[" * 100_000, "line 1: .*nested", id="exceeds recursion limit"),
    ],
)
def test_read_table_error_names_file_line_and_cause(tmp_path, content, message):
    with pytest.raises(SourceError, match=rf"table\.csv, {message}"):
        parse_table(tmp_path, content)


def test_read_table_rejects_oversized_line_and_missing_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tabular, "MAX_LINE_CHARS", 20)
    with pytest.raises(SourceError, match="line 2: the line is longer than 20"):
        parse_table(tmp_path, "path\n" + "x" * 30)
    with pytest.raises(SourceError, match=r"missing\.csv: No such file"):
        MetadataFile(tmp_path / "missing.csv", roots=[])


@pytest.mark.parametrize(
    "row_path",
    [
        "{}/images/in/café.jpg",
        "in/café.jpg",
        "images/in/café.jpg",
        "../images/in/café.jpg",
        " .\\in\\café.jpg ",
        "in/cafe\u0301.jpg",
        "IN/CAFÉ.JPG",
    ],
)
def test_match_row_accepts_path_variants(tmp_path, row_path):
    row_path = row_path.format(tmp_path)
    rows = make_metadata_file(tmp_path, f"path,id,title\n{row_path},007,Vase\n", ["images/in/café.jpg"])
    assert rows.match_row(f"{tmp_path}/images/other/café.jpg") is None
    assert rows.match_row(f"{tmp_path}/images/in/café.jpg") == MetadataRow(
        2, row_path, "007", {"title": "Vase"}
    )
    assert rows.get_unmatched_rows() == []


def test_get_unmatched_rows_excludes_matched_rows(tmp_path):
    rows = make_metadata_file(tmp_path, "path,title\n,Jug\na.jpg,\n,Cup\nmissing.jpg,\n", roots=["a.zip"])
    assert rows.match_row(f"{tmp_path}/a.zip/a.jpg") == MetadataRow(3, "a.jpg", None, {})
    assert [(row.line_number, row.path) for row in rows.get_unmatched_rows()] == [
        (2, ""),
        (4, ""),
        (5, "missing.jpg"),
    ]


def test_match_row_preserves_json_types_and_converts_id_to_string(tmp_path):
    rows = make_metadata_file(tmp_path, '{"path": "a.jpg", "id": 0, "tags": [1.5, null]}')
    assert rows.match_row(f"{tmp_path}/a.jpg") == MetadataRow(1, "a.jpg", "0", {"tags": [1.5, None]})
    with pytest.raises(SourceError, match="line 1: id must be a string"):
        make_metadata_file(tmp_path, '{"path": "a.jpg", "id": 1901.10}')


def test_match_row_prefers_exact_letter_case(tmp_path):
    rows = make_metadata_file(tmp_path, "path\na.jpg\nb.jpg\nB.jpg\n", ["images/a.jpg", "images/A.jpg"])
    if (tmp_path / "IMAGES").exists():
        pytest.skip("this file system ignores letter case")
    assert rows.match_row(f"{tmp_path}/images/A.jpg") is None
    assert [rows.match_row(f"{tmp_path}/images/{name}.jpg").line_number for name in "aBb"] == [2, 4, 3]


@pytest.mark.parametrize("duplicate_path", ["./a.jpg", "images/a.jpg", "../images/a.jpg"])
def test_metadata_file_rejects_two_rows_for_one_file(tmp_path, duplicate_path):
    with pytest.raises(SourceError, match="lines 2 and 3: both describe"):
        make_metadata_file(tmp_path, f"path\na.jpg\n{duplicate_path}\n", ["images/a.jpg"])


def test_metadata_file_rejects_row_matching_two_files(tmp_path):
    with pytest.raises(SourceError, match=r"line 2: 'a\.jpg' matches both"):
        make_metadata_file(tmp_path, "path\na.jpg\n", ["one/a.jpg", "two/a.jpg"], roots=["one", "two"])


def test_match_row_rejects_ambiguous_archive_members(tmp_path):
    rows = make_metadata_file(tmp_path, "path\na.jpg\nb.jpg\n1.zip/b.jpg\n", roots=["1.zip", "2.zip"])
    rows.match_row(f"{tmp_path}/1.zip/a.jpg")
    with pytest.raises(SourceError, match=r"line 2: .* matches both"):
        rows.match_row(f"{tmp_path}/2.zip/a.jpg")
    with pytest.raises(SourceError, match="lines 3 and 4"):
        rows.match_row(f"{tmp_path}/1.zip/b.jpg")


def test_match_row_treats_symlinked_paths_as_one_file(tmp_path):
    (tmp_path / "alias").symlink_to("images")
    rows = make_metadata_file(tmp_path, "path\na.jpg\n", ["images/a.jpg"], roots=["images", "alias"])
    assert rows.match_row(f"{tmp_path}/alias/a.jpg") == rows.match_row(f"{tmp_path}/images/a.jpg")


@pytest.mark.parametrize(
    ("text", "line_numbers"),
    [
        ('path,title\na.jpg,"Vase\nb.jpg,Jug 12"\nc.jpg,Cup\n', (2, 3, 3)),
        ('path;title;year\r\na.jpg;"Vase;1\r\n\r\nb.jpg;Jug;2\r\nc.jpg;Cup 12";3\r\n', (2, 5, 4)),
        ('title,path\n"Vase,a.jpg\nJug 12",b.jpg\n', (2, 3, 3)),
        ('path,title\n"a.jpg,Vase\nb.jpg,Jug 12"\n', (2, 3, 3)),
        ('title,path,size\n"Vase, blue",a.jpg,"8\nJug,b.jpg,12"\n', (2, 3, 3)),
        ('path,"title\na.jpg,Vase 12"\nb.jpg,Jug\n', (1, 2, 2)),
        ('path\n"a.jpg\nb.jpg"\n', (2, 3, 3)),
        ('path,title\nscan1,"Vase\nscan2,Jug 12"\n', (2, 3, 3)),
    ],
)
def test_metadata_file_rejects_row_between_stray_quotes(tmp_path, text, line_numbers):
    message = r"rows\.csv, line {}: a quoted cell continues to line {}, and contains line {}, .*stray quote"
    with pytest.raises(SourceError, match=message.format(*line_numbers)):
        make_metadata_file(tmp_path, text, ["images/scan1", "images/scan2"])


@pytest.mark.parametrize("note", ["12 High St\nLondon, UK", "See\nb.jpg\nc.jpg", "See\nb.jpg, c.jpg, d.jpg"])
def test_read_table_keeps_multiline_cells_and_inch_marks(tmp_path, note):
    rows = parse_table(tmp_path, f'path,note\na.jpg,"{note}"\nb.jpg,Jug 12"\n')
    assert [row for _, row in rows] == [{"path": "a.jpg", "note": note}, {"path": "b.jpg", "note": 'Jug 12"'}]
