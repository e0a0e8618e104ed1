"""Normalization of the paths and `Item`s passed to `add_many` into `IngestRecord`s."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypedDict

from qbli_faiss.concurrency import map_network_tasks
from qbli_faiss.errors import ArgumentError, ImageError, QbliError, SourceError
from qbli_faiss.imaging import ImageLike, compute_content_digest, copy_image_input, get_display_name
from qbli_faiss.models.entry import (
    Entry,
    Fetch,
    Fingerprint,
    Item,
    Metadata,
    PathLike,
    is_image_content,
    validate_id,
    validate_metadata,
)
from qbli_faiss.models.paths import has_redacted_credentials, is_url, join_source, make_absolute
from qbli_faiss.models.reports import Failure
from qbli_faiss.sources.base import ListedFile, SkippedFile, SourceFile, UnreadableFile
from qbli_faiss.sources.dataframes import Table, is_table, iter_table_rows
from qbli_faiss.sources.files import download_listed_image, list_files
from qbli_faiss.sources.metadata_file import MetadataFile
from qbli_faiss.sources.object_storage import get_object_info, read_object
from qbli_faiss.sources.table_columns import KeyColumns

# Paths are strings, because pathlib would dominate the run time on a million files.
# ruff: noqa: PTH100, PTH110, PTH116, PTH118


@dataclass(frozen=True, slots=True)
class IngestRecord:
    """One validated input.

    Attributes:
        id: Entry id of the first page.
        name: Display name for error messages.
        image: The content, an absolute path, or a function that returns either.
        metadata: The new metadata, or None to keep the stored metadata.
        source: The path to record in the entry, if the image is a file.
        fingerprint: The fields that are known without reading the image.
        is_archive_member: If true, `image` is readable only until the next record is listed.
        paths: The absolute path, if the image is a file, followed by its `SourceFile.cp437_path`, if any.
        id_origin: Whether `id` is the default, or comes from a row of the metadata file or from an `Item`.
        inherited_entries: Stored pages of the same file. Their metadata fields are kept unless `metadata`
            has them too, and those of another id are removed after the write.
    """

    id: str
    name: str
    image: ImageLike | Fetch
    metadata: Metadata | None
    source: str | None
    fingerprint: Fingerprint
    is_archive_member: bool = False
    paths: tuple[str, ...] = ()
    id_origin: Literal["default", "row", "item"] = "default"
    inherited_entries: tuple[Entry, ...] = ()

    @property
    def is_remote(self) -> bool:
        """Whether `image` is a function that downloads a URL, which any thread may call."""
        return bool(self.paths) and not self.is_archive_member and is_url(self.paths[0])


type Inputs = Iterable[PathLike | Item] | PathLike | Table
type ListedRecord = IngestRecord | Failure | SkippedFile


class SourceArguments(TypedDict, total=False):
    """The keyword arguments that say how inputs become entries.

    Attributes:
        metadata_file: A CSV, JSON Lines, .xlsx or Parquet file with the id and metadata for each path.
        relative_to: The directory that default ids and recorded source paths are relative to.
        path_column: The column of a table or of `metadata_file` that has the paths; by default "path".
        id_column: The one that has the ids; by default "id", if it exists.
    """

    metadata_file: PathLike | None
    relative_to: PathLike | None
    path_column: str | None
    id_column: str | None


class RecordIterable:
    """A single pass over the caller's inputs. `SourceArguments` describes the options.

    Attributes:
        root: Absolute `relative_to` directory with a trailing slash, or None.
        listed_sources: Absolute paths of the files, directories and archives listed so far.
        skipped_paths: Absolute paths that may exist but produced no record. Pruning keeps their entries.
    """

    def __init__(
        self,
        inputs: Inputs | Item,
        *,
        metadata_file: PathLike | None = None,
        relative_to: PathLike | None = None,
        path_column: str | None = None,
        id_column: str | None = None,
    ) -> None:
        self.root = None if relative_to is None else os.path.join(make_absolute(relative_to), "")
        self.listed_sources: set[str] = set()
        self.skipped_paths: set[str] = set()
        self._metadata_file: MetadataFile | None = None
        self._inputs: Iterable[PathLike | Item | Failure]
        columns = KeyColumns(path_column or "path", id_column)
        if is_image_content(inputs):
            raise ArgumentError(f"inputs must be paths or items, not {type(inputs).__name__}; use add")
        if is_table(inputs):
            if metadata_file is not None:
                raise ArgumentError("metadata_file does not apply to a table, whose columns are the metadata")
            self._inputs = self._iter_table_items(inputs, columns)
        elif metadata_file is None and (path_column or id_column):
            raise ArgumentError("path_column and id_column require a table or a metadata file")
        else:
            self._inputs = [inputs] if isinstance(inputs, str | os.PathLike | Item) else inputs
        if metadata_file is not None:
            self._inputs = list(self._inputs)
            paths = [os.fspath(source) for source in self._inputs if isinstance(source, str | os.PathLike)]
            roots = [*paths, *filter(None, [self.root])]
            self._metadata_file = MetadataFile(metadata_file, roots=roots, columns=columns)

    def __iter__(self) -> Iterator[ListedRecord]:
        for records in map_network_tasks(self._convert_input, self._inputs, _is_remote_item):
            yield from records
        if table := self._metadata_file:
            for row in table.get_unmatched_rows():
                cause = (
                    f"line {row.line_number}: {get_display_name(row.path)!r} matches no image in the sources"
                )
                yield Failure(row.id or get_display_name(row.path), SourceError(f"{table.name}, {cause}"))

    def _iter_table_items(self, table: Table, columns: KeyColumns) -> Iterator[Item | Failure]:
        for number, row in iter_table_rows(table, columns.names):
            image, id = columns.pop_keys(row)
            if image is None or (isinstance(image, str) and not image.strip()):
                name = f"row {number}" if id is None else str(id)
                yield Failure(name, ArgumentError(f"the table, row {number}: {columns.path} is empty"))
                continue
            if self.root and isinstance(image, str):
                path = join_source(self.root, image)
                image = path if is_url(path) or os.path.exists(path) else image
            yield Item(id, image, row)

    def _convert_input(self, value: PathLike | Item | Failure) -> Iterable[ListedRecord]:
        if isinstance(value, Failure):
            return [value]
        if isinstance(value, str | os.PathLike):
            self.listed_sources.add(make_absolute(value))
            return map(self._convert_file, list_files(value))
        item = value if isinstance(value, Item) else Item(None, value)
        try:
            return [self._convert_item(item)]
        except QbliError as error:
            if isinstance(item.image, str | os.PathLike):
                self.skipped_paths.add(make_absolute(item.image))
            return [Failure(get_display_name(item.image) if item.id is None else str(item.id), error)]

    def _make_source_path(self, absolute_path: str) -> str:
        if self.root and not (absolute_path + "/").startswith(self.root):
            raise ArgumentError(f"{absolute_path}: is outside the relative_to directory {self.root}")
        return absolute_path[len(self.root or "") :]

    def _convert_file(self, file: ListedFile) -> IngestRecord | Failure | SkippedFile:
        if not isinstance(file, SourceFile):
            self.skipped_paths.add(file.path)
        if isinstance(file, SkippedFile):
            return file
        row = self._metadata_file.match_row(file.path) if self._metadata_file else None
        if isinstance(file, UnreadableFile):
            return Failure(file.path, SourceError(file.error))
        paths = (file.path, file.cp437_path) if file.cp437_path else (file.path,)
        if self._metadata_file and file.cp437_path:
            row = row or self._metadata_file.match_row(file.cp437_path)
        try:
            source = self._make_source_path(file.path)
            return IngestRecord(
                validate_id(row.id if row and row.id else source),
                file.path,
                file.read or (partial(download_listed_image, file.path) if file.version else file.path),
                validate_metadata(row.metadata, file.path) if row else None,
                source,
                Fingerprint(file.version, file.size, file.mtime_ns),
                is_archive_member=file.read is not None,
                paths=paths,
                id_origin="row" if row and row.id else "default",
            )
        except QbliError as error:
            self.skipped_paths.update(paths)
            return Failure(file.path, error)

    def _convert_item(self, item: Item) -> IngestRecord:
        id, image, source = item.id, item.image, None
        name = get_display_name(image) if id is None else validate_id(id)
        fingerprint = Fingerprint(None if item.version is None else str(item.version))
        if isinstance(image, str | os.PathLike) and is_url(image):
            source = self._make_source_path(name := make_absolute(image))
            if fingerprint.version is None or has_redacted_credentials(name):
                info = get_object_info(name)
                fingerprint = Fingerprint(info.version, info.size)
            image = partial(read_object, name)
        elif isinstance(image, str | os.PathLike):
            name = image = os.path.abspath(image)
            source = self._make_source_path(image)
            try:
                stat_result = os.stat(image)
            except (OSError, ValueError) as error:
                raise ImageError(f"{name}: {getattr(error, 'strerror', error)}") from None
            fingerprint = fingerprint._replace(size=stat_result.st_size, mtime_ns=stat_result.st_mtime_ns)
        elif not callable(image):
            # The caller may close or overwrite it before a worker runs.
            image = copy_image_input(image, name)
        if id is None:
            if callable(image):
                raise ArgumentError(f"{name}: id is required when image is a function")
            id = source or compute_content_digest(image)
        metadata = None if item.metadata is None else validate_metadata(item.metadata, name)
        return IngestRecord(
            validate_id(id),
            name,
            image,
            metadata,
            source,
            fingerprint,
            paths=() if source is None else (name,),
            id_origin="default" if item.id is None else "item",
        )


def make_duplicate_id_error(record: IngestRecord) -> ArgumentError:
    """Describe a record whose id an earlier input of the same call has."""
    return ArgumentError(f"{record.name}: duplicate id {record.id!r}; use replace to keep the last")


def _is_remote_item(value: object) -> bool:
    return isinstance(value, Item) and is_url(value.image)


def buffer_archive_member(record: IngestRecord) -> IngestRecord:
    """Read an archive member into memory before the listing advances. Other records are returned as is."""
    if record.is_archive_member and callable(record.image):
        return replace(record, image=record.image())
    return record
