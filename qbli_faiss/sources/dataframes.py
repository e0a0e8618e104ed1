"""Streaming of the rows of pandas, Polars and Arrow tables, and of Parquet files."""

from collections.abc import Iterable, Iterator
from typing import IO, Any, Protocol, TypeIs

from qbli_faiss.errors import QbliError, SourceError
from qbli_faiss.extras import import_extra
from qbli_faiss.models.entry import is_missing_value, validate_metadata
from qbli_faiss.sources.table_columns import ColumnNames, NumberedRows, TableError

BATCH_ROWS = 1024
_UNNAMED_INDEX_COLUMN = "__index_level_0__"  # what pandas adds to an Arrow table or a Parquet file


class Table(Protocol):
    """A pandas or Polars data frame, a Polars lazy frame, or an Arrow table or record batch reader."""

    @property
    def columns(self) -> Any:
        """Its columns or their names."""


def is_table(value: object) -> TypeIs[Table]:
    """Return whether `value` is a table. A single column is not: it is an iterable of paths."""
    return hasattr(type(value), "columns") or hasattr(type(value), "read_next_batch")


def iter_table_rows(table: Any, columns: ColumnNames) -> NumberedRows:
    """Yield each row's number and its values, except the missing ones. Raises `SourceError`."""
    try:
        yield from _label_rows(_iter_batches(table), columns)
    except TableError as error:
        raise SourceError(f"the table, {error}") from error


def iter_parquet_rows(file: IO[bytes], name: str, columns: ColumnNames) -> NumberedRows:
    """Like `iter_table_rows`, with values converted to JSON. Raises `TableError`."""
    parquet = import_extra("pyarrow.parquet", f"{name}: a Parquet file", SourceError)

    def iter_batches() -> Iterator[dict[Any, list[Any]]]:
        reader = parquet.ParquetFile(file)
        yield dict.fromkeys(reader.schema_arrow.names, [])  # noqa: RUF024
        yield from (batch.to_pydict() for batch in reader.iter_batches(BATCH_ROWS))

    for number, row in _label_rows(iter_batches(), columns):
        try:
            yield number, validate_metadata(row, "the row")
        except QbliError as error:
            raise TableError(number, str(error)) from None


def _iter_batches(table: Any) -> Iterator[dict[Any, list[Any]]]:
    if hasattr(type(table), "collect_batches"):
        yield from (batch for frame in table.collect_batches() for batch in _iter_batches(frame))
    elif hasattr(type(table), "read_next_batch"):
        yield from (batch.to_pydict() for batch in table)
    elif type(table).__name__ == "RecordBatch":  # narwhals accepts only an Arrow table.
        yield from (table.slice(n, BATCH_ROWS).to_pydict() for n in range(0, len(table), BATCH_ROWS))
    else:
        narwhals = import_extra("narwhals", "a table", SourceError)
        if narwhals.dependencies.is_pandas_like_dataframe(table) and any(table.index.names):
            table = table.reset_index(drop=set(table.index.names) <= set(table.columns))
        frame = narwhals.from_native(table, eager_only=True)
        for start in range(0, max(len(frame), 1), BATCH_ROWS):
            yield frame[start : start + BATCH_ROWS].to_dict(as_series=False)


def _label_rows(batches: Iterable[dict[Any, list[Any]]], columns: ColumnNames) -> NumberedRows:
    number = 0
    try:
        for batch in batches:
            batch.pop(_UNNAMED_INDEX_COLUMN, None)
            if not columns.is_header(names := columns.parse_header(map(str, batch))):
                raise columns.make_header_error(f"the columns are {names!s:.200}")
            for values in zip(*batch.values(), strict=True):
                number += 1
                pairs = zip(names, values, strict=True)
                if row := {name: v for name, v in pairs if v is not None and not is_missing_value(v)}:
                    yield number, row
    except TableError, QbliError:
        raise
    except Exception as error:  # Each library has exception types of its own.
        raise TableError(number + 1, " ".join(str(error).split())) from error
