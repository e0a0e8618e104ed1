"""Grouping of a page's verified candidates into pictures, by non-maximum suppression, and their hits."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from qbli_faiss.geometry.homography import Homography
from qbli_faiss.geometry.quadrilateral import get_exif_orientation, is_overlapping, project_corners
from qbli_faiss.models.results import Hit, Verdict
from qbli_faiss.models.settings import LAYOUTS, SIGNATURES
from qbli_faiss.search.config import CascadeConfig
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.layout_matching import compute_probes, orient_candidate
from qbli_faiss.search.preprocessing import QueryPage
from qbli_faiss.search.proposals.clutter import is_clutter, is_scanned_document
from qbli_faiss.verification.candidate import VerifiedCandidate


@dataclass(frozen=True)
class Detection:
    """One picture on a page, with the candidates that overlap it, best first."""

    homography: Homography
    results: list[VerifiedCandidate]

    @property
    def is_found(self) -> bool:
        """Whether the best candidate is a match."""
        return bool(self.results) and self.results[0].is_match

    @property
    def is_ambiguous(self) -> bool:
        """Whether distinct entries match equally well."""
        return self.is_found and self.results[0].is_ambiguous


def detect_pictures(context: PageContext, config: CascadeConfig) -> list[Detection]:
    """Return the matched pictures, then the certain pictures without a match, or else the whole page."""
    remaining = list(context.results)
    detections = detect_matched_pictures(context, config, remaining)
    image, has_text = context.page.grayscale_image, context.proposals.has_text
    if detections or has_text:
        is_scan = has_text and is_scanned_document(image)
        matched_regions = [project_corners(detection.homography) for detection in detections]
        for region in context.proposals.certain_pictures:
            corners = project_corners(region)
            if any(is_overlapping(corners, project_corners(other.homography)) for other in detections):
                continue
            if is_scan or not is_clutter(image, corners, matched_regions, has_text=has_text):
                detection = Detection(region, _pop_overlapping(remaining, region))
                detections.append(_assign_default_verdicts(detection, config))
    return detections or [detect_whole_page(context, config)]


def detect_matched_pictures(
    context: PageContext, config: CascadeConfig, results: list[VerifiedCandidate]
) -> list[Detection]:
    """Return a re-ranked picture for each match, and remove its candidates from `results`."""
    results.sort(key=lambda result: result.sort_key)
    detections = []
    while results and results[0].is_match:
        best = results.pop(0)
        homography = best.candidate.homography
        matches = [best, *(r for r in _pop_overlapping(results, homography) if r.row_id != best.row_id)]
        for reranker in config.rerankers:
            if context.has_columns(reranker.required_columns):
                matches = reranker.rerank_matches(context, matches)
        detections.append(_assign_default_verdicts(Detection(homography, matches), config))
    return detections


def detect_whole_page(context: PageContext, config: CascadeConfig) -> Detection:
    """Return the page as one unmatched picture, with the rejected candidates."""
    results = sorted((r for r in context.results if not r.is_match), key=lambda result: result.sort_key)
    return _assign_default_verdicts(Detection(context.proposals.full_page, results), config)


def _pop_overlapping(results: list[VerifiedCandidate], region: Homography) -> list[VerifiedCandidate]:
    corners = project_corners(region)
    overlapping: list[VerifiedCandidate] = []
    others: list[VerifiedCandidate] = []
    for result in results:
        (overlapping if is_overlapping(result.candidate.corners, corners) else others).append(result)
    results[:] = others
    return overlapping


def _assign_default_verdicts(detection: Detection, config: CascadeConfig) -> Detection:
    """Give a verdict to the candidates that no re-ranker judged."""

    def get_verdict(result: VerifiedCandidate) -> Verdict:
        is_possible = result.logit >= config.verification.min_possible_logit and not detection.is_found
        return Verdict.SAME if result.is_match else Verdict.POSSIBLE if is_possible else Verdict.DIFFERENT

    return replace(
        detection, results=[r if r.verdict else r._replace(verdict=get_verdict(r)) for r in detection.results]
    )


def build_hits(context: PageContext, detection: Detection, k: int) -> list[Hit]:
    """Return `k` hits: the matches, then entries that have only signatures, then the other candidates."""
    snapshot = context.snapshot
    region = detection.results[0].candidate.locate_box(0) if detection.is_found else detection.homography
    results = _keep_first_per_row(detection.results, k)
    if len(results) < k:
        results = _keep_first_per_row([*results, *_iter_unverified(context, detection.homography, k)], k)
    by_row: dict[int, VerifiedCandidate | None] = {r.row_id: r for r in results if r.is_match}
    by_row |= {
        row: None for _, row in context.search_signature(region, k) if not snapshot.get_value(LAYOUTS, row)
    }
    by_row |= {result.row_id: result for result in results}
    rows = list(by_row)[:k]
    vector, index = context.get_signature(region)
    distances = snapshot.compute_distances(SIGNATURES, index, vector, rows)
    return [
        Hit(
            entry.id,
            entry.metadata,
            entry.source,
            distance,
            context.page.page,
            picture=0,
            **_get_hit_fields(context.page, by_row[row]),
        )
        for entry, row, distance in zip(snapshot.get_entries(rows), rows, distances, strict=True)
    ]


def _get_hit_fields(page: QueryPage, result: VerifiedCandidate | None) -> dict[str, Any]:
    if result is None:
        return {}
    candidate, corners = result.candidate, result.candidate.corners
    return {
        "score": round(result.score, 6),
        "match": result.is_match,
        "corners": page.to_page_coordinates(corners),
        "region": candidate.entry.get_region(candidate.box_index),
        "orientation": get_exif_orientation(corners),
        "negative": candidate.is_negative,
        "verdict": result.verdict or Verdict.DIFFERENT,
        "differences": result.differences,
    }


def _keep_first_per_row(results: Iterable[VerifiedCandidate], k: int) -> list[VerifiedCandidate]:
    first: dict[int, VerifiedCandidate] = {}
    for result in results:
        first.setdefault(result.row_id, result)
    return list(first.values())[:k]


def _iter_unverified(context: PageContext, region: Homography, k: int) -> Iterator[VerifiedCandidate]:
    probe = compute_probes(context.pyramid, [region])[0]
    for row_id in context.get_nearest_rows(region, k):
        yield VerifiedCandidate(orient_candidate(context.get_entry(row_id), region, probe))
