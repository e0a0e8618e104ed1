"""The entry point for table files, and the readers of JSON Lines and of the CSV that spreadsheets export."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from io import TextIOWrapper
from itertools import chain, islice, tee
from typing import Any, TextIO

from qbli_faiss.errors import SourceError
from qbli_faiss.imaging import get_display_name
from qbli_faiss.models.entry import PathLike
from qbli_faiss.sources.base import has_image_suffix
from qbli_faiss.sources.dataframes import iter_parquet_rows
from qbli_faiss.sources.object_storage import open_binary_file
from qbli_faiss.sources.table_columns import (
    MAX_HEADER_SEARCH_LINES,
    ColumnNames,
    NumberedRows,
    TableError,
    label_cells,
    reject_duplicate_names,
)
from qbli_faiss.sources.workbook import iter_workbook_rows

MAX_LINE_CHARS = 1 << 24  # Per line and per cell: far above any real record, and cheap to reject.
MAX_NESTING_DEPTH = 32  # Keeps recursive processing of a row below the recursion limit.

_DELIMITERS = ",;\t|"
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_DELIMITER_DIRECTIVE = re.compile(r'"?sep=([^"\r\n])', re.IGNORECASE)
# Invalid UTF-8 bytes are decoded as lone surrogates. NUL characters indicate UTF-16.
_INVALID_TEXT_PATTERN = re.compile("[\0\udc80-\udcff]")
_XLS_MAGIC_NUMBER = "\udcd0\udccf\x11"
_READERS_BY_MAGIC_NUMBER = {b"PK\x03\x04": iter_workbook_rows, b"PAR1": iter_parquet_rows}


def read_table(
    path: PathLike,
    *,
    required: Sequence[str],
    optional: Sequence[str] = (),
    is_image_path: Callable[[str], bool] = has_image_suffix,
) -> NumberedRows:
    """Yield each row of a CSV, JSON Lines, .xlsx or Parquet file with the 1-based number of its first line.

    CSV and workbook cells are strings. Empty cells are omitted, so a row may lack even a required column.

    Args:
        path: A file or URL. Text must be UTF-8, and is JSON Lines if it has a JSON suffix or starts with "{".
        required: See `ColumnNames`.
        optional: See `ColumnNames`.
        is_image_path: Recognizes a value of the first required column, to detect a row inside a quoted cell.

    Raises:
        SourceError: The file is unreadable or invalid. A parse error names the line.
    """
    name, columns = get_display_name(path), ColumnNames(required, optional)
    try:
        with open_binary_file(name) as binary_file:
            if read_rows := _READERS_BY_MAGIC_NUMBER.get(binary_file.peek(4)[:4]):
                yield from read_rows(binary_file, name, columns)
                return
            # With escaping, an invalid byte is reported at its line; a strict decoder fails a buffer earlier.
            lines = _iter_validated_lines(TextIOWrapper(binary_file, "utf-8-sig", "surrogateescape", ""))
            leading_lines = list(islice(lines, MAX_HEADER_SEARCH_LINES))
            first_line = next(filter(None, map(str.strip, leading_lines)), "")
            if first_line.startswith("{") or name.lower().endswith(_JSON_SUFFIXES):
                yield from _iter_json_rows(chain(leading_lines, lines), columns)
            else:
                yield from _iter_csv_rows(leading_lines, lines, columns, is_image_path)
    except OSError as error:
        raise SourceError(f"{name}: {error.strerror or error}") from error
    except TableError as error:
        raise SourceError(f"{name}, {error}") from None


def _iter_validated_lines(file: TextIO) -> Iterator[str]:
    for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
        if line_number == 1 and line.startswith(_XLS_MAGIC_NUMBER):
            raise TableError(1, "the file is an .xls or encrypted workbook; save it as .xlsx or CSV UTF-8")
        if match := _INVALID_TEXT_PATTERN.search(line):
            cause = "a NUL character, as in UTF-16 text" if match[0] == "\0" else "invalid UTF-8 text"
            raise TableError(line_number, f"{cause}; save the file as UTF-8")
        if len(line) > MAX_LINE_CHARS:
            raise TableError(line_number, f"the line is longer than {MAX_LINE_CHARS:,} characters")
        yield line


def _iter_csv_rows(
    leading_lines: list[str],
    remaining_lines: Iterator[str],
    columns: ColumnNames,
    is_image_path: Callable[[str], bool],
) -> NumberedRows:
    # The field size limit is process-wide, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    header_index, delimiter, skip_initial_space = _find_header(leading_lines, columns)
    parse_lines = partial(csv.reader, delimiter=delimiter, skipinitialspace=skip_initial_space)
    lines, consumed_lines = tee(chain(leading_lines[header_index:], remaining_lines))
    records = parse_lines(lines, strict=True)

    def is_complete_row(line: str) -> bool:
        """Return whether `line` alone is a row with an image path, as it is or without a stray quote."""
        for cells in map(next, map(parse_lines, ([line], ["".join(line.rsplit('"', 1))]))):
            # A line with only a path is more likely an item of a list of files.
            has_row_length = min(2, len(names)) <= len(cells) and not "".join(cells[len(names) :]).strip()
            if has_row_length and path_index < len(cells) and is_image_path(cells[path_index].strip()):
                return True
        return False

    def finish_record(first_line_number: int, *, max_row_count: int) -> int:
        """Check the lines of the record that was just read, and return the next line number."""
        line_count = header_index + records.line_num + 1 - first_line_number
        record_lines = list(islice(consumed_lines, line_count))
        if line_count > 1:
            # Two stray quotes are valid CSV: one cell that contains every line between them.
            numbers = [n for n, line in enumerate(record_lines, first_line_number) if is_complete_row(line)]
            if len(numbers) > max_row_count:
                raise ValueError(
                    f"a quoted cell continues to line {first_line_number + line_count - 1}, and contains "
                    f"line {numbers[max_row_count]}, which looks like a separate row; "
                    'remove the stray quote, or quote its cell and escape it as "". '
                    "If the cell is correct, use JSON Lines"
                )
        return first_line_number + line_count

    line_number = header_index + 1
    try:
        names = columns.parse_header(next(records))
        path_index = names.index(columns.required[0])
        line_number = finish_record(line_number, max_row_count=0)
        for cells in records:
            next_line_number = finish_record(line_number, max_row_count=1)
            if row := label_cells(names, cells, f", or quote cells that contain {delimiter!r}"):
                yield line_number, row
            line_number = next_line_number
    except ValueError as error:
        raise TableError(line_number, str(error)) from None
    except csv.Error as error:
        cause = f'unterminated quoted cell ({error}); escape a quote inside a cell as ""'
        raise TableError(line_number, cause) from None


def _find_header(leading_lines: list[str], columns: ColumnNames) -> tuple[int, str, bool]:
    """Return the index of the header line, the delimiter, and whether a space always follows it.

    The header is the first line that some delimiter splits into the required names. Unlike counting
    delimiters, this is unaffected by title lines and by commas inside cells.
    """
    directive = _DELIMITER_DIRECTIVE.match(leading_lines[0]) if leading_lines else None
    for start in range(len(leading_lines)):
        for delimiter in directive[1] if directive else _DELIMITERS:
            try:
                cells = next(csv.reader(leading_lines[start:], delimiter=delimiter))
                skip_initial_space = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                if skip_initial_space:
                    cells = next(
                        csv.reader(leading_lines[start:], delimiter=delimiter, skipinitialspace=True)
                    )
            except csv.Error:
                continue
            if columns.is_header(cells):
                return start, delimiter, skip_initial_space
    detail = (
        f"the file starts with {leading_lines[0].strip()[:80]!r}" if leading_lines else "the file is empty"
    )
    raise columns.make_header_error(detail)


def _iter_json_rows(lines: Iterable[str], columns: ColumnNames) -> NumberedRows:
    decoder = json.JSONDecoder(
        object_pairs_hook=_build_object, parse_float=_parse_finite_float, parse_constant=_parse_finite_float
    )
    depth_message = f"values are nested more than {MAX_NESTING_DEPTH} levels deep"
    format_hint = "JSON Lines requires one complete {...} object on each line"
    missing_keys = set(columns.required)
    for line_number, text in enumerate(lines, 1):
        if text.isspace():
            continue
        try:
            value = decoder.decode(text)
            if not isinstance(value, dict):
                raise ValueError(f"expected an object, not {type(value).__name__}; {format_hint}")
            if _is_nested_deeper(value, MAX_NESTING_DEPTH):
                raise ValueError(depth_message)
            row = _build_object(list(zip(columns.canonicalize_names(value), value.values(), strict=True)))
        except json.JSONDecodeError as error:
            raise TableError(line_number, f"{error.msg} (character {error.pos + 1}); {format_hint}") from None
        except ValueError as error:
            raise TableError(line_number, str(error)) from None
        except RecursionError:
            raise TableError(line_number, depth_message) from None
        missing_keys -= row.keys()
        yield line_number, row
    if missing_keys:
        raise TableError(1, f"no object has the required keys ({', '.join(sorted(missing_keys))})")


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        reject_duplicate_names(name for name, _ in pairs)
    return fields


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number; use null instead")
    return number


def _is_nested_deeper(value: object, max_depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return max_depth == 0 or any(_is_nested_deeper(child, max_depth - 1) for child in children)
