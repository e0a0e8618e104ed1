"""Detection of quadrilaterals, such as prints and frames, and of foreground objects."""

import cv2
import numpy as np

from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.geometry.homography import Homography, make_box_homography
from qbli_faiss.geometry.quadrilateral import Quadrilateral, compute_area
from qbli_faiss.jit.compiler import kernel

WORKING_SIZE = 320
CANNY_THRESHOLDS = (24, 70)  # upper thresholds: for low-contrast outlines, then for strong edges only
MIN_AREA_FRACTION = 0.015  # of the image
MIN_FILL_FRACTION = 0.85  # of its quadrilateral; a circle has 0.79
MAX_CONTOURS, MIN_CONTOUR_POINTS = 8, 32  # a contour has two points in each of its rows
FOREGROUND_THRESHOLDS = (1, 0.5)  # fractions of Otsu's threshold
FILL_TOLERANCE = 14  # gray levels; above the ringing of JPEG


def detect_quadrilaterals(grayscale_image: GrayscaleImage, *, is_bilevel: bool) -> list[Quadrilateral]:
    """Return quadrilaterals, clockwise from the top left, the largest first at each Canny threshold."""
    reduction = 2 if max(grayscale_image.shape) > 1.3 * WORKING_SIZE else 1
    reduced_image = cv2.resize(
        grayscale_image, None, fx=1 / reduction, fy=1 / reduction, interpolation=cv2.INTER_AREA
    )
    reduced_image = cv2.GaussianBlur(reduced_image, (5, 5), 1)
    dx, dy = cv2.spatialGradient(reduced_image)
    quadrilaterals: list[Quadrilateral] = []
    for threshold in CANNY_THRESHOLDS[is_bilevel:]:  # a bilevel image has no weak edges
        edges = cv2.dilate(cv2.Canny(dx, dy, threshold / 2, threshold), np.ones((2, 2), np.uint8))
        large = (
            contour
            for contour in cv2.findContoursLinkRuns(edges)[0]
            if len(contour) > MIN_CONTOUR_POINTS
            and _compute_box_area(contour) > MIN_AREA_FRACTION * reduced_image.size
        )
        hulls = sorted(map(cv2.convexHull, large), key=cv2.contourArea, reverse=True)
        for hull in hulls[:MAX_CONTOURS]:
            if len(hull) >= 4 and cv2.contourArea(hull) > MIN_AREA_FRACTION * reduced_image.size:
                quad = cv2.approxPolyN(hull.astype(np.float32), 4).reshape(-1, 2).astype(np.float32)
                if (
                    len(quad) == 4
                    and cv2.contourArea(hull) > MIN_FILL_FRACTION * compute_area(quad)
                    and _has_edge_support(np.asarray(edges), quad)
                ):
                    quadrilaterals.append(_sort_clockwise(quad) * np.float32(reduction))
    return quadrilaterals


@kernel
def _has_edge_support(edges: GrayscaleImage, quad: Quadrilateral) -> bool:
    """Whether edges run along most of three sides. The convex hull of any texture is a quadrilateral too."""
    height, width = edges.shape
    supported_sides = 0
    for n in range(4):
        supported_count = 0
        for step in range(32):
            fraction = (step + 0.5) / 32
            x = int(quad[n, 0] + fraction * (quad[n - 1, 0] - quad[n, 0]))
            y = int(quad[n, 1] + fraction * (quad[n - 1, 1] - quad[n, 1]))
            has_edge = False
            for row in range(max(0, y - 3), min(height, y + 4)):
                for column in range(max(0, x - 3), min(width, x + 4)):
                    has_edge |= edges[row, column] > 0
            supported_count += has_edge
        supported_sides += supported_count > 22
    return supported_sides >= 3


def _compute_box_area(contour: cv2.typing.MatLike) -> int:
    *_, width, height = cv2.boundingRect(contour)
    return width * height


def _sort_clockwise(quad: Quadrilateral) -> Quadrilateral:
    x, y = (quad - quad.mean(0)).T / (np.ptp(quad, axis=0)[:, None] + 1e-6)
    return np.asarray(quad[np.argsort(np.arctan2(y, x))], np.float32)


def detect_foreground_boxes(square_image: GrayscaleImage) -> list[Homography]:
    """Return bounding boxes, in the unit square, of the foreground on a mottled or streaked background."""
    smooth = cv2.medianBlur(square_image, 5)
    background = np.median(np.concatenate([smooth[3], smooth[-4], smooth[:, 3], smooth[:, -4]]))
    contrast = cv2.absdiff(smooth, np.full_like(smooth, background))
    contrast[:3] = contrast[-3:] = contrast[:, :3] = contrast[:, -3:] = 0  # a skewed scan has bare corners
    threshold, boxes = cv2.threshold(contrast, 0, 1, cv2.THRESH_OTSU)[0], []
    for fraction in FOREGROUND_THRESHOLDS:
        contours = cv2.findContours(
            np.asarray(contrast > fraction * threshold).view(np.uint8),
            cv2.RETR_EXTERNAL,
            cv2.CHAIN_APPROX_SIMPLE,
        )[0]
        areas = list(map(cv2.contourArea, contours))
        if large := [
            contour for contour, size in zip(contours, areas, strict=True) if size > max(areas) / 20
        ]:
            x, y, width, height = np.divide(
                cv2.boundingRect(np.concatenate(large)), len(square_image)
            ).tolist()
            boxes.append(make_box_homography(x, y, x + width, y + height))
    return boxes


def detect_rotated_rectangle(grayscale_image: GrayscaleImage) -> Quadrilateral | None:
    """Return the minimal rectangle around the content, or None unless all four corners share a fill color."""
    corner_levels = grayscale_image[[0, 0, -1, -1], [0, -1, 0, -1]]
    if np.ptp(corner_levels) > FILL_TOLERANCE:
        return None
    foreground_mask = (
        np.abs(grayscale_image - np.median(corner_levels).astype(np.float32)) > FILL_TOLERANCE
    ).view(np.uint8)
    contours, _ = cv2.findContours(
        cv2.medianBlur(foreground_mask, 3), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )
    if not contours:
        return None
    center, (width, height), angle = cv2.minAreaRect(np.concatenate(contours))
    return np.asarray(cv2.boxPoints((center, (width - 2, height - 2), angle)) + 0.5, np.float32)
