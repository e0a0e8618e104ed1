"""Data frames as inputs, and workbooks and Parquet files as metadata files."""

import sys
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from qbli_faiss import ArgumentError, SourceError
from qbli_faiss.models.entry import validate_metadata
from qbli_faiss.sources import dataframes
from qbli_faiss.sources.tabular import read_table

COLUMNS = {
    "Path": ["00.png", "01.png", None],
    "id": [7, None, 9],
    "made": [date(1901, 5, 3), None, None],
    "price": [Decimal("12.50"), Decimal("3.00"), None],
    "depth": [1.5, float("nan"), None],
    "tags": [["a", "b"], None, None],
}
EXPECTED_METADATA = {
    "7": {"made": "1901-05-03", "price": 12.5, "depth": 1.5, "tags": ["a", "b"]},
    "01.png": {"price": 3},
}
TABLE_FACTORIES = {
    "pandas": pd.DataFrame,
    "pandas_index": lambda columns: pd.DataFrame(columns).set_index("id"),
    "polars": pl.DataFrame,
    "polars_lazy": pl.LazyFrame,
    "arrow": pa.table,
    "arrow_batch": pa.record_batch,
    "arrow_reader": lambda columns: pa.table(columns).to_reader(),
}


def get_metadata(collection):
    return {entry.id: entry.metadata for entry in collection}


def write_workbook(path, *sheets):
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return workbook


@pytest.mark.parametrize("kind", TABLE_FACTORIES)
def test_table_gives_json_metadata(collection, image_directory, monkeypatch, kind):
    monkeypatch.setattr(dataframes, "BATCH_ROWS", 2)

    report = collection.add_many(TABLE_FACTORIES[kind](COLUMNS), relative_to=image_directory)

    assert get_metadata(collection) == EXPECTED_METADATA
    assert [(f.name, str(f.error)) for f in report.failures] == [("9", "the table, row 3: path is empty")]


def test_parquet_file_gives_the_metadata_of_its_table(collection, image_directory):
    pq.write_table(pa.table(COLUMNS).slice(0, 2), path := image_directory / "objects.parquet")
    sources = [image_directory / name for name in COLUMNS["Path"][:2]]

    assert not collection.add_many(sources, metadata_file=path, relative_to=image_directory).failures
    assert get_metadata(collection) == EXPECTED_METADATA


def test_columns_can_be_mapped(collection, image_directory):
    table = pd.DataFrame({"File": [str(image_directory / "00.png")], "Number": ["C.1"], "id": [5]})

    with pytest.raises(SourceError, match=r"required columns \(path\).*File"):
        collection.add_many(table)
    with pytest.raises(SourceError, match=r"required columns \(File, Nummer\)"):
        collection.add_many(table, path_column="File", id_column="Nummer")
    with pytest.raises(ArgumentError, match="require a table or a metadata file"):
        collection.add_many(image_directory, id_column="Number")
    collection.add_many(table, path_column="file", id_column="number")
    assert get_metadata(collection) == {"C.1": {"id": 5}}
    assert collection.add_many(table["File"]).unchanged == 1


def test_metadata_values_are_converted():
    values = [np.int8(3), np.float32(0.1), np.True_, np.datetime64("1901-05-03"), pd.Timestamp(2020, 1, 2, 3)]
    missing = dict(
        enumerate([np.nan, pd.NA, pd.NaT, np.datetime64("NaT", "s"), Decimal("NaN"), np.float32("nan")])
    )

    metadata = validate_metadata({"a": values, "b": np.arange(2), "c": None, "d": missing}, "item")

    expected = {"a": [3, 0.1, True, "1901-05-03", "2020-01-02T03:00:00"], "b": [0, 1], "c": None, "d": {}}
    assert repr(metadata) == repr(expected)


def test_workbook_gives_the_rows_of_the_clean_csv(tmp_path):
    (tmp_path / "clean.csv").write_text(
        "path,id,made,number,lent,ratio\na.jpg,1001,1901-05-03,1901.10,TRUE,0.3\nb.jpg,007,2020-01-02T03:04:00,,,\n"
    )
    rows = [
        ["Loans, 1901"],
        [],
        [None, " Path", "ID", "made", "number", "lent", "ratio"],
        [None, "a.jpg", 1001.0, date(1901, 5, 3), 1901.1, True, 0.1 + 0.2],
        [],
        [None, "b.jpg", 7, datetime(2020, 1, 2, 3, 4)],
    ]
    workbook = write_workbook(path := tmp_path / "export.dat", [["Notes"]], rows)
    workbook.worksheets[-1]["C6"].number_format, workbook.worksheets[-1]["E4"].number_format = "000", "0.00"
    workbook.save(path)

    actual, expected = (
        list(read_table(p, required=["path"], optional=["id"])) for p in (path, tmp_path / "clean.csv")
    )

    assert actual == [(4, expected[0][1]), (6, expected[1][1])]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ([[["file"]]], "no header row has the required columns"),
        ([[["path"]], [["path"]]], "hide all but one"),
        ([[["path"], ["a.jpg", "Vase"]]], "line 2: the cell 'Vase' has no column name"),
        ([[["Title"], ["path", "PATH"]]], "line 2: the name 'path' is used 2 times"),
    ],
)
def test_invalid_workbook_names_the_cause(tmp_path, sheets, message):
    write_workbook(path := tmp_path / "objects.xlsx", *sheets)
    with pytest.raises(SourceError, match=rf"objects\.xlsx.*{message}"):
        list(read_table(path, required=["path"]))


def test_unknown_header_shows_its_columns_and_the_options(collection, tmp_path):
    write_workbook(path := tmp_path / "objects.xlsx", [["Export"], ["Number", "File"], [1, "a.jpg"]])
    with pytest.raises(SourceError, match=r"\['Number', 'File'\].*--path-column"):
        collection.add_many([], metadata_file=path)


def test_missing_extra_is_named(collection, tmp_path, monkeypatch):
    write_workbook(tmp_path / "a.xlsx")
    pq.write_table(table := pa.table(COLUMNS), tmp_path / "a.parquet")
    for name in ("narwhals", "openpyxl", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, name, None)
    for inputs, metadata_file in ((table, None), ([], tmp_path / "a.xlsx"), ([], tmp_path / "a.parquet")):
        with pytest.raises(SourceError, match=r"qbli-faiss\[tables\]"):
            collection.add_many(inputs, metadata_file=metadata_file)
