"""Comparison of two digital copies at the resolution of their originals, where one character shows."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.geometry.homography import EDGE_TO_CENTER, Homography, compute_extent, make_box_homography
from qbli_faiss.models.results import Difference

MAX_WORKING_PIXELS = 4_000_000  # an A4 page at 200 dpi
TRACKED_POINT_COUNT, MIN_TRACKED_POINTS = 200, 12
BASE_SIGMA, EXTRA_SIGMAS = 0.7, (0.6, 0.9, 1.3, 1.8, 2.5, 3.5)  # pixels; the second equalizes sharpness
BACKGROUND_SIZE, MIN_EDGE_CONTRAST = 25, 24  # pixels, gray levels
BORDER_FRACTION = 0.012  # of the longer side; a frame bleeds into it
# A difference exceeds both a number of gray levels and a multiple of the residual along unchanged edges.
MIN_RESIDUAL, NOISE_QUANTILE, NOISE_FACTOR = 46, 0.95, 5.5
MERGE_DISTANCE = 15  # pixels
_NEIGHBORHOOD = np.ones((3, 3), np.uint8)


def list_fine_differences(
    reference: GrayscaleImage, copy: GrayscaleImage, to_copy: Homography
) -> tuple[Difference, ...]:
    """Return the areas, in 0..1 of `reference`, in which either image has a stroke that the other lacks.

    Args:
        reference: A page, at any aspect ratio.
        copy: Another, which the comparison of thumbnails found to be the same.
        to_copy: An approximate map between their unit squares.
    """
    residual, is_edge = _compute_residual(reference, copy, to_copy)
    noise = float(np.quantile(residual[is_edge], NOISE_QUANTILE)) if is_edge.any() else 0
    mask = cv2.threshold(residual, max(MIN_RESIDUAL, NOISE_FACTOR * noise), 1, cv2.THRESH_BINARY)[1]
    mask = cv2.dilate(mask, np.ones((MERGE_DISTANCE, MERGE_DISTANCE), np.uint8))
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    boxes = map(cv2.boundingRect, sorted(contours, key=cv2.contourArea, reverse=True))
    size = mask.shape[::-1] * 2
    return tuple(
        Difference("content", tuple(np.divide((x, y, x + width, y + height), size).round(3).tolist()))
        for x, y, width, height in boxes
    )


def _compute_residual(
    reference: GrayscaleImage, copy: GrayscaleImage, to_copy: Homography
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Return how far either image lies outside the other's range within one pixel, and the edge pixels."""
    reference, copy, is_valid = _register_images(reference, copy, to_copy)
    first, second = _equalize_sharpness(reference, copy, is_valid)
    background = (BACKGROUND_SIZE, BACKGROUND_SIZE)
    offset = cv2.blur(cv2.subtract(first, second, dtype=cv2.CV_16S), background)
    second = np.asarray(cv2.add(second, offset, dtype=cv2.CV_8U), np.uint8)
    residual: cv2.typing.MatLike = np.zeros_like(first)
    for image, other in ((first, second), (second, first)):
        lower, upper = cv2.erode(other, _NEIGHBORHOOD), cv2.dilate(other, _NEIGHBORHOOD)
        residual = cv2.max(residual, cv2.max(cv2.subtract(image, upper), cv2.subtract(lower, image)))
    is_edge = cv2.subtract(upper, lower) > MIN_EDGE_CONTRAST
    return np.asarray(cv2.bitwise_and(residual, is_valid), np.uint8), is_edge & (is_valid > 0)


