"""Search of a page with more pictures than one cascade resolves: cell by cell, then in overlapping tiles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from statistics import median

import cv2
import numpy as np

from qbli_faiss.deadline import is_deadline_expired
from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.geometry.quadrilateral import (
    Quadrilateral,
    compute_area,
    compute_intersection_area,
    get_box_corners,
    is_overlapping,
    project_box,
    project_corners,
    round_corners,
)
from qbli_faiss.imaging import Picture
from qbli_faiss.models.results import Verdict
from qbli_faiss.models.search_options import SearchOptions
from qbli_faiss.models.settings import KEYPOINTS
from qbli_faiss.search.cascade import SearchCascade
from qbli_faiss.search.config import CASCADES, CascadeConfig
from qbli_faiss.search.context import PageContext
from qbli_faiss.search.detections import Detection, detect_matched_pictures, detect_whole_page
from qbli_faiss.search.page_results import PictureHits
from qbli_faiss.search.page_views import PageViews
from qbli_faiss.search.picture_hits import build_picture_hits
from qbli_faiss.search.preprocessing import MAX_PAGE_SIZE, downscale_image
from qbli_faiss.search.proposals.cells import Box, Cell, compute_box_area, crop_box, detect_cells
from qbli_faiss.verification.candidate import VerifiedCandidate

MAX_VIEWS = 600  # cascade runs for one page; reaching it sets `truncated`
MIN_CROWDED_PIXELS = 150_000  # a smaller page has too few pixels for many pictures
# `is_crowded` counts the large, dense and textured cells of a reduced image.
MAX_PREVIEW_PIXELS, MIN_PREVIEW_CELL_FRACTION = 130_000, 0.003
MIN_PREVIEW_INK_FRACTION, MIN_PREVIEW_DEVIATION = 0.35, 20
MIN_PICTURE_PIXELS, MAX_PREVIEW_AREA_RATIO = 1000, 4  # at full resolution; among `MIN_CELL_COUNT` cells
MIN_TALL_ASPECT = 2.5
MIN_CELL_COUNT = 6
MIN_NEAR_MISS_INLIERS, MIN_NEAR_MISS_LOGIT = 8, -6  # chance fits to text and speckle score lower
SMALL_MATCH_FRACTION, DOMINANT_MATCH_FRACTION = 0.1, 0.25  # of the page's area
MIN_PICTURE_INK_FRACTION, MIN_SOLID_INK_FRACTION = 0.35, 0.85
MIN_PICTURE_DEVIATION = 6  # gray levels; a flatter cell is a banner or a blank card
MIN_PICTURE_AREA_RATIO, MAX_PICTURE_AREA_RATIO = 0.2, 1.8  # to the typical picture of the page
TILE_SIZE_RATIO = 2.0  # to the side of the typical picture, which is also the stride
MIN_TILE_CONTENT_FRACTION = 0.12  # of the center of a tile that is textured and unexplained
DESCREEN_SIGMAS = (1.0, 2.1, 3.4)  # pixels; for error diffusion, then for coarser halftone screens
MAX_OUTLINE_AREA_RATIO = 6  # to its view; a smaller part, such as one letter, recurs in unrelated entries
MASK_SCALE = 0.85  # of a matched region; its rim may lie under another print


def is_crowded(context: PageContext, config: CascadeConfig) -> bool:
    """Return whether a page on which the cascade has run may hold pictures that it could not resolve."""
    image, (shorter, longer) = context.page.grayscale_image, sorted(context.page.size)
    areas = [compute_area(result.candidate.corners) for result in context.results if result.is_match]
    if (
        shorter * longer < MIN_CROWDED_PIXELS
        or max(areas, default=0) > config.full_page_fraction * image.size
    ):
        return False
    if (
        longer > max(MIN_TALL_ASPECT * shorter, 2 * MAX_PAGE_SIZE)
        or len(context.matched_regions) >= MIN_CELL_COUNT
    ):
        return True
    if not areas and any(_is_small_near_miss(result, image.size) for result in context.results):
        return True
    if len(context.matched_regions) == 1 and max(areas) > DOMINANT_MATCH_FRACTION * image.size:
        return False
    factor = math.ceil(math.sqrt(image.size / MAX_PREVIEW_PIXELS))
    layout = detect_cells(
        downscale_image(image, max(1, image.shape[1] // factor), max(1, image.shape[0] // factor))
    )
    matches = [result.candidate.corners / np.float32(factor) for result in context.results if result.is_match]
    # Thresholding breaks one picture into islands and gives it seams, so only gutters count.
    is_scan = context.page.chroma is None and context.proposals.is_bilevel
    open_fractions = [
        compute_box_area(cell.box) / layout.image.size * (1 - _compute_coverage(cell.box, matches))
        for cell in layout.cells
        if cell.ink_fraction > MIN_PREVIEW_INK_FRACTION
        and (cell.has_gutter or not is_scan)
        and _compute_deviation(layout.image, cell.box) > MIN_PREVIEW_DEVIATION
    ]
    if areas and (match_fraction := median(areas) / image.size) < SMALL_MATCH_FRACTION:
        return sum(open_fractions) > 2.5 * match_fraction
    min_fraction = max(MIN_PREVIEW_CELL_FRACTION, MIN_PICTURE_PIXELS / (shorter * longer))
    fractions = sorted(fraction for fraction in open_fractions if fraction > min_fraction)
    # The fragments of one picture have every size, whereas the pictures of a page have a typical one.
    return any(
        bool(areas) or largest < MAX_PREVIEW_AREA_RATIO * smallest
        for smallest, largest in zip(fractions, fractions[MIN_CELL_COUNT - 1 :], strict=False)
    )


def _compute_deviation(image: GrayscaleImage, box: Box) -> float:
    return float(cv2.meanStdDev(crop_box(image, box))[1][0, 0])


def _is_small_near_miss(result: VerifiedCandidate, page_area: int) -> bool:
    """Whether keypoints located an entry that is too small to verify at the working resolution."""
    inliers, area = result.candidate.inliers, compute_area(result.candidate.corners)
    return (
        inliers is not None
        and len(inliers) >= MIN_NEAR_MISS_INLIERS
        and result.logit > MIN_NEAR_MISS_LOGIT
        and area < SMALL_MATCH_FRACTION / 4 * page_area
    )


class CrowdedPageSearch:
    """Runs a cascade on each part of one page. Regions are in pixels of the page's cell layout."""

    def __init__(
        self, context: PageContext, picture: Picture | None, options: SearchOptions, config: CascadeConfig
    ) -> None:
        """`context` holds the results for the whole page, and `picture` is the page at high resolution."""
        self._context, self._options, self._config = context, options, config
        self._views = PageViews(context.page, picture)
        self._from_page = np.linalg.inv(self._views.to_page)
        self._pictures: list[PictureHits] = []
        self._regions: list[Quadrilateral] = []  # the visible part of each of `_pictures`
        self._row_ids: list[set[int]] = []  # the matches of each of `_pictures`
        self._view_count = 0
        self.is_truncated = picture is None
        """Whether a limit left part of the page unexamined."""

    def search_pictures(self) -> list[PictureHits]:
        """Return the matched and unmatched pictures, or nothing if the page proves not to be crowded."""
        cells = self._list_cells()
        first_stage = replace(self._config, stages=self._config.stages[:1])
        for blur_sigma in DESCREEN_SIGMAS if self._views.is_bilevel else (0,):
            for cell in cells:
                if not self._is_explained(cell.box):
                    self._search_view(cell.box, first_stage, is_cell=True, blur_sigma=blur_sigma)
        side = self._estimate_picture_side(cells)
        unmatched: list[tuple[Box, PictureHits]] = []
        for cell in _merge_fragments([cell for cell in cells if not self._is_explained(cell.box)], cells):
            if compute_box_area(cell.box) > 0.06 * side**2 and not self._is_explained(cell.box):
                unmatched += self._search_cell(cell, side)
        self._adopt_page_matches()
        if self._pictures or not unmatched:
            side = self._estimate_picture_side(cells)
            searched = [
                box for box, _ in unmatched if compute_box_area(box) < MAX_PICTURE_AREA_RATIO * side**2
            ]
            self._search_tiles(cells, searched, side)
        outlines = [self._to_layout(np.array(item.picture.corners, np.float32)) for item in self._pictures]
        missing = [item for box, item in unmatched if _compute_coverage(box, outlines) < 0.35]
        gutter_boxes = {cell.box for cell in cells if cell.has_gutter}
        if len(self._pictures) > 2 or sum(box in gutter_boxes for box, _ in unmatched) >= MIN_CELL_COUNT - 2:
            return self._pictures + missing
        page_row_ids = {result.row_id for result in self._context.results if result.is_match}
        return self._pictures if len(self._pictures) > len(page_row_ids) else []

    def _list_cells(self) -> list[Cell]:
        """Return the cells, largest first, except flat ones and the parts of a larger matched entry."""
        layout, matches = self._views.layout, self._get_page_regions()
        return [
            cell
            for cell in sorted(layout.cells, key=lambda cell: -compute_box_area(cell.box))
            if _compute_deviation(layout.image, cell.box) > MIN_PICTURE_DEVIATION
            and not any(
                compute_area(match) > 3 * compute_box_area(cell.box)
                and _compute_coverage(cell.box, [match]) > 0.9
                for match in matches
            )
        ]

    def _get_page_regions(self) -> list[Quadrilateral]:
        return [self._locate_region(self._context, region) for region in self._context.matched_regions]

    def _estimate_picture_side(self, cells: Sequence[Cell]) -> float:
        """Return the square root of the typical picture's area."""
        areas = list(map(compute_area, self._regions or self._get_page_regions()))
        areas = areas or [compute_box_area(cell.box) for cell in cells[: len(cells) // 2 + 1]]
        shorter = min(self._views.layout.image.shape)
        return max(shorter / 16, min(math.sqrt(median(areas or [math.inf])), shorter / 2))

    def _search_cell(self, cell: Cell, side: float) -> Iterator[tuple[Box, PictureHits]]:
        """Run every stage on `cell`, and yield it if it is a picture without a match."""
        left, top, right, bottom = box = cell.box
        area = compute_box_area(box)
        if cell.ink_fraction < MIN_SOLID_INK_FRACTION:  # white areas of the picture look like the background
            x, y = (round(max(0.04 * side, (side - length) / 3)) for length in (right - left, bottom - top))
            box = left - x, top - y, right + x, bottom + y
        context = self._search_view(
            box,
            self._config,
            is_cell=True,
            is_masked=box != cell.box,
            blur_sigma=DESCREEN_SIGMAS[0] * self._views.is_bilevel,
        )
        is_picture = cell.ink_fraction > MIN_PICTURE_INK_FRACTION and area > MIN_PICTURE_AREA_RATIO * side**2
        if context and is_picture and not self._is_explained(cell.box):
            detection = detect_whole_page(context, self._config)
            picture, hits = build_picture_hits(context, detection, self._options)
            outline = round_corners(project_box(self._views.to_page, cell.box))
            yield cell.box, PictureHits(replace(picture, corners=outline), hits)

    def _adopt_page_matches(self) -> None:
        """Keep the matches of the whole page that no cell has reproduced at its higher resolution."""
        context = self._context
        remaining = [
            result
            for result in context.results
            if not self._is_duplicate(self._locate_region(context, result.candidate.corners), {result.row_id})
        ]
        for detection in detect_matched_pictures(context, self._config, remaining):
            self._add_detection(context, detection, None)

    def _search_tiles(self, cells: Sequence[Cell], searched: Sequence[Box], side: float) -> None:
        image, stride = self._views.layout.image, round(side)
        texture = cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)) > 16
        content = np.zeros_like(image)
        for cell in cells:
            if cell.ink_fraction > 0.2:
                crop_box(content, cell.box)[:] = crop_box(texture, cell.box)
        for box in searched:
            crop_box(content, box)[:] = 0
        config = CASCADES[KEYPOINTS] if self._context.has_columns(frozenset({KEYPOINTS})) else self._config
        (height, width), margin, erased_count = image.shape, round(side * (TILE_SIZE_RATIO - 1) / 2), 0
        for top, left in product(range(0, height, stride), range(0, width, stride)):
            for region in self._regions[erased_count:]:
                cv2.fillConvexPoly(content, _scale_region(region, 1.12).round().astype(np.int32), (0,))
            erased_count, center = len(self._regions), content[top : top + stride, left : left + stride]
            if np.count_nonzero(center) > MIN_TILE_CONTENT_FRACTION * stride**2:
                right, bottom = min(width, left + stride + margin), min(height, top + stride + margin)
                tile = max(0, left - margin), max(0, top - margin), right, bottom
                self._search_view(tile, config, is_masked=True)

    def _search_view(
        self,
        box: Box,
        config: CascadeConfig,
        *,
        is_cell: bool = False,
        is_masked: bool = False,
        blur_sigma: float = 0,
    ) -> PageContext | None:
        """Run a cascade on `box` and record its matches. Return None at `MAX_VIEWS` or the deadline."""
        if self._view_count == MAX_VIEWS or is_deadline_expired():
            self.is_truncated = True
            return None
        self._view_count += 1
        masks = [_scale_region(region, MASK_SCALE) for region in self._regions if is_masked]
        view = self._views.extract_view(
            box, [mask for mask in masks if _compute_coverage(box, [mask])], blur_sigma
        )
        context = PageContext(self._context.snapshot, view, k=self._context.k, exact=self._context.exact)
        context.page_area *= self._views.layout.image.size / compute_box_area(box)
        SearchCascade(context, config).run_stages()
        self.is_truncated |= context.is_truncated
        if blur_sigma == DESCREEN_SIGMAS[-1] and not context.matched_regions:
            return context  # so little detail is left that only a certain match counts
        for detection in detect_matched_pictures(context, config, list(context.results)):
            outline = self._locate_region(context, project_corners(detection.homography))
            if compute_area(outline) > MAX_OUTLINE_AREA_RATIO * compute_box_area(box):
                continue
            self._add_detection(context, detection, box if is_cell and not is_masked else None)
        return context

    def _add_detection(self, context: PageContext, detection: Detection, window: Box | None) -> None:
        """Record a match or a variant, unless another view has. `window` bounds what is visible of it."""
        if not detection.is_found and detection.results[0].verdict is not Verdict.VARIANT:
            return
        region = outline = self._locate_region(context, project_corners(detection.homography))
        if window and (np.ptp(region, axis=0).prod() < 1.1 * compute_area(region)):
            region = np.clip(region, window[:2], window[2:]).astype(np.float32)
        row_ids = {result.row_id for result in detection.results if result.verdict is not Verdict.DIFFERENT}
        if not self._is_duplicate(outline, row_ids):
            self._pictures.append(build_picture_hits(context, detection, self._options))
            self._regions.append(region)
            self._row_ids.append(row_ids)

    def _is_duplicate(self, region: Quadrilateral, row_ids: set[int]) -> bool:
        """Non-maximum suppression. Prints may overlap, so different entries must nearly coincide."""
        if not self._regions:
            return False
        regions = np.array(self._regions)
        is_near = ((regions.min(1) < region.max(0)) & (regions.max(1) > region.min(0))).all(1)
        return any(
            compute_intersection_area(region, other) > 0.65 * max(compute_area(region), compute_area(other))
            or (row_ids & self._row_ids[index] and is_overlapping(region, other))
            for index, other in zip(np.flatnonzero(is_near), regions[is_near], strict=True)
        )

    def _is_explained(self, box: Box) -> bool:
        return _compute_coverage(box, self._regions) > 0.6

    def _locate_region(self, context: PageContext, corners: Quadrilateral) -> Quadrilateral:
        return self._to_layout(np.array(context.page.to_page_coordinates(corners), np.float32))

    def _to_layout(self, corners: Quadrilateral) -> Quadrilateral:
        return np.asarray(cv2.perspectiveTransform(corners[None], self._from_page)[0], np.float32)


