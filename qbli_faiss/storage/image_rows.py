"""Selection of the rows that have an image, as opposed to only signatures."""

from collections.abc import Container

import numpy as np

from qbli_faiss.errors import DamageError
from qbli_faiss.models.settings import THUMBNAILS
from qbli_faiss.storage.catalog import SegmentState
from qbli_faiss.storage.columns.base import Positions
from qbli_faiss.storage.snapshot import Snapshot


def find_image_row_ids(snapshot: Snapshot, skipped_segment_names: Container[str] = ()) -> Positions:
    """Return the ascending ids of the live rows that have an image, except those of the named segments."""
    state = snapshot.state
    segments = [segment for segment in state.segments if segment.name not in skipped_segment_names]
    row_id_arrays = [_find_in_segment(snapshot, segment) for segment in segments]
    return np.concatenate([*row_id_arrays, _find_in_catalog(snapshot, state.pending_row_ids)])


def _find_in_segment(snapshot: Snapshot, segment: SegmentState) -> Positions:
    """Use the offsets of the thumbnails, which avoids reading each row, unless the segment is corrupt."""
    catalog, cache = snapshot.catalog, snapshot.cache
    try:
        reader = cache.get_segment(catalog, segment)
        has_thumbnail = np.diff(reader.get_column_data(cache.columns[THUMBNAILS]).offsets) > 0
    except DamageError:
        return _find_in_catalog(snapshot, list(catalog.iter_row_ids(*snapshot.state.get_row_range(segment))))
    return np.compress(has_thumbnail & catalog.get_live_mask(segment), reader.row_ids)


def _find_in_catalog(snapshot: Snapshot, row_ids: list[int]) -> Positions:
    get_entry = snapshot.catalog.get_entry
    return np.array([row_id for row_id in row_ids if get_entry(row_id).width is not None], np.int64)
