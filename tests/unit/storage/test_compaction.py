"""The merge policy, on segment records alone."""

import pytest

from qbli_faiss.storage.catalog import SegmentState
from qbli_faiss.storage.compaction import MAX_SEGMENT_ROWS, plan_full_compaction, select_merge_run


def make_segments(row_counts, deleted_counts):
    return [
        SegmentState(str(index), sum(row_counts[:index]), row_count, deleted_counts.get(index, 0))
        for index, row_count in enumerate(row_counts)
    ]


@pytest.mark.parametrize(
    ("row_counts", "deleted_counts", "expected_indexes"),
    [
        pytest.param([10] * 7, {}, [], id="below_fan_in"),
        pytest.param([1000] + [10] * 8, {}, range(1, 9), id="full_lower_tier"),
        pytest.param([10] * 9, {4: 10}, [4], id="empty_segment_first"),
        pytest.param([MAX_SEGMENT_ROWS // 7] * 8, {}, [], id="above_max_segment_rows"),
        pytest.param([100, 100], {0: 25, 1: 26}, [1], id="above_max_deleted_fraction"),
    ],
)
def test_select_merge_run_follows_policy(row_counts, deleted_counts, expected_indexes):
    segments = make_segments(row_counts, deleted_counts)

    assert select_merge_run(segments) == [segments[index] for index in expected_indexes]


def test_plan_full_compaction_limits_live_rows_per_run():
    segments = make_segments([MAX_SEGMENT_ROWS, 1, 1, 1], {0: 1})

    assert plan_full_compaction(segments) == [segments[:2], segments[2:]]
