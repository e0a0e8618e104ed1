"""The decision whether one entry can be deleted in favor of another."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from qbli_faiss.features.thumbnail import THUMBNAIL_SIZE, has_detail, resize_to_thumbnail
from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.geometry.homography import compute_extent, invert_homography, make_box_homography
from qbli_faiss.geometry.quadrilateral import get_exif_orientation, project_corners
from qbli_faiss.imaging.transparency import GRAY
from qbli_faiss.models.results import Difference, Verdict
from qbli_faiss.search.entry_alignment import EntryAligner
from qbli_faiss.verification.candidate import Candidate, EntryFeatures
from qbli_faiss.verification.comparison.differences import IGNORED_CELL_LOGIT, Comparison, compare_entries
from qbli_faiss.verification.comparison.fine_detail import list_fine_differences
from qbli_faiss.verification.comparison.siblings import MIN_SHARED_FRACTION
from qbli_faiss.verification.compositing import composite_on_gray
from qbli_faiss.verification.line_art import is_symbol

# Stricter than `MIN_DIFFERENCE_LOGIT`. Measured with `tools.benchmarks.duplicates` on the tuning images:
# 0 groups 1 of 288 distinct items, -1 groups none, and -2 misses another 1% of the copies.
MAX_COPY_LOGIT = -1.0
MAX_RESOLUTION_RATIO = 2.0  # of a member to its best copy, per side
RESOLUTION_TOLERANCE = 0.05
MAX_RESOLVED_SIZE = 384  # pixels; a larger original has strokes that its thumbnail does not resolve
# In chroma levels: the mean color cast, and a member's peak above twice that of its best copy.
MAX_COLOR_CAST, MAX_ADDED_CHROMA = 6.0, 4.0
# In pixels and gray levels of the thumbnail.
OUTLINE_TOLERANCE, MAX_BORDER_STEP, MAX_BORDER_EDGE_PIXELS = 2, 14, 3


class Judgment(NamedTuple):
    """How a member relates to a best copy. `EDITED` stands for any difference between aligned entries."""

    verdict: Verdict
    differences: tuple[Difference, ...] = ()
    is_member_better: bool = False  # in extent, color or resolution, so that the roles may be reversed


def judge_pair(
    best: EntryFeatures, aligner: EntryAligner, pages: Iterator[GrayscaleImage | None]
) -> Judgment:
    """Judge the entry of `aligner` as a member of the group of `best`. Both must have structure.

    `pages` lazily yields the originals of `best` and of the member, or None for one that is unavailable.
    """
    member, result = aligner.entry, aligner.verify_entry(best)
    if not result.is_match:
        return Judgment(Verdict.DIFFERENT)
    candidate = result.candidate
    if (judgment := _judge_thumbnails(member, candidate)).verdict is not Verdict.SAME:
        return judgment
    if get_exif_orientation(candidate.corners) != 1 and is_symbol(best):  # a left arrow and a right one
        return judgment._replace(verdict=Verdict.POSSIBLE)
    differences = _compare_originals(member, candidate, pages)
    return judgment._replace(verdict=Verdict.EDITED, differences=differences) if differences else judgment


def _compare_originals(
    member: EntryFeatures, candidate: Candidate, pages: Iterator[GrayscaleImage | None]
) -> tuple[Difference, ...]:
    if min(max(member.size), max(candidate.entry.size)) <= MAX_RESOLVED_SIZE:
        return ()
    if (best_page := next(pages)) is None or (member_page := next(pages)) is None:
        return ()
    to_member = make_box_homography(0.0, 0.0, 1 / THUMBNAIL_SIZE, 1 / THUMBNAIL_SIZE) @ candidate.locate_box(
        0
    )
    return list_fine_differences(best_page, member_page, to_member)


def _judge_thumbnails(member: EntryFeatures, candidate: Candidate) -> Judgment:
    best, judgment = candidate.entry, _judge_aligned_pair(member, candidate)
    if member.alpha_layer is None or judgment.verdict not in (Verdict.SAME, Verdict.POSSIBLE):
        return judgment
    if best.alpha_layer is None:  # A flattened copy cannot replace the image that has the transparency.
        return Judgment(Verdict.EDITED, is_member_better=True)
    # The thumbnails' background hides the content that has its color.
    gray_candidate = candidate._replace(entry=composite_on_gray(best, GRAY))
    gray_judgment = _judge_aligned_pair(composite_on_gray(member, GRAY), gray_candidate)
    return judgment if gray_judgment.verdict is Verdict.SAME else gray_judgment


def _judge_aligned_pair(member: EntryFeatures, candidate: Candidate) -> Judgment:
    if not (comparison := compare_entries(member, candidate)):
        return Judgment(Verdict.DIFFERENT)
    has_evidence = has_detail(candidate.entry.thumbnail) and has_detail(member.thumbnail)
    resolution_ratio = _compute_resolution_ratio(member, candidate)
    shows_more = _has_uncovered_content(member, candidate) or (has_evidence and _has_added_color(comparison))
    is_better = (
        shows_more
        or resolution_ratio > 1 + RESOLUTION_TOLERANCE
        or (resolution_ratio > 1 - RESOLUTION_TOLERANCE and _is_unframed_copy(candidate))
    )
    if (
        shows_more
        or not comparison.is_same
        or candidate.is_negative
        or resolution_ratio > MAX_RESOLUTION_RATIO
        or _has_different_backdrop(comparison)
        or (has_evidence and _measure_color_cast(comparison) > MAX_COLOR_CAST)
    ):
        is_related = comparison.is_same or comparison.shared_fraction >= MIN_SHARED_FRACTION
        verdict = Verdict.EDITED if is_related else Verdict.DIFFERENT
        return Judgment(verdict, comparison.list_differences(), is_better)
    is_certain = has_evidence and comparison.logits.max() < MAX_COPY_LOGIT
    return Judgment(Verdict.SAME if is_certain else Verdict.POSSIBLE, (), is_better)


def _compute_resolution_ratio(member: EntryFeatures, candidate: Candidate) -> float:
    """Return the member's pixels per pixel of the candidate's entry, along a side of the originals."""
    area_fraction = math.prod(compute_extent(candidate.locate_box(0))) / THUMBNAIL_SIZE**2
    return math.sqrt(area_fraction * math.prod(member.size) / math.prod(candidate.entry.size))


def _is_unframed_copy(candidate: Candidate) -> bool:
    """Return whether the candidate's entry surrounds the query, with an edge along the query's outline."""
    page = np.array([[[0, 0], [THUMBNAIL_SIZE, THUMBNAIL_SIZE]]], np.float64)
    corners = cv2.perspectiveTransform(page, invert_homography(candidate.thumbnail_to_query))[0]
    (left, top), (right, bottom) = np.sort(corners, 0).round().astype(int).tolist()
    if not (0 < left < right - 1 < THUMBNAIL_SIZE - 1 and 0 < top < bottom - 1 < THUMBNAIL_SIZE - 1):
        return False
    luma = resize_to_thumbnail(candidate.entry.color_image.luma).astype(np.int16)
    steps = [
        luma[[top - 1, bottom], left:right] - luma[[top + 1, bottom - 2], left:right],
        luma[top:bottom, [left - 1, right]] - luma[top:bottom, [left + 1, right - 2]],
    ]
    return bool(np.median(np.abs(np.concatenate(steps, None))) > MAX_BORDER_STEP / 2)


def _has_uncovered_content(member: EntryFeatures, candidate: Candidate) -> bool:
    """Return whether `member` has more than plain borders outside the candidate's entry."""
    _, start, end, _ = np.sort(project_corners(candidate.locate_box(0)), 0).round().astype(int)
    (left, top), (right, bottom) = np.clip([start, end], 0, THUMBNAIL_SIZE).tolist()
    luma = resize_to_thumbnail(member.color_image.luma)
    edge_count, margin = 0, OUTLINE_TOLERANCE
    for image, first_row, last_row, first_column, last_column in (
        (luma, top, bottom, left, right),
        (luma.T, left, right, top, bottom),
    ):
        # The edges of a border are parallel to its side, so a row above or below the entry has none.
        rows = np.vstack([image[: max(first_row - margin, 0)], image[last_row + margin :]])
        rows = rows[:, first_column + margin : max(last_column - margin, 0)].astype(np.int16)
        edge_count += int(np.count_nonzero(np.abs(rows[:, 2:] - rows[:, :-2]) > MAX_BORDER_STEP))
    # A pixel in the corner of a border continues either its row or its column.
    y, x = (
        np.r_[: max(first - margin, 0), last + margin : THUMBNAIL_SIZE]
        for first, last in ((top, bottom), (left, right))
    )
    center_x, center_y = (min(total // 2, THUMBNAIL_SIZE - 1) for total in (left + right, top + bottom))
    corners, row_levels, column_levels = luma[np.ix_(y, x)], luma[y, center_x, None], luma[center_y, x]
    expected = corners.clip(np.minimum(row_levels, column_levels), np.maximum(row_levels, column_levels))
    edge_count += int(np.count_nonzero(np.abs(corners.astype(np.int16) - expected) > 2 * MAX_BORDER_STEP))
    return edge_count > MAX_BORDER_EDGE_PIXELS


def _has_different_backdrop(comparison: Comparison) -> bool:
    """Search ignores a surround that differs throughout, but it may be all that distinguishes two items."""
    return bool((comparison.residuals.is_valid & (comparison.logits == IGNORED_CELL_LOGIT).all(0)).any())


def _has_added_color(comparison: Comparison) -> bool:
    residuals = comparison.residuals
    member_peak, best_peak = (
        float(np.linalg.norm(patch.cell_chroma[residuals.is_valid], axis=1).max(initial=0))
        for patch in (residuals.query, residuals.entry)
    )
    return member_peak > 2 * best_peak + MAX_ADDED_CHROMA


def _measure_color_cast(comparison: Comparison) -> float:
    """Return the mean chroma that a change of saturation does not explain. A tint may be a colorway."""
    residuals = comparison.residuals
    member, best = (patch.cell_chroma[residuals.is_valid] for patch in (residuals.query, residuals.entry))
    saturation = max(float((member * best).sum() / ((best * best).sum() + len(best) + 1)), 0)
    return float(np.linalg.norm((member - saturation * best).sum(0))) / max(len(best), 1)
