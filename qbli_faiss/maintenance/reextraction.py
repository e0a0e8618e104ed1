"""Resumable re-extraction of features from the original images, committed in one transaction."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from operator import methodcaller
from typing import Self, TypedDict

from qbli_faiss.concurrency import ProgressCallback, map_ordered, resolve_worker_count
from qbli_faiss.errors import DamageError, ImageError, QbliError, UnreadPicturesError
from qbli_faiss.ingest.originals import OriginalLoader, load_original
from qbli_faiss.ingest.worker import PageFeatures, extract_pages
from qbli_faiss.models.entry import Entry, PathLike
from qbli_faiss.models.paths import make_absolute
from qbli_faiss.models.reports import Failure
from qbli_faiss.models.settings import KEYPOINTS, SIGNATURES, Settings
from qbli_faiss.schema import (
    build_columns,
    find_version_mismatches,
    get_extractor_versions,
    load_settings,
    serialize_settings,
    upgrade_extractor_versions,
)
from qbli_faiss.sharding.operations import UserCallback
from qbli_faiss.sharding.shard_store import SettingsChange
from qbli_faiss.sources.files import SourceReader
from qbli_faiss.storage.catalog import SegmentState
from qbli_faiss.storage.columns.dense_vector import DenseVectorColumn
from qbli_faiss.storage.filesystem import check_free_space
from qbli_faiss.storage.local_store import StoreDirectory, StoreWriter
from qbli_faiss.storage.segment import RowValues
from qbli_faiss.storage.snapshot import Snapshot
from qbli_faiss.storage.staging import CheckpointStore

MAX_ROWS_PER_CHECKPOINT = 4096
CHECKPOINT_INTERVAL_SECONDS = 30  # Bounds the work that is lost if the process is killed.
# Sizes for the free space check.
FLOAT32_BYTES = 4
MAX_THUMBNAIL_AND_LAYOUT_BYTES_PER_ROW = 10_000
KEYPOINT_BYTES_PER_ROW = 10_000

type _PageRows = list[tuple[int, Entry]]  # The row ids and entries of the pages of one original.


class ReextractionArguments(TypedDict, total=False):
    """The fields of `ReextractionOptions`, as keyword arguments."""

    load: OriginalLoader | None
    relative_to: PathLike | None
    drop_missing: bool
    workers: int | None
    progress: ProgressCallback | None


@dataclass(frozen=True)
class ReextractionOptions:
    """How a rebuild or repair loads the original images.

    Attributes:
        load: Returns an entry's original, instead of reading its recorded source.
        relative_to: The current base directory of relative source paths.
        drop_missing: Remove the entries whose originals cannot be loaded, instead of failing.
        workers: Number of extraction threads, or None for the default.
        progress: Receives the completed and total counts.
    """

    load: OriginalLoader | None = None
    relative_to: PathLike | None = None
    drop_missing: bool = False
    workers: int | None = None
    progress: ProgressCallback | None = None

    def make_portable(self) -> Self:
        """Return a copy for a shard request: a worker has neither `progress` nor this working directory."""
        return replace(
            self,
            load=UserCallback(self.load) if self.load else None,
            relative_to=None if self.relative_to is None else make_absolute(self.relative_to),
            progress=None,
        )


def reextract_segments(
    writer: StoreWriter,
    settings: Settings,
    segments: Sequence[SegmentState],
    options: ReextractionOptions,
    progress: ProgressCallback | None,
) -> list[Failure]:
    """Replace `segments` with newly extracted features, resuming from the checkpoints of an interrupted run.

    If `settings` differ from the store's, or it has an extractor version mismatch, `segments` must be all of
    its segments, and it must have no pending rows.

    Returns:
        The entries that were dropped because their originals could not be loaded.

    Raises:
        CollectionError: Disk space is insufficient.
        UnreadPicturesError: An original cannot be loaded, and `options.drop_missing` is not set.
    """
    return stage_reextraction(writer.directory, settings, segments, options, progress)(writer)


def stage_reextraction(
    directory: StoreDirectory,
    settings: Settings,
    segments: Sequence[SegmentState],
    options: ReextractionOptions,
    progress: ProgressCallback | None,
) -> SettingsChange:
    """Write the checkpoints of `reextract_segments`, and return the function that commits them.

    That function accepts the writer of `directory`, or of a copy that includes the checkpoints.
    """
    checkpoints = _open_checkpoints(directory, settings)
    row_count = sum(segment.live_row_count for segment in segments)
    check_free_space(directory.path, row_count * estimate_row_bytes(settings) - checkpoints.get_disk_bytes())
    with SourceReader() as source_reader:
        job = _ReextractionJob(directory, settings, checkpoints, options, source_reader, row_count, progress)
        checkpoint_names = {segment.name: job.extract_segment(segment) for segment in segments}
    if job.failures and not options.drop_missing:
        raise UnreadPicturesError(directory.name, job.failures)
    return partial(_commit_checkpoints, settings, checkpoint_names, job.failures)


def _open_checkpoints(directory: StoreDirectory, settings: Settings) -> CheckpointStore:
    return CheckpointStore(
        directory.path,
        serialize_settings(settings),
        build_columns(settings),
        get_extractor_versions(settings),
    )


def _commit_checkpoints(
    settings: Settings,
    checkpoint_names: dict[str, list[str]],
    failures: list[Failure],
    writer: StoreWriter,
) -> list[Failure]:
    directory = writer.directory
    checkpoints = _open_checkpoints(directory, settings)
    with writer.begin_transaction() as transaction:
        upgrade_extractor_versions(transaction, checkpoint_names)
        for name in chain(*checkpoint_names.values()):
            for row_id, size in checkpoints.load_new_sizes(name).items():
                transaction.set_image_size(row_id, *size)
        for failure in failures:
            transaction.delete_catalog_entry(failure.name)
        for segment in list(transaction.state.segments):
            if segment.name in checkpoint_names:
                checkpoint_files = [checkpoints.open_files(name) for name in checkpoint_names[segment.name]]
                transaction.replace_segment(segment, checkpoint_files)
        transaction.set_columns(
            serialize_settings(settings), build_columns(settings), get_extractor_versions(settings)
        )
    CheckpointStore.delete_checkpoints(directory.path)
    writer.delete_orphan_segments()
    return failures


def reextract_rows(
    directory: StoreDirectory,
    row_ids: Sequence[int],
    settings: Settings,
    options: ReextractionOptions,
    source_reader: SourceReader,
) -> Iterator[tuple[int, Entry, RowValues | QbliError]]:
    """Yield each row's id and entry, with its new values or the reason that its original cannot be loaded.

    The entry has the size that the original decodes to now, because keypoint positions depend on it.
    """
    roots = directory.state.roots
    if options.relative_to is not None:
        roots = [str(options.relative_to), *roots]

    def extract_original(pages: _PageRows) -> tuple[_PageRows, list[PageFeatures] | QbliError]:
        _, entry = pages[0]
        try:
            image = load_original(entry, roots, options.load, source_reader)
            if len(features := extract_pages(image, entry.id, settings)) < pages[-1][1].page:
                raise ImageError(
                    f"{entry.id}: has only {len(features)} pages now; remove it and add it again"
                )
            return pages, features
        except QbliError as error:
            return pages, error

    entries = directory.read(lambda snapshot: snapshot.get_entries(row_ids))
    groups = groupby(zip(row_ids, entries, strict=True), lambda page: page[1].original_id)
    originals = (list(pages) for _, pages in groups)
    for pages, result in map_ordered(extract_original, originals, resolve_worker_count(options.workers)):
        for row_id, entry in pages:
            if isinstance(result, QbliError):
                yield row_id, entry, result
            else:
                (width, height), values = result[entry.page - 1]
                yield row_id, replace(entry, width=width, height=height), values


def estimate_row_bytes(settings: Settings) -> int:
    """Return the approximate size on disk of a row that has an image."""
    vector_columns = [column for column in build_columns(settings) if isinstance(column, DenseVectorColumn)]
    vector_bytes = sum(FLOAT32_BYTES * math.prod(column.shape) for column in vector_columns)
    keypoint_bytes = KEYPOINT_BYTES_PER_ROW if KEYPOINTS in settings.methods else 0
    return vector_bytes + keypoint_bytes + MAX_THUMBNAIL_AND_LAYOUT_BYTES_PER_ROW


class _ReextractionJob:
    """Extracts rows into checkpoints, and collects the entries whose originals cannot be loaded."""

    def __init__(
        self,
        directory: StoreDirectory,
        settings: Settings,
        checkpoints: CheckpointStore,
        options: ReextractionOptions,
        source_reader: SourceReader,
        row_count: int,
        progress: ProgressCallback | None,
    ) -> None:
        self.failures: list[Failure] = []
        self._directory = directory
        self._settings = settings
        self._checkpoints = checkpoints
        self._options = options
        self._source_reader = source_reader
        self._completed_count, self._row_count, self._progress = 0, row_count, progress

    def extract_segment(self, segment: SegmentState) -> list[str]:
        """Extract the live rows of `segment`, and return the names of its non-empty checkpoints."""
        # The segment's own row id file can be the corrupt one, so the row ids come from the catalog.
        row_ids = self._directory.read(
            lambda snapshot: list(snapshot.catalog.iter_row_ids(*snapshot.state.get_row_range(segment)))
        )
        checkpoint_names = []
        for block_index, block_row_ids in groupby(row_ids, lambda row_id: row_id // MAX_ROWS_PER_CHECKPOINT):
            name = f"{segment.first_row_id}-{block_index}"
            if self._update_checkpoint(segment, name, list(block_row_ids)):
                checkpoint_names.append(name)
        return checkpoint_names

    def _update_checkpoint(self, segment: SegmentState, name: str, row_ids: list[int]) -> bool:
        """Extract the `row_ids` that checkpoint `name` lacks, and return whether it has any rows."""
        saved_row_ids = self._checkpoints.get_row_ids(name)
        if saved_row_ids == row_ids:
            self._report_progress(len(row_ids))
            return True
        saved_values = self._checkpoints.load_checkpoint(name) if saved_row_ids else {}
        saved_sizes = self._checkpoints.load_new_sizes(name) if saved_row_ids else {}
        new_sizes = {row_id: saved_sizes[row_id] for row_id in row_ids if row_id in saved_sizes}
        values = {row_id: saved_values[row_id] for row_id in row_ids if row_id in saved_values}
        values |= self._directory.read(partial(self._salvage_signatures, segment, row_ids))
        self._report_progress(len(values))
        last_save_time = time.monotonic()
        missing_row_ids = [row_id for row_id in row_ids if row_id not in values]
        try:
            for row_id, entry, result in reextract_rows(
                self._directory, missing_row_ids, self._settings, self._options, self._source_reader
            ):
                if isinstance(result, QbliError):
                    self.failures.append(Failure(entry.id, result))
                else:
                    if [entry] != self._directory.read(methodcaller("get_entries", [row_id])):
                        new_sizes[row_id] = entry.width, entry.height
                    values[row_id] = result
                self._report_progress(1)
                if values and time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_SECONDS:
                    self._checkpoints.save_checkpoint(name, values, new_sizes)
                    last_save_time = time.monotonic()
        finally:
            if values:
                self._checkpoints.save_checkpoint(name, values, new_sizes)
        return bool(values)

    def _salvage_signatures(
        self, segment: SegmentState, row_ids: list[int], snapshot: Snapshot
    ) -> dict[int, RowValues]:
        """Return the stored signatures of entries that have no image, if they are compatible and intact."""
        entries = zip(row_ids, snapshot.get_entries(row_ids), strict=True)
        signature_only_row_ids = [row_id for row_id, entry in entries if entry.width is None]
        if (
            signature_only_row_ids
            and not find_version_mismatches(snapshot.extractor_versions, [SIGNATURES])
            and load_settings(snapshot).has_same_signatures(self._settings)
        ):
            with suppress(DamageError):
                signatures = snapshot.salvage_values(segment, SIGNATURES, signature_only_row_ids)
                return {row_id: {SIGNATURES: value} for row_id, value in signatures}
        return {}

    def _report_progress(self, row_count: int) -> None:
        self._completed_count += row_count
        if self._progress:
            self._progress(self._completed_count, self._row_count)
