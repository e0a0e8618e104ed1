"""Integrity checks: checksums, and consistency of the catalog, the posting lists and the segments."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

import lmdb
import numpy as np

from qbli_faiss.errors import DamageError
from qbli_faiss.storage.catalog import ID_PREFIX, POSTING_PREFIX, SegmentState, encode_segment_keys
from qbli_faiss.storage.filtering.inverted_index import ROWS_PER_POSTING_BLOCK, iter_posting_keys
from qbli_faiss.storage.filtering.term_encoding import extract_terms
from qbli_faiss.storage.segment_files import SegmentFiles
from qbli_faiss.storage.snapshot import Snapshot

_INDEX_PREFIXES = (ID_PREFIX, POSTING_PREFIX)


@dataclass(frozen=True)
class IntegrityIssue:
    """One corruption or inconsistency.

    Attributes:
        problem: The message for the user.
        segment: The name of the affected segment, or None if the issue is in the catalog.
        is_repairable: Whether the affected data can be recomputed from records that are known to be intact.
    """

    problem: str
    segment: str | None = None
    is_repairable: bool = True


def check_integrity(snapshot: Snapshot, on_segment: Callable[[SegmentState], object]) -> list[IntegrityIssue]:
    """Return the issues of a store. An unreadable catalog record ends the check and is the last issue.

    Args:
        snapshot: The state to check. The pages of its catalog must have been verified.
        on_segment: Called with each segment after its files are verified.
    """
    issues: list[IntegrityIssue] = []
    try:
        issues += _check_records(snapshot)
        affected_segments = {issue.segment for issue in issues}
        for segment in snapshot.state.segments:
            if segment.name not in affected_segments:
                files = snapshot.cache.get_segment_files(snapshot.catalog, segment)
                issues += [IntegrityIssue(problem, segment.name) for problem in _check_files(files)]
            on_segment(segment)
        if all(issue.is_repairable for issue in issues):
            issues += _check_rows(snapshot, corrupt_segments={issue.segment for issue in issues})
            if None not in affected_segments:  # otherwise an index record is unreadable
                issues += check_catalog_indexes(snapshot)
    except DamageError as error:
        issues.append(IntegrityIssue(error.problem, is_repairable=False))
    except lmdb.Error as error:
        issues.append(IntegrityIssue(f"{snapshot.data_path} is corrupt: {error}", is_repairable=False))
    return issues


def _check_records(snapshot: Snapshot) -> Iterator[IntegrityIssue]:
    """Verify every record's checksum. Yields one issue per segment, and one per class of other records."""
    segment_names = {
        key: segment.name for segment in snapshot.state.segments for key in encode_segment_keys(segment.name)
    }
    corrupt_keys = defaultdict(list)
    for key in snapshot.catalog.iter_corrupt_keys():
        is_repairable = key in segment_names or key.startswith(_INDEX_PREFIXES)
        corrupt_keys[segment_names.get(key), is_repairable].append(key)
    for (segment_name, is_repairable), keys in corrupt_keys.items():
        problem = f"{snapshot.name}: catalog record {keys[0]!r:.80} does not match its checksum"
        suffix = f", nor do {len(keys) - 1:,} more" if len(keys) > 1 else ""
        yield IntegrityIssue(problem + suffix, segment_name, is_repairable)


def _check_files(files: SegmentFiles) -> Iterator[str]:
    for name in files.manifest:
        try:
            files.verify_file(name)
        except DamageError as error:
            yield error.problem
        except OSError as error:
            yield f"{files.directory / name} cannot be read: {error.strerror}"


def _check_rows(snapshot: Snapshot, corrupt_segments: Set[str | None]) -> Iterator[IntegrityIssue]:
    catalog, state, cache = snapshot.catalog, snapshot.state, snapshot.cache
    for segment in state.segments:
        if segment.name in corrupt_segments:
            continue
        live_row_ids = cache.get_segment(catalog, segment).row_ids[catalog.get_live_mask(segment)]
        expected_row_ids = list(catalog.iter_row_ids(*state.get_row_range(segment)))
        if not np.array_equal(live_row_ids, expected_row_ids) or len(live_row_ids) != segment.live_row_count:
            path = cache.segments_directory / segment.name
            yield IntegrityIssue(f"{path}: the live row ids do not match the catalog", segment.name)
    cache.load_pending_segment(catalog, state.pending_row_ids)  # raises DamageError if a value is missing


def check_catalog_indexes(snapshot: Snapshot) -> Iterator[IntegrityIssue]:
    """Compare the id index, the counts and the postings with the entries.

    Without checksums, either side of a mismatch can be the corrupt one, so it is not repairable.
    """
    catalog, state = snapshot.catalog, snapshot.state
    # The postings are compared by a sum of hashes, which needs constant memory.
    entry_count = unindexed_count = posting_hash_sum = 0
    for row_id in catalog.iter_row_ids():
        entry = catalog.get_entry(row_id)
        entry_count += 1
        unindexed_count += catalog.get_row_id(entry.id) != row_id
        keys = iter_posting_keys(row_id, extract_terms(entry.metadata)[0])
        posting_hash_sum += sum(hash((key, row_id % ROWS_PER_POSTING_BLOCK)) for key in keys)
    for key, value in catalog.scan_prefix(POSTING_PREFIX):
        posting_hash_sum -= sum(
            hash((key, offset)) for offset in np.frombuffer(value, "<u2", len(value) // 2).tolist()
        )
    if unindexed_count or entry_count != sum(1 for _ in catalog.scan_prefix(ID_PREFIX)):
        problem = f"{catalog.name}: the catalog's id index does not match its entries"
        yield IntegrityIssue(problem, is_repairable=catalog.has_checksums)
    row_count = len(state.pending_row_ids) + sum(segment.live_row_count for segment in state.segments)
    if not entry_count == state.entry_count == row_count:
        problem = (
            f"{catalog.name}: the catalog has {entry_count:,} entries, "
            f"but records {state.entry_count:,} entries and {row_count:,} live rows"
        )
        yield IntegrityIssue(problem, is_repairable=False)
    if posting_hash_sum:
        problem = f"{catalog.name}: the catalog's posting lists do not match its metadata"
        yield IntegrityIssue(problem, is_repairable=catalog.has_checksums)
