"""Checkpoints of a resumable re-extraction: recomputed rows that will replace segments."""

import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from qbli_faiss.errors import DamageError
from qbli_faiss.storage.columns.base import Column
from qbli_faiss.storage.segment import RowValues, Segment, write_segment
from qbli_faiss.storage.segment_files import SegmentFiles
from qbli_faiss.storage.serialization import ExtractorVersions, compute_staging_digest

STAGING_DIRECTORY_NAME = "staging"
CHECKPOINT_MANIFEST_FILE_NAME = "manifest.json"
CHECKPOINT_SIZES_FILE_NAME = "sizes.json"  # absent if no row has a new size

type ImageSizes = dict[int, tuple[int | None, int | None]]  # width and height by row id


class CheckpointStore:
    """Named checkpoints, each in the format of a segment.

    A row id always identifies the same image, so a checkpoint never becomes stale. The constructor deletes
    the checkpoints that were saved for other `settings` or `extractor_versions`.
    """

    def __init__(
        self,
        store_directory: Path,
        settings: Mapping[str, object],
        columns: Sequence[Column],
        extractor_versions: ExtractorVersions,
    ) -> None:
        self._columns = columns
        staging_directory = store_directory / STAGING_DIRECTORY_NAME
        self._directory = staging_directory / compute_staging_digest(settings, extractor_versions)
        for directory in staging_directory.glob("*"):
            if directory != self._directory:
                shutil.rmtree(directory)

    @staticmethod
    def delete_checkpoints(store_directory: Path) -> None:
        """Delete every checkpoint of a store."""
        shutil.rmtree(store_directory / STAGING_DIRECTORY_NAME, ignore_errors=True)

    def get_disk_bytes(self) -> int:
        """Return the total size of the checkpoints."""
        return sum(path.stat().st_size for path in self._directory.glob("*/*"))

    def open_files(self, name: str) -> SegmentFiles:
        """Return the files of a checkpoint, for `WriteTransaction.replace_segment`."""
        directory = self._directory / name
        return SegmentFiles(directory, json.loads((directory / CHECKPOINT_MANIFEST_FILE_NAME).read_bytes()))

    def get_row_ids(self, name: str) -> list[int]:
        """Return the row ids of a checkpoint, or an empty list if it is missing, incomplete or corrupt."""
        with suppress(OSError, ValueError, DamageError):
            segment = Segment.open(self.open_files(name))
            segment.verify_checksums()
            return list(segment.row_ids.tolist())
        return []

    def load_checkpoint(self, name: str) -> dict[int, RowValues]:
        """Return the values of a checkpoint by row id."""
        segment = Segment.open(self.open_files(name))
        rows = segment.read_rows(self._columns, 0, len(segment.row_ids))
        return dict(zip(segment.row_ids.tolist(), rows, strict=True))

    def load_new_sizes(self, name: str) -> ImageSizes:
        """Return the sizes of the rows of a checkpoint whose originals now decode to another size."""
        files = self.open_files(name)
        if CHECKPOINT_SIZES_FILE_NAME not in files.manifest:
            return {}
        records = json.loads((files.directory / CHECKPOINT_SIZES_FILE_NAME).read_bytes())
        return {int(row_id): (width, height) for row_id, (width, height) in records.items()}

    def save_checkpoint(
        self, name: str, values_by_row_id: Mapping[int, RowValues], new_sizes: ImageSizes
    ) -> None:
        """Create or replace a checkpoint. An interruption never leaves a partial one that is readable."""
        segment = Segment.from_rows(dict(sorted(values_by_row_id.items())))
        temporary_directory = self._directory / "draft"
        shutil.rmtree(temporary_directory, ignore_errors=True)
        sources = [(segment, np.arange(len(values_by_row_id)))]
        files = SegmentFiles(temporary_directory, write_segment(temporary_directory, self._columns, sources))
        if new_sizes:
            files.write_file(CHECKPOINT_SIZES_FILE_NAME, [json.dumps(new_sizes).encode()])
        files.write_file(CHECKPOINT_MANIFEST_FILE_NAME, [json.dumps(files.manifest).encode()])
        shutil.rmtree(self._directory / name, ignore_errors=True)
        temporary_directory.rename(self._directory / name)
