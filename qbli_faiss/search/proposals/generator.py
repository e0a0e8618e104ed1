"""Region proposals: homographies from the unit square to where a picture may lie on a page."""

from collections.abc import Iterable
from functools import cached_property
from itertools import product

import numpy as np

from qbli_faiss.features.borders import detect_content_boxes
from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.geometry.homography import (
    Homography,
    compose_homographies,
    compute_extent,
    make_box_homography,
)
from qbli_faiss.geometry.pyramid import Pyramid, warp_region
from qbli_faiss.geometry.quadrilateral import (
    Quadrilateral,
    add_unique_proposal,
    fit_homography,
    project_corners,
)
from qbli_faiss.search.preprocessing import measure_bilevel_fraction
from qbli_faiss.search.proposals.contours import (
    detect_foreground_boxes,
    detect_quadrilaterals,
    detect_rotated_rectangle,
)
from qbli_faiss.search.proposals.page_segmentation import (
    InkRegion,
    PageSegmentation,
    estimate_paper_level,
    segment_page,
)

MIN_CORNER_DISTANCE = 0.025  # as a fraction of their size; closer proposals retrieve the same entries
MAX_PROPOSALS = 400
BORDER_TOLERANCES = (10, 32)  # for a clean copy, and for a dusty or noisy one
# The shorter side of a region, as a fraction of the page's longer one. Logos and stamps are smaller.
MIN_PROBABLE_SIZE, MIN_CERTAIN_SIZE = 0.06, 0.1
MIN_BILEVEL_FRACTION = 0.6
MIN_CERTAIN_INK_FRACTION = 0.2
MIN_DOCUMENT_WORDS, MIN_SCANNED_PAPER_LEVEL = 12, 245
MIN_SATURATED_FRACTION, MIN_DOCUMENT_MEAN_LEVEL = 0.45, 200


def _expand_unit_square(left: float, top: float, right: float, bottom: float) -> Homography:
    return make_box_homography(-left, -top, 1 + right, 1 + bottom)


# For a copy that lost margins. The part of a proposal outside the page is treated as neutral.
CROPS = [_expand_unit_square(*(margin,) * 4) for margin in (0.045, 0.09, 0.15)]
UNEVEN_CROPS = [
    _expand_unit_square(left, top, right, bottom)
    for (left, right), (top, bottom) in product(
        [(0.04, 0.13), (0.13, 0.04), (0.04, 0.04), (0.13, 0.13)], repeat=2
    )
]
INSETS = [_expand_unit_square(*(-margin,) * 4) for margin in (0.05, 0.1, 0.16, 0.23)]
# White areas of a thresholded picture look like paper, so the picture may extend beyond its ink.
BLANK_MARGINS = (0.0, 0.12, 0.3, 0.55, 0.9, 1.4)
MAX_MARGIN_PROPOSALS = 40


