"""Tiered merge policy. Only adjacent segments are merged, so row ids stay in order."""

from collections.abc import Sequence

from qbli_faiss.storage.catalog import SegmentState

MERGE_FAN_IN = 8  # segments per merge: a row is rewritten once per eightfold growth of the store
MAX_SEGMENT_ROWS = 1 << 20  # bounds the memory of a merge
MAX_DELETED_FRACTION = 1 / 4  # bounds disk usage to 4/3 of the size of the live rows
MAX_TIER_SIZE_RATIO = 5  # between the largest and the last segment of a tier


def select_merge_run(segments: Sequence[SegmentState]) -> Sequence[SegmentState]:
    """Return the next run of adjacent segments to merge, which is empty if no merge is needed.

    In order of priority: a segment without live rows, `MERGE_FAN_IN` segments of one size tier, or a segment
    in which more than `MAX_DELETED_FRACTION` of the rows are deleted.
    """
    row_counts = [segment.live_row_count for segment in segments]
    if 0 in row_counts:
        return [segments[row_counts.index(0)]]
    tier_start = 0
    while tier_start < len(segments):
        max_row_count = max(row_counts[tier_start:])
        tier_stop = 1 + max(
            index
            for index in range(tier_start, len(segments))
            if row_counts[index] * MAX_TIER_SIZE_RATIO >= max_row_count
        )
        for start in range(tier_start, tier_stop - MERGE_FAN_IN + 1):
            if sum(row_counts[start : start + MERGE_FAN_IN]) <= MAX_SEGMENT_ROWS:
                return segments[start : start + MERGE_FAN_IN]
        tier_start = tier_stop
    for segment in segments:
        if segment.deleted_row_count > MAX_DELETED_FRACTION * segment.row_count:
            return [segment]
    return []


def plan_full_compaction(segments: Sequence[SegmentState]) -> list[list[SegmentState]]:
    """Partition `segments` into the fewest adjacent runs that `MAX_SEGMENT_ROWS` allows."""
    runs: list[list[SegmentState]] = []
    run_row_count = 0
    for segment in segments:
        if not runs or run_row_count + segment.live_row_count > MAX_SEGMENT_ROWS:
            runs.append([])
            run_row_count = 0
        runs[-1].append(segment)
        run_row_count += segment.live_row_count
    return runs
