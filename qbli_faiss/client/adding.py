"""The clients' `add` and `add_many`: the sources are listed and read here, and uploaded in batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace as replace_fields
from functools import partial
from typing import Any, Unpack

from qbli_faiss.client.effects import Operation, Request, map_operations
from qbli_faiss.client.wire_format import UPLOAD_NAME, encode_json, encode_upload, parse_item_error
from qbli_faiss.concurrency import ProgressCallback, map_network_tasks, resolve_worker_count
from qbli_faiss.errors import ImageError, QbliError, ServiceError
from qbli_faiss.imaging import ImageLike
from qbli_faiss.ingest.inputs import (
    IngestRecord,
    Inputs,
    RecordIterable,
    SourceArguments,
    buffer_archive_member,
    make_duplicate_id_error,
)
from qbli_faiss.ingest.report_builder import ReportBuilder
from qbli_faiss.models.entry import Fetch, Id, Item, PathLike
from qbli_faiss.models.reports import AddReport, Failure
from qbli_faiss.sources.base import SkippedFile

# Each request is a commit. The service accepts 1,000 files and, by default, 100 MB.
MAX_BATCH_ITEMS, MAX_BATCH_BYTES = 500, 32_000_000
DEFAULT_CONCURRENCY = 2  # One batch is uploaded or committed while the features of another are extracted.
UNKNOWN_SIZE_BYTES = 16 << 20
IMAGE_REQUIRED = "image_required"

type _Outcomes = list[tuple[IngestRecord, str | QbliError]]  # a status of the service, or an error


def add(
    image: ImageLike | Fetch,
    id: Id | None = None,
    metadata: Mapping[str, Any] | None = None,
    *,
    version: object = None,
    relative_to: PathLike | None = None,
    replace: bool = False,
) -> Operation[str]:
    """Add or update one image, and return its id."""
    (record,) = RecordIterable(Item(id, image, metadata, version), relative_to=relative_to)
    assert not isinstance(record, SkippedFile)
    if isinstance(record, Failure):
        raise record.error
    ((_, outcome),) = yield from _add_batch([record], replace)
    if isinstance(outcome, QbliError):
        raise outcome
    return record.id


def add_many(
    inputs: Inputs,
    *,
    replace: bool = False,
    workers: int | None = None,
    progress: ProgressCallback | None = None,
    **options: Unpack[SourceArguments],
) -> Operation[AddReport]:
    """Add files, directories, archives, URLs, items or a table. `workers` requests run at once."""
    concurrency = resolve_worker_count(DEFAULT_CONCURRENCY if workers is None else workers)
    listed_records = RecordIterable(inputs, **options)
    with ReportBuilder(inputs, progress) as report:
        records = _buffer_records(report.filter_records(listed_records), report, replace)
        operations = (_add_batch(batch, replace) for batch in _iter_batches(records))
        # With `replace`, an id can repeat, and its last input must be committed last.
        yield from map_operations(
            operations, 1 if replace else concurrency, partial(_record_outcomes, report)
        )
    return report.build_report()


def _buffer_records(
    records: Iterable[IngestRecord], report: ReportBuilder, replace: bool
) -> Iterator[IngestRecord]:
    """Read each archive member, and reject a repeated id unless `replace` is set."""
    seen_ids = set()
    for record in records:
        try:
            if record.id in seen_ids and not replace:
                raise make_duplicate_id_error(record)
            seen_ids.add(record.id)
            yield buffer_archive_member(record)
        except QbliError as error:
            report.record_failure(Failure(record.id, error))


def _iter_batches(records: Iterable[IngestRecord]) -> Iterator[list[IngestRecord]]:
    batch: dict[str, IngestRecord] = {}
    batch_bytes = 0
    for record in records:
        if record.id in batch or len(batch) == MAX_BATCH_ITEMS or batch_bytes > MAX_BATCH_BYTES:
            yield list(batch.values())
            batch, batch_bytes = {}, 0
        batch[record.id] = record
        batch_bytes += record.fingerprint.size or _measure_memory(record)
    if batch:
        yield list(batch.values())


def _record_outcomes(report: ReportBuilder, outcomes: _Outcomes) -> tuple[()]:
    for record, outcome in outcomes:
        if isinstance(outcome, QbliError):
            report.record_failure(Failure(record.id, outcome))
        else:
            report.record_outcome(outcome)
    report.report_progress()
    return ()


def _measure_memory(record: IngestRecord) -> int:
    image: Any = record.image
    if isinstance(image, bytes):
        return len(image)
    return int(getattr(image, "nbytes", 0) or 4 * getattr(image, "width", 0) * getattr(image, "height", 0))


def _add_batch(records: Sequence[IngestRecord], replace: bool) -> Operation[_Outcomes]:
    """Send the records that may be unchanged without their images, and then the images that are needed."""
    outcomes: _Outcomes = []
    if conditional := [r for r in records if callable(r.image) or r.fingerprint.version is not None]:
        outcomes = yield from _send_records(conditional, replace, has_images=False)
        outcomes = [pair for pair in outcomes if pair[1] != IMAGE_REQUIRED]
    finished_ids = {record.id for record, _ in outcomes}
    uploads: list[IngestRecord] = []
    upload_bytes = 0
    for record, content in map_network_tasks(
        _load_record,
        (record for record in records if record.id not in finished_ids),
        lambda record: callable(record.image),
        lambda record: record.fingerprint.size or UNKNOWN_SIZE_BYTES,
    ):
        if isinstance(content, QbliError):
            outcomes.append((record, content))
            continue
        if upload_bytes > MAX_BATCH_BYTES:
            outcomes += yield from _send_records(uploads, replace, has_images=True)
            uploads, upload_bytes = [], 0
        uploads.append(replace_fields(record, image=content))
        upload_bytes += len(content)
    return outcomes + ((yield from _send_records(uploads, replace, has_images=True)) if uploads else [])


def _load_record(record: IngestRecord) -> tuple[IngestRecord, bytes | QbliError]:
    try:
        return record, encode_upload(record.image, record.name)
    except QbliError as error:
        return record, error


def _send_records(
    records: Sequence[IngestRecord], replace: bool, *, has_images: bool
) -> Operation[_Outcomes]:
    """Halve a request that exceeds the service's limit."""
    items = [
        {
            "id": r.id,
            "metadata": r.metadata,
            "version": r.fingerprint.version,
            "image": n if has_images else None,
        }
        for n, r in enumerate(records)
    ]
    files: list[Any] = [("items", ("items.json", encode_json(items).encode()))]
    files += (("images", (UPLOAD_NAME, record.image)) for record in records if has_images)
    try:
        response = yield Request("POST", "entries", {"files": files, "data": {"replace": replace}})
    except ServiceError as error:
        if error.status != 413:
            raise
        if not (middle := len(records) // 2):
            return [(replace_fields(records[0], image=b""), ImageError(f"{records[0].name}: {error}"))]
        first_outcomes = yield from _send_records(records[:middle], replace, has_images=has_images)
        return first_outcomes + (yield from _send_records(records[middle:], replace, has_images=has_images))
    return [
        (
            replace_fields(record, image=b""),  # releases the content
            parse_item_error(result, record.id, record.name) if "error" in result else result["status"],
        )
        for record, result in zip(records, response.json()["results"], strict=True)
    ]
