"""Export to JSON Lines and .npy files, and import from them."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.concurrency import ProgressCallback, map_ordered, resolve_worker_count
from qbli_faiss.errors import ArgumentError, CollectionError, SourceError
from qbli_faiss.maintenance.info import get_collection_info
from qbli_faiss.models.entry import Entry, Fingerprint, validate_id, validate_metadata
from qbli_faiss.models.reports import CollectionInfo
from qbli_faiss.models.settings import THUMBNAILS
from qbli_faiss.schema import (
    build_columns,
    deserialize_settings,
    find_outdated_row_ids,
    find_version_mismatches,
    has_outdated_values,
    has_outdated_versions,
    require_current_extractors,
    serialize_settings,
    upgrade_extractor_versions,
    validate_column_values,
)
from qbli_faiss.sharding.creation import create_storage
from qbli_faiss.sharding.sharded_store import ShardedStore, open_storage
from qbli_faiss.storage.columns.base import Column
from qbli_faiss.storage.columns.dense_vector import DenseVectorColumn
from qbli_faiss.storage.file_headers import encode_npy_header
from qbli_faiss.storage.filesystem import check_free_space, create_directory_atomically, sync_tree
from qbli_faiss.storage.local_store import LocalStore, StoreDirectory
from qbli_faiss.storage.protocols import Storage
from qbli_faiss.storage.segment import RowValues
from qbli_faiss.storage.serialization import (
    DEFAULT_EXTRACTOR_VERSION,
    ENTRY_KEYS,
    FINGERPRINT_KEYS,
    FIRST_FORMAT_VERSION,
    SUPPORTED_FORMAT_VERSIONS,
    serialize_fields,
)
from qbli_faiss.storage.snapshot import Snapshot

MANIFEST_FILE_NAME = "collection.json"
ENTRIES_FILE_NAME = "entries.jsonl"
OUTDATED_KEY = "outdated"  # In an entry record of format 2, and only if true.
# Rows per transaction. Smaller segments would soon be merged. One column of these takes 270 MB.
IMPORT_BATCH_ROWS = 1 << 15
VALIDATION_BATCH_ROWS = 256  # Rows per task of a thread.

_READ_ERRORS = (OSError, ValueError, TypeError, KeyError, RecursionError)


class _Row(NamedTuple):
    entry: Entry
    values: RowValues
    is_outdated: bool


class _Line(NamedTuple):
    number: int  # From 1, including blank lines.
    row_index: int
    content: bytes


def export_collection(
    storage: LocalStore | ShardedStore, destination: Path, progress: ProgressCallback | None
) -> None:
    """Export a collection to the new directory `destination`, which appears atomically.

    Writers are blocked for the duration.

    Raises:
        CollectionError: `destination` exists, disk space is insufficient, a shard is remote, or the shards
            have incompatible extractor versions.
        DamageError: A segment does not match its checksums.
    """
    with create_directory_atomically(destination, storage.path) as temporary_directory, ExitStack() as locks:
        if isinstance(storage, LocalStore):
            stores = [storage]
        else:
            locks.enter_context(storage.lock_collection())
            stores = storage.get_local_stores()
        store_directories = [locks.enter_context(store.block_writers()) for store in stores]
        info = get_collection_info(storage)
        check_free_space(temporary_directory, info.disk_bytes)
        _write_manifest(temporary_directory, storage, info)
        _write_rows(temporary_directory, store_directories, info, progress)
        sync_tree(temporary_directory)


def _write_manifest(output_directory: Path, storage: Storage, info: CollectionInfo) -> None:
    version_pairs = storage.read(lambda snapshot: snapshot.extractor_versions)
    versions = dict(sorted(version_pairs))  # Keeps each column's highest version.
    mixed_columns = {name for name, version in version_pairs if version != versions[name]}
    if find_version_mismatches(version_pairs, mixed_columns):
        raise CollectionError(
            f"{storage.path}: its shards have different extractor versions. Run `qbli rebuild`."
        )
    manifest = {
        "version": info.format_version,
        "count": info.count,
        "settings": serialize_settings(info.settings),
        "extractor_versions": versions,
    }
    manifest |= storage.read(lambda snapshot: {"fields": snapshot.list_fields(), "roots": snapshot.roots})
    (output_directory / MANIFEST_FILE_NAME).write_text(json.dumps(manifest, indent=2))


def _write_rows(
    output_directory: Path,
    store_directories: list[StoreDirectory],
    info: CollectionInfo,
    progress: ProgressCallback | None,
) -> None:
    """Write the entries file and one .npy file per column, plus offsets for each variable-length column."""
    columns, row_numbers = build_columns(info.settings), itertools.count(1)
    value_sizes = np.zeros((len(columns), info.count + 1), np.int64)

    def write_snapshot(snapshot: Snapshot) -> None:
        outdated_row_ids = set(find_outdated_row_ids(snapshot).tolist())
        for (row_id, values), row_number in zip(snapshot.iter_row_values(), row_numbers, strict=False):
            entry = snapshot.catalog.get_entry(row_id)
            record = serialize_fields(entry, ENTRY_KEYS) | serialize_fields(
                entry.fingerprint, FINGERPRINT_KEYS
            )
            if info.format_version > FIRST_FORMAT_VERSION and row_id in outdated_row_ids:
                record[OUTDATED_KEY] = True
            print(json.dumps(record), file=entries_file)
            value_sizes[:, row_number] = [
                file.write(values[column.name] or _encode_missing_value(column))
                for column, file in zip(columns, column_files, strict=True)
            ]
            if progress:
                progress(row_number, info.count)

    with ExitStack() as stack:
        entries_file = stack.enter_context((output_directory / ENTRIES_FILE_NAME).open("w"))
        column_files = [
            stack.enter_context((output_directory / f"{column.name}.npy").open("wb")) for column in columns
        ]
        # NumPy pads a header so that it can be overwritten after the first axis has grown.
        for column, file in zip(columns, column_files, strict=True):
            file.write(_encode_column_header(column, row_count=0, byte_count=0))
        for store_directory in store_directories:
            store_directory.read(write_snapshot)
        for column, file, offsets in zip(columns, column_files, value_sizes.cumsum(1), strict=True):
            file.seek(0)
            file.write(_encode_column_header(column, row_count=info.count, byte_count=offsets[-1]))
            if not isinstance(column, DenseVectorColumn):
                np.save(output_directory / f"{column.name}.offsets.npy", offsets)


def _encode_column_header(column: Column, row_count: int, byte_count: int) -> bytes:
    if isinstance(column, DenseVectorColumn):
        return encode_npy_header(np.float32, (row_count, *column.shape))
    return encode_npy_header(np.uint8, (byte_count,))


def _encode_missing_value(column: Column) -> bytes:
    """Return the placeholder for a row that has no value in `column`."""
    if isinstance(column, DenseVectorColumn):
        return np.full(column.shape, np.nan, np.float32).tobytes()
    return b""


@dataclass(frozen=True)
class _InitializeStoreRequest:
    fields: list[str]
    roots: list[str]

    def __call__(self, store: LocalStore, progress: ProgressCallback | None) -> None:
        with store.begin_transaction() as transaction:
            transaction.declare_fields(self.fields)
            transaction.state.roots = self.roots


@dataclass(frozen=True)
class _InsertRowsRequest:
    entries_path: Path  # For error messages.

    def __call__(self, store: LocalStore, rows: list[_Row]) -> None:
        with store.begin_transaction() as transaction:
            if any(row.values[THUMBNAILS] and not row.is_outdated for row in rows):
                upgrade_extractor_versions(transaction)
            outdated_row_ids = []
            for entry, values, is_outdated in rows:
                if transaction.catalog.get_row_id(entry.id) is not None:
                    raise SourceError(f"{self.entries_path}: duplicate id {entry.id!r}")
                row_id = transaction.put_entry(entry, values)
                if is_outdated:
                    outdated_row_ids.append(row_id)
            if outdated_row_ids and not has_outdated_versions(transaction.state.extractor_versions.items()):
                transaction.mark_outdated_rows(np.array(outdated_row_ids))


def import_collection(
    source: Path, destination: Path, shard_count: int | None, progress: ProgressCallback | None
) -> None:
    """Create a collection from the export in `source`. The directory `destination` appears atomically.

    Raises:
        CollectionError: `destination` exists, disk space is insufficient, or this release cannot read the
            export's extractor versions.
        SourceError: The export is unreadable or invalid.
    """
    reader = _ExportReader(source)
    with create_directory_atomically(destination, source) as temporary_directory:
        check_free_space(temporary_directory, sum(path.stat().st_size for path in source.glob("*.npy")))
        settings_record = serialize_settings(reader.settings)
        create_storage(
            temporary_directory, settings_record, reader.columns, reader.extractor_versions, shard_count
        )
        storage = open_storage(temporary_directory)
        storage.map_shards(_InitializeStoreRequest(reader.fields, reader.roots))
        insert_request = _InsertRowsRequest(source / ENTRIES_FILE_NAME)
        for batch in itertools.batched(reader.iter_rows(progress), IMPORT_BATCH_ROWS, strict=False):
            storage.map_partitions(insert_request, batch, lambda row: row.entry.id)


class _ExportedColumn(NamedTuple):
    """The memory-mapped files of one column of an export."""

    array: NDArray[Any]
    offsets: NDArray[np.int64] | None  # None if each value is a row of `array`.
    missing_value: bytes | None  # The placeholder for a row without a value, if the column has one.

    def read_value(self, row_index: int) -> bytes:
        if self.offsets is not None:
            return self.array[self.offsets[row_index] : self.offsets[row_index + 1]].tobytes()
        value: bytes = self.array[row_index].tobytes()
        return b"" if value == self.missing_value else value


class _ExportedValues(Mapping[str, bytes]):
    """The values of one row, read on each access so that a batch of rows takes little memory."""

    def __init__(self, columns: Mapping[str, _ExportedColumn], row_index: int) -> None:
        self._columns, self._row_index = columns, row_index

    def __getitem__(self, name: str) -> bytes:
        return self._columns[name].read_value(self._row_index)

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


class _ExportReader:
    """Validates all that it reads: an export can have been edited, or written by another program."""

    def __init__(self, export_directory: Path) -> None:
        self._directory = export_directory
        manifest_path = export_directory / MANIFEST_FILE_NAME
        try:
            manifest = json.loads(manifest_path.read_bytes())
            if manifest["version"] not in SUPPORTED_FORMAT_VERSIONS:
                raise ValueError(
                    f"it has version {manifest['version']}, "
                    f"and this release reads up to {max(SUPPORTED_FORMAT_VERSIONS)}"
                )
            self.settings = deserialize_settings(manifest["settings"])
            self.entry_count = int(manifest["count"])
            self.columns = build_columns(self.settings)
            self.extractor_versions = _parse_extractor_versions(
                manifest.get("extractor_versions", {}), self.columns
            )
            self.fields = list(map(str, manifest.get("fields", [])))
            self.roots = list(map(str, manifest.get("roots", [])))
        except _READ_ERRORS as error:
            raise _translate_read_error(manifest_path, error) from error
        require_current_extractors(
            str(export_directory),
            self.extractor_versions.items(),
            remedy="Import it with the release that exported it, then run `qbli rebuild` with this release",
        )
        self._exported_columns = {column.name: self._load_column(column) for column in self.columns}

    def iter_rows(self, progress: ProgressCallback | None) -> Iterator[_Row]:
        """Validate the rows on all CPUs: most of the time is in the JPEG decoder, which releases the GIL."""
        batches = itertools.batched(self._iter_lines(), VALIDATION_BATCH_ROWS, strict=False)
        row_count = 0
        for rows in map_ordered(self._read_rows, batches, resolve_worker_count(None)):
            yield from rows
            row_count += len(rows)
            if progress:
                progress(row_count, self.entry_count)

    def _iter_lines(self) -> Iterator[_Line]:
        """Yield the lines of the entries file that are not blank, and check their count."""
        path, row_count = self._directory / ENTRIES_FILE_NAME, 0
        try:
            with path.open("rb") as file:
                for line_number, content in enumerate(file, 1):
                    if content.strip():
                        if row_count < self.entry_count:
                            yield _Line(line_number, row_count, content)
                        row_count += 1
        except OSError as error:
            raise _translate_read_error(path, error) from error
        if row_count != self.entry_count:
            raise SourceError(
                f"{path} has {row_count:,} entries, but count is {self.entry_count:,} in {MANIFEST_FILE_NAME}"
            )

    def _read_rows(self, lines: Iterable[_Line]) -> list[_Row]:
        return list(map(self._read_row, lines))

    def _read_row(self, line: _Line) -> _Row:
        mapped_values = _ExportedValues(self._exported_columns, line.row_index)
        try:
            record = json.loads(line.content)
            entry, values = _parse_entry(record), dict(mapped_values)
            validate_column_values(values, self.settings)
        except _READ_ERRORS as error:
            location = f"{self._directory / ENTRIES_FILE_NAME}, line {line.number}"
            raise _translate_read_error(location, error) from error
        is_marked = record.get(OUTDATED_KEY) is True and bool(values[THUMBNAILS])
        return _Row(entry, mapped_values, is_marked or has_outdated_values(values, self.settings))

    def _load_column(self, column: Column) -> _ExportedColumn:
        if isinstance(column, DenseVectorColumn):
            array = self._load_array(column.name, np.float32, (self.entry_count, *column.shape))
            is_optional = column.name in self.settings.methods
            return _ExportedColumn(array, None, _encode_missing_value(column) if is_optional else None)
        offsets = self._load_array(f"{column.name}.offsets", np.int64, (self.entry_count + 1,))
        return _ExportedColumn(self._load_array(column.name, np.uint8, (int(offsets[-1]),)), offsets, None)

    def _load_array(self, name: str, dtype: type, shape: tuple[int, ...]) -> NDArray[Any]:
        path = self._directory / f"{name}.npy"
        try:
            array = np.load(path, mmap_mode="r")
            if (array.dtype, array.shape) != (dtype, shape):
                raise ValueError(f"expected {np.dtype(dtype)} {shape}, found {array.dtype} {array.shape}")
        except (OSError, ValueError, EOFError) as error:
            raise _translate_read_error(path, error) from error
        return np.asarray(array)


def _parse_extractor_versions(record: object, columns: list[Column]) -> dict[str, int]:
    if not (isinstance(record, dict) and all(type(version) is int for version in record.values())):
        raise ValueError(f"extractor_versions must map column names to integers, not {record!r:.60}")
    return {column.name: record.get(column.name, DEFAULT_EXTRACTOR_VERSION) for column in columns}


def _parse_entry(record: Any) -> Entry:
    def get_optional(key: str, expected_type: type) -> Any:
        if not isinstance(value := record.get(key), expected_type | None):
            raise ArgumentError(f"{key} must be {expected_type.__name__} or null, not {value!r:.60}")
        return value

    def get_positive(key: str) -> int | None:
        value: int | None = get_optional(key, int)
        if value is not None and value < 1:
            raise ArgumentError(f"{key} must be at least 1, not {value}")
        return value

    entry_id = validate_id(record["id"])
    return Entry(
        id=entry_id,
        metadata=validate_metadata(record.get("metadata", {}), entry_id),
        source=get_optional("source", str),
        width=get_positive("width"),
        height=get_positive("height"),
        page=get_positive("page") or 1,
        pages=get_positive("pages") or 1,
        fingerprint=Fingerprint(
            version=get_optional("version", str),
            size=get_optional("size", int),
            mtime_ns=get_optional("mtime_ns", int),
            digest=get_optional("digest", str),
        ),
    )


def _translate_read_error(location: Path | str, error: Exception) -> SourceError:
    if isinstance(error, KeyError):
        return SourceError(f"{location}: the key {error} is missing")
    return SourceError(f"{location}: {getattr(error, 'strerror', None) or error}")
