"""Text for verdicts, differences and the status of a picture, in tables and reports."""

import json
from collections import Counter
from collections.abc import Iterable
from enum import StrEnum

from qbli_faiss.errors import QbliError
from qbli_faiss.models.results import Difference, Hit, SearchResult, Verdict
from qbli_faiss.models.search_options import Where
lazy from qbli_faiss.collection import Collection

TRUNCATION_NOTICE = (
    "truncated: the timeout or a size limit left part of the query unexamined; "
    "increase the timeout, or search its parts separately"
)


class Status(StrEnum):
    """The outcome of a picture or a query."""

    FOUND = "found"
    AMBIGUOUS = "ambiguous"
    POSSIBLE = "possible"
    VARIANT = "variant"
    NOT_FOUND = "not found"
    PARTLY_FOUND = "partly found"
    RANKED = "ranked"  # by a method that has no verdicts
    UNREADABLE = "unreadable"
    SKIPPED = "skipped"  # a file in a directory that is not an image


_MATCH_STATUSES = {Status.FOUND, Status.AMBIGUOUS}
_STATUS_PRECEDENCE = (Status.AMBIGUOUS, Status.POSSIBLE, Status.VARIANT, Status.FOUND)


def get_picture_status(result: SearchResult, picture_index: int) -> Status:
    """Return the status of `result.pictures[picture_index]`, for a verifying method."""
    if (picture := result.pictures[picture_index]).found:
        return Status.AMBIGUOUS if picture.ambiguous else Status.FOUND
    verdicts = {hit.verdict for hit in result if hit.picture == picture_index}
    if Verdict.POSSIBLE in verdicts:
        return Status.POSSIBLE
    return Status.VARIANT if Verdict.VARIANT in verdicts else Status.NOT_FOUND


def get_query_status(outcome: SearchResult | QbliError) -> Status:
    """Return the status that most needs attention among a query's pictures."""
    if isinstance(outcome, QbliError):
        return Status.UNREADABLE
    if any(picture.found is None for picture in outcome.pictures):
        return Status.RANKED
    statuses = {get_picture_status(outcome, index) for index in range(len(outcome.pictures))}
    if statuses & _MATCH_STATUSES and statuses - _MATCH_STATUSES:
        return Status.PARTLY_FOUND
    return next((status for status in _STATUS_PRECEDENCE if status in statuses), Status.NOT_FOUND)


def format_status_counts(counts: Counter[str], singular: str, plural: str) -> str:
    """Return a summary such as "3 queries: 2 found, 1 not found"."""
    details = ", ".join(f"{counts[status]:,} {status}" for status in Status if counts[status])
    return f"{counts.total():,} {singular if counts.total() == 1 else plural}{details and ': '}{details}"


def format_verdict(hit: Hit, result: SearchResult) -> str:
    """Return the verdict of a hit of `result`, with "(ambiguous)" if distinct entries match its picture."""
    is_ambiguous = hit.match and hit.picture is not None and result.pictures[hit.picture].ambiguous
    return f"{hit.verdict} (ambiguous)" if is_ambiguous else hit.verdict or ""


def format_differences(differences: Iterable[Difference]) -> str:
    """Return each difference as its kind and region, such as "color 0.10,0.20,0.50,0.60", joined by "; "."""
    return "; ".join(
        f"{difference.kind} {','.join(f'{value:.2f}' for value in difference.region)}"
        for difference in differences
    )


def format_skipped_count(count: int) -> str:
    """Describe the files of a batch that were not queries."""
    return "1 other file is not an image" if count == 1 else f"{count:,} other files are not images"


def describe_filter(collection: Collection, where: Where | None, text: str | None) -> str | None:
    """Return the filter and how many entries pass it, or None if there is no filter."""
    parts = [f"where {json.dumps(where, ensure_ascii=False, default=list)}"] if where else []
    if not (parts := parts + ([f'words "{text}"'] if text and text.strip() else [])):
        return None
    count = collection.count_entries(where=where, text=text)
    return f"{' and '.join(parts)}, which passes {count:,} of {len(collection):,} entries"