def _compute_coverage(box: Box, regions: Sequence[Quadrilateral]) -> float:
    """Return the fraction of `box` that lies in `regions`, which are assumed not to overlap."""
    corners = get_box_corners(box)
    return min(
        1, sum(compute_intersection_area(corners, region) for region in regions) / compute_box_area(box)
    )


def _scale_region(region: Quadrilateral, scale: float) -> Quadrilateral:
    return np.asarray(region.mean(0) + scale * (region - region.mean(0)), np.float32)


def _merge_fragments(cells: Sequence[Cell], all_cells: Sequence[Cell]) -> list[Cell]:
    """Merge cells that fit in one typical cell together: white areas split a thresholded picture."""
    if not cells:
        return []
    sizes = [max(box[2] - box[0], box[3] - box[1]) for box, *_ in all_cells[: len(all_cells) // 2 + 1]]
    max_size = 1.08 * np.percentile(sizes, 75)
    merged: list[Cell] = []
    for cell in cells:
        for index, other in enumerate(merged):
            (a, b), is_solid = (cell.box, other.box), min(cell.ink_fraction, other.ink_fraction) > 0.95
            union = min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])
            if not is_solid and max(union[2] - union[0], union[3] - union[1]) <= max_size:
                ink_area = sum(part.ink_fraction * compute_box_area(part.box) for part in (cell, other))
                merged[index] = Cell(union, ink_area / compute_box_area(union), True)
                break
        else:
            merged.append(cell)
    return merged