def _register_images(
    reference: GrayscaleImage, copy: GrayscaleImage, to_copy: Homography
) -> tuple[GrayscaleImage, GrayscaleImage, GrayscaleImage]:
    """Return both images in the frame of `reference` at the resolution that both have, and their overlap."""
    extent = np.array(compute_extent(_make_scaling(copy) @ to_copy))
    size = np.minimum(reference.shape[::-1], extent)
    size = np.maximum(size * min(1, math.sqrt(MAX_WORKING_PIXELS / size.prod())), 1)
    width, height = size.round().astype(int).tolist()
    reference = _reduce_image(reference, (width, height))
    reduction = float((size / extent).max())
    copy = _reduce_image(copy, [max(1, round(length * reduction)) for length in copy.shape[::-1]])
    homography = (
        EDGE_TO_CENTER
        @ _make_scaling(copy)
        @ to_copy
        @ np.linalg.inv(EDGE_TO_CENTER @ _make_scaling(reference))
    )

    def warp_image(image: GrayscaleImage, border_mode: int = cv2.BORDER_REPLICATE) -> GrayscaleImage:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return np.asarray(cv2.warpPerspective(image, homography, (width, height), None, flags, border_mode))

    element = np.ones((2 * round(BORDER_FRACTION * max(width, height)) + 1,) * 2, np.uint8)
    overlap = cv2.threshold(
        warp_image(np.full_like(copy, 255), cv2.BORDER_CONSTANT), 254, 255, cv2.THRESH_BINARY
    )[1]
    mask = np.asarray(cv2.erode(overlap, element, borderType=cv2.BORDER_CONSTANT, borderValue=(0,)), np.uint8)
    copy = np.asarray(cv2.LUT(copy, _fit_contrast(warp_image(copy), reference, mask)), np.uint8)
    homography = homography @ _estimate_correction(reference, warp_image(copy), mask)
    return reference, warp_image(copy), mask


def _estimate_correction(reference: GrayscaleImage, copy: GrayscaleImage, mask: GrayscaleImage) -> Homography:
    """Track corners: the alignment of thumbnails is off by pixels at this resolution."""
    half = cv2.pyrDown(reference)
    corners = cv2.goodFeaturesToTrack(
        half, TRACKED_POINT_COUNT, 0.005, math.sqrt(half.size) / 24, mask=mask[::2, ::2]
    )
    if corners is None or len(corners) < MIN_TRACKED_POINTS:
        return np.eye(3)
    source = 2 * corners
    target, is_tracked, _ = cv2.calcOpticalFlowPyrLK(reference, copy, source, source.copy(), maxLevel=3)
    if np.count_nonzero(is_used := is_tracked.ravel() > 0) < MIN_TRACKED_POINTS:
        return np.eye(3)
    homography, _ = cv2.findHomography(source[is_used], target[is_used], cv2.RANSAC, 1.0)
    return np.eye(3) if homography is None else np.asarray(homography, np.float64)


def _fit_contrast(image: GrayscaleImage, reference: GrayscaleImage, mask: GrayscaleImage) -> GrayscaleImage:
    """Return the lookup table that matches the mean and deviation after a blur, which evens out sharpness."""
    (mean, deviation), (target_mean, target_deviation) = (
        np.ravel(cv2.meanStdDev(cv2.blur(one, (9, 9)), mask=mask)).tolist() for one in (image, reference)
    )
    gain = (target_deviation + 1) / (deviation + 1)
    return np.asarray(((np.arange(256) - mean) * gain + target_mean).clip(0, 255).round(), np.uint8)


def _equalize_sharpness(
    first: GrayscaleImage, second: GrayscaleImage, mask: GrayscaleImage
) -> list[GrayscaleImage]:
    """Smooth both images, and the sharper one further while that reduces their difference."""
    images = [_blur_image(image, BASE_SIGMA) for image in (first, second)]
    index = int(
        np.argmax([cv2.norm(cv2.Laplacian(image, cv2.CV_16S), cv2.NORM_L2, mask) for image in images])
    )
    sharper, other = images[index], images[1 - index]
    for sigma in EXTRA_SIGMAS:
        blurred = _blur_image(sharper, sigma)
        if cv2.norm(blurred, other, cv2.NORM_L2, mask) >= cv2.norm(images[index], other, cv2.NORM_L2, mask):
            break
        images[index] = blurred
    return images


def _blur_image(image: GrayscaleImage, sigma: float) -> GrayscaleImage:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma), np.uint8)


def _reduce_image(image: GrayscaleImage, size: Sequence[int]) -> GrayscaleImage:
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)


def _make_scaling(image: GrayscaleImage) -> Homography:
    """Return the map from the unit square to the pixels of `image`."""
    return make_box_homography(0.0, 0.0, float(image.shape[1]), float(image.shape[0]))