class ProposalGenerator:
    """Proposes the regions of one page. No `propose_*` method repeats an earlier proposal."""

    def __init__(self, grayscale_image: GrayscaleImage, pyramid: Pyramid) -> None:
        """`pyramid` is built from `grayscale_image`."""
        self._grayscale_image, self._pyramid = grayscale_image, pyramid
        self._quadrilaterals, self._proposal_count = np.empty((MAX_PROPOSALS, 4, 2), np.float32), 0
        self._segmentation = PageSegmentation([], 0, 0)
        self._contour_regions: list[Homography] = []
        self._page_regions: list[Homography] = []
        self._regions: list[Homography] = []
        self.is_segmented = False
        self.full_page = make_box_homography(
            0.0, 0.0, float(grayscale_image.shape[1]), float(grayscale_image.shape[0])
        )

    @cached_property
    def paper_level(self) -> int | None:
        """The level of the paper, wall or backdrop, if the page has one."""
        return estimate_paper_level(self._grayscale_image)

    @cached_property
    def is_bilevel(self) -> bool:
        """Whether the page is mostly pure black and pure white, as after thresholding."""
        return measure_bilevel_fraction(self._grayscale_image[::5, ::5]) > MIN_BILEVEL_FRACTION

    @property
    def has_text(self) -> bool:
        """Whether `propose_regions` found a document."""
        return self._segmentation.word_count >= MIN_DOCUMENT_WORDS

    @property
    def is_document(self) -> bool:
        """Whether the page has text on light paper. The speckle of a thresholded picture passes for text."""
        return self.has_text and bool(self._grayscale_image[::5, ::5].mean() > MIN_DOCUMENT_MEAN_LEVEL)

    @property
    def is_saturated(self) -> bool:
        """Whether the page is one picture that is mostly pure black or white."""
        contrast = np.abs(warp_region(self._pyramid, self.full_page, 32)[0] - 127.5)
        return not self.is_document and bool(np.mean(contrast > 112) > MIN_SATURATED_FRACTION)

    @property
    def probable_pictures(self) -> list[Homography]:
        """The regions that justify further stages, even after a match elsewhere on the page."""
        regions = [region.homography for region in self._segmentation.regions] + self._contour_regions
        return [
            homography for homography in regions if self._get_relative_size(homography) > MIN_PROBABLE_SIZE
        ]

    @property
    def certain_pictures(self) -> list[Homography]:
        """The regions that are reported as pictures even without a match."""
        dense_regions = [
            region.homography
            for region in self._segmentation.regions
            if region.ink_fraction > MIN_CERTAIN_INK_FRACTION
        ]
        return [
            homography
            for homography in (dense_regions if self.has_text else self._contour_regions)
            if self._get_relative_size(homography) > MIN_CERTAIN_SIZE
        ]

    @property
    def windows(self) -> list[Quadrilateral]:
        """The possible boundaries of a partial copy: the page first, then the regions known so far."""
        return [project_corners(self.full_page), *self._fill_rectangles, *map(project_corners, self._regions)]

    @cached_property
    def _fill_rectangles(self) -> list[Quadrilateral]:
        rectangle = detect_rotated_rectangle(self._grayscale_image)
        return [] if rectangle is None else [rectangle]

    def _get_relative_size(self, homography: Homography) -> float:
        return float(min(compute_extent(homography)) / max(self._grayscale_image.shape))

    def propose_full_page(self) -> list[Homography]:
        """Return the page itself."""
        return [self.full_page]

    def propose_trimmed_page(self) -> list[Homography]:
        """Return the page, and its content without uniform borders."""
        self._page_regions = self._keep_unique([self.full_page, *self._trim_borders(self.full_page)])
        return self._page_regions

    def repeat_likely_regions(self) -> list[Homography]:
        """Return the first regions of the earlier proposals again, for a deeper search."""
        return ([] if self.is_document else self._page_regions[:2]) + self._regions[:3]

    def propose_regions(self) -> list[Homography]:
        """Segment the page. Return its ink regions and quadrilaterals, their interiors, and even crops."""
        if self.paper_level is not None:
            self._segmentation = segment_page(self._grayscale_image, self.paper_level)
        segmentation = self._segmentation
        self.is_segmented = True
        # On a scanned document, the ink regions cover all that contours would find.
        if not (self.has_text and segmentation.paper_level > MIN_SCANNED_PAPER_LEVEL):
            quadrilaterals = detect_quadrilaterals(self._grayscale_image, is_bilevel=self.is_bilevel)
            self._contour_regions = list(map(fit_homography, quadrilaterals))
        ink_regions = [region.homography for region in segmentation.regions]
        self._regions = self._keep_unique(ink_regions + self._contour_regions)
        crops = [compose_homographies(self.full_page, crop) for crop in CROPS]
        interiors = [interior for region in self._regions for interior in self._trim_borders(region)]
        return self._regions + self._keep_unique(crops + interiors)

    def propose_variations(self) -> list[Homography]:
        """Return uneven crops and insets of the page and its regions, and regions with blank margins."""
        page = self.full_page
        square_image = warp_region(self._pyramid, page, 128)[0].astype(np.uint8)
        foregrounds = [compose_homographies(page, box) for box in detect_foreground_boxes(square_image)]
        proposals = [compose_homographies(page, change) for change in UNEVEN_CROPS + INSETS]
        proposals += foregrounds + [compose_homographies(foreground, CROPS[0]) for foreground in foregrounds]
        for region in self._regions[:6]:
            proposals += [compose_homographies(region, change) for change in CROPS[:2] + INSETS]
        for ink_region in self._segmentation.regions[:4]:
            proposals += _add_blank_margins(ink_region)
        return self._keep_unique(proposals)

    def _keep_unique(self, homographies: Iterable[Homography]) -> list[Homography]:
        unique = []
        for homography in homographies:
            if self._proposal_count < MAX_PROPOSALS and add_unique_proposal(
                homography, self._quadrilaterals, self._proposal_count, MIN_CORNER_DISTANCE
            ):
                self._proposal_count += 1
                unique.append(homography)
        return unique

    def _trim_borders(self, homography: Homography) -> list[Homography]:
        grayscale_image = warp_region(self._pyramid, homography, 128)[0].astype(np.uint8)
        boxes = (
            box
            for tolerance in BORDER_TOLERANCES
            for box in (detect_content_boxes(grayscale_image, tolerance)[1:] / 128).tolist()
        )
        return [compose_homographies(homography, make_box_homography(*box)) for box in boxes]


def _add_blank_margins(region: InkRegion) -> list[Homography]:
    width, height = compute_extent(region.homography)
    choices = ([margin for margin in BLANK_MARGINS if margin <= limit] for limit in region.margins)

    def compute_cost(margins: tuple[float, ...]) -> float:
        left, top, right, bottom = margins
        log_aspect = abs(np.log(width * (1 + left + right) / (height * (1 + top + bottom))))
        return float(sum(margins) + 0.15 * np.count_nonzero(margins) + 3 * max(0, log_aspect - 0.45))

    cheapest = sorted(product(*choices), key=compute_cost)[:MAX_MARGIN_PROPOSALS]
    return [compose_homographies(region.homography, _expand_unit_square(*margins)) for margins in cheapest]
