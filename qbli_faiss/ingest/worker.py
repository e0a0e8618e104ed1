"""The worker stage of ingestion: fetch, hash and decode each image, and extract its features."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from qbli_faiss.errors import ImageError, QbliError
from qbli_faiss.imaging import ImageLike, compute_content_digest, copy_image_input
from qbli_faiss.ingest.inputs import IngestRecord
from qbli_faiss.models.entry import Entry, Fetch
from qbli_faiss.models.reports import Failure
from qbli_faiss.models.settings import Settings
from qbli_faiss.sources.object_storage import download_if_url
lazy from qbli_faiss.features.extraction import extract_columns  # Imports numba.

MAX_BUFFERED_FILE_BYTES = 1 << 25  # A larger file is hashed and decoded from disk, to bound memory.


class ExtractionJob(NamedTuple):
    """A record whose image must be read, and the entry currently stored under its id."""

    record: IngestRecord
    stored_entry: Entry | None


class PageFeatures(NamedTuple):
    """The (width, height) of one page in pixels, and its serialized features by column name."""

    size: tuple[int, int]
    values: dict[str, bytes]


@dataclass(frozen=True, slots=True)
class ExtractionResult:
    """The content digest of an image and its features. `pages` is empty if the digest is unchanged."""

    digest: str
    pages: list[PageFeatures]


@dataclass(frozen=True)
class ExtractionTask:
    """Jobs that are sent to a worker together. It is not a list, because Dask would traverse every item."""

    settings: Settings
    jobs: Sequence[ExtractionJob]

    def run_jobs(self) -> list[ExtractionResult | Failure]:
        """Return one result per job, in order."""
        return [_run_job(job, self.settings) for job in self.jobs]


def fetch_image(image: ImageLike | Fetch, name: str) -> ImageLike:
    """Load an image input into memory, calling it first if it is a fetch function.

    Returns:
        The content, or the path itself if the file exceeds `MAX_BUFFERED_FILE_BYTES`.

    Raises:
        ImageError: Reading or fetching failed. The message starts with `name`.
    """
    try:
        if callable(image):
            image = image()
        image = download_if_url(image)
        if not isinstance(image, str | os.PathLike):
            return copy_image_input(image, name)
        with open(image, "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall() if os.fstat(file.fileno()).st_size <= MAX_BUFFERED_FILE_BYTES else image
    except QbliError:
        raise
    except Exception as error:  # A fetch function can raise any exception.
        cause = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
        raise ImageError(f"{name}: {cause}") from error


def download_job(job: ExtractionJob) -> ExtractionJob | Failure:
    """Replace the function of a remote record with its result."""
    if not (record := job.record).is_remote:
        return job
    try:
        return job._replace(record=replace(record, image=fetch_image(record.image, record.name)))
    except QbliError as error:
        return Failure(record.id, error)


def extract_pages(image: ImageLike, name: str, settings: Settings) -> list[PageFeatures]:
    """Decode `image` and extract the columns that `settings` enables for each page."""
    return [PageFeatures(*page) for page in extract_columns(image, name, settings)]


def _run_job(job: ExtractionJob, settings: Settings) -> ExtractionResult | Failure:
    record, stored_entry = job
    try:
        image = fetch_image(record.image, record.name)
        listed_bytes = record.fingerprint.size
        if isinstance(image, bytes) and listed_bytes not in (None, 0, len(image)):
            raise ImageError(
                f"{record.name}: read {len(image):,} bytes, expected {listed_bytes:,}; "
                "the file changed during ingestion, or the path resolves to another file on the worker"
            )
        digest = compute_content_digest(image)
        is_unchanged = stored_entry is not None and stored_entry.fingerprint.digest == digest
        return ExtractionResult(digest, [] if is_unchanged else extract_pages(image, record.name, settings))
    except QbliError as error:
        return Failure(record.id, error)
