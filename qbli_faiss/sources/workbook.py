"""A streaming reader of .xlsx files. Cells become the text that a CSV export of the sheet would have."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time
from itertools import islice
from typing import IO, Any

from qbli_faiss.errors import SourceError
from qbli_faiss.extras import import_extra
from qbli_faiss.sources.table_columns import (
    MAX_HEADER_SEARCH_LINES,
    ColumnNames,
    NumberedRows,
    TableError,
    label_cells,
)

MAX_UNCOMPRESSED_BYTES = 4 << 30  # A full sheet of a million rows and 50 columns takes about half of this.
_FIXED_DIGITS_FORMAT = re.compile(r"(0+)(?:\.(0+))?")  # as for the id 007 or the accession number 1901.10


def iter_workbook_rows(file: IO[bytes], name: str, columns: ColumnNames) -> NumberedRows:
    """Yield the rows of the one visible sheet that has the required columns."""
    openpyxl, line_number = import_extra("openpyxl", f"{name}: a workbook", SourceError), 1
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
                raise TableError(1, f"the workbook exceeds {MAX_UNCOMPRESSED_BYTES:,} bytes uncompressed")
        with warnings.catch_warnings(action="ignore"):  # They concern features that only saving would lose.
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        tables = {sheet.title: table for sheet in sheets if (table := _find_table(sheet, columns))}
        if not tables:
            raise columns.make_header_error(f"its widest row starts with {_find_widest_row(sheets)!s:.200}")
        if len(tables) > 1:
            raise TableError(1, f"the sheets {list(tables)} all have the required columns; hide all but one")
        ((line_number, header, rows),) = tables.values()
        names = columns.parse_header(header)
        for line_number, cells in rows:
            if row := label_cells(names, cells):
                yield line_number, row
    except TableError, SourceError:
        raise
    except ValueError as error:
        raise TableError(line_number, str(error)) from None
    except Exception as error:  # openpyxl has no error type for a corrupt file.
        cause = f"the file is a zip archive, but not a readable .xlsx workbook ({error}); save it as one"
        raise TableError(line_number, cause) from error


def _find_table(
    sheet: Any, columns: ColumnNames
) -> tuple[int, list[str], Iterator[tuple[int, list[str]]]] | None:
    """Return the header's number and cells, and the rows after it."""
    sheet.reset_dimensions()  # Some writers store a wrong size, which would cut rows off.
    rows = enumerate(([_format_cell(cell) for cell in row] for row in sheet.iter_rows()), 1)
    for line_number, cells in islice(rows, MAX_HEADER_SEARCH_LINES):
        if columns.is_header(cells):
            return line_number, cells, rows
    return None


def _find_widest_row(sheets: list[Any]) -> list[str]:
    rows = (row for sheet in sheets for row in sheet.iter_rows(max_row=MAX_HEADER_SEARCH_LINES))
    return max(([text for text in map(_format_cell, row) if text] for row in rows), key=len, default=[])


def _format_cell(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            text = str(value) if isinstance(value, int) else f"{value:.15g}"  # a spreadsheet's precision
            if match := _FIXED_DIGITS_FORMAT.fullmatch(cell.number_format or ""):
                width, decimal_count = match.end(), len(match[2] or "")
                padded_text = f"{value:0{width}.{decimal_count}f}"
                return padded_text if float(padded_text) == float(text) and abs(value) < 2**53 else text
            return text
        case datetime() if value.time() == time() and "h" not in cell.number_format.lower():
            return value.date().isoformat()
        case date() | time():
            return value.isoformat()
    return str(value)
