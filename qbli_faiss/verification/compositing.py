"""Compositing of an entry that has transparency on the background that the query shows.

A plain background is one color, so marks on it remain differences. A textured one is copied from the query,
which makes the transparent area agree by construction. It is therefore used only if the opaque area
correlates with the query on its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.features.thumbnail import (
    DETAIL_SIZE,
    THUMBNAIL_SIZE,
    AlphaLayer,
    ColorImage,
    resize_to_thumbnail,
)
from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.geometry.homography import (
    EDGE_TO_CENTER,
    Homography,
    compose_homographies,
    make_box_homography,
)
from qbli_faiss.geometry.pyramid import Pyramid, warp_region
from qbli_faiss.geometry.quadrilateral import is_plausible_homography
from qbli_faiss.verification.candidate import Candidate, EntryFeatures

MIN_TRANSPARENCY = 0.2  # the background is not estimated through more opaque pixels
MIN_CLEAR_TRANSPARENCY = 0.9  # pixels from which a texture is copied
MIN_BACKGROUND_PIXELS = 16
PLAIN_TOLERANCE, MAX_PLAIN_OUTLIER_FRACTION = 10, 0.08  # in levels of any channel, and of the background
MAX_INK_RANGE = 30  # gray levels between the 20th and 80th percentiles of a drawing in one color
MIN_REALIGNED_CORRELATION, MIN_FOREGROUND_CORRELATION = 0.3, 0.65
MIN_VISIBLE_DRAWING_FRACTION = 0.8  # of its opaque area, on a texture; single shapes recur in other drawings
MIN_CROPPED_DRAWING_FRACTION = 0.5  # on a plain background; a smaller part has its correlation reduced
MIN_STROKE_CONTRAST, MIN_CONTRASTING_FRACTION = 25, 0.7  # in levels of any channel, and of a drawing
COMPARED_MARGIN = 2  # pixels of a copied background around the opaque area that content comparison uses
MIN_FOREGROUND_ENERGY = 5000  # squared gray levels; damps the correlation of a speck or of faint content
INTERPOLATION_SIGMA, BAND_SIGMAS = 2.5, (0.7, 2.5)  # pixels at `THUMBNAIL_SIZE`
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-4)
_THUMBNAIL_BOX = np.array([[THUMBNAIL_SIZE, 0, 0], [0, THUMBNAIL_SIZE, 0], [0, 0, 1]], np.float64)


class Composite(NamedTuple):
    """A candidate whose entry is opaque."""

    candidate: Candidate
    foreground_correlation: float | None = None  # set for a copied background, and for a one-color drawing


type _Observation = tuple[FloatArray, NDArray[np.bool_]]


class _Layers(NamedTuple):
    foreground: FloatArray
    transparency: FloatArray
    background_color: FloatArray
    is_drawing: bool


class _TextureFit(NamedTuple):
    correlation: float
    candidate: Candidate
    predicted: FloatArray  # the entry on an interpolated background
    observed: FloatArray
    is_visible: NDArray[np.bool_]


def composite_candidate(
    candidate: Candidate, query: Pyramid, chroma: NDArray[np.uint8] | None = None, *, is_aligned: bool = True
) -> Composite:
    """Composite the candidate's entry on the query's background. An opaque entry is returned unchanged.

    Args:
        candidate: Locates the entry in `query`.
        query: The query's luma.
        chroma: The query's Cb and Cr. Without them, the background is gray.
        is_aligned: If false, the background is always plain: a copied one would pin the alignment.
    """
    entry = candidate.entry
    if (layer := entry.alpha_layer) is None:
        return Composite(candidate)
    observed, is_visible = _sample_query(query, chroma, candidate)
    foreground, transparency = _separate_foreground(entry.color_image, layer)
    # Erosion excludes the pixels that a small alignment error mixes with the foreground.
    clearance = cv2.erode(transparency, np.ones((5, 5), np.uint8)) * is_visible
    is_background = clearance >= max(MIN_TRANSPARENCY, 0.9 * float(clearance.max()))
    if np.count_nonzero(is_background) < MIN_BACKGROUND_PIXELS:
        return Composite(candidate)
    samples = _select_samples((observed - foreground) / np.maximum(transparency, 0.1), is_background)
    background = np.median(samples, 0)
    is_opaque = (transparency[..., 0] < 0.1) & is_visible
    entry_levels, query_levels = (_select_samples(image, is_opaque) for image in (foreground, observed))
    ink = None
    if len(entry_levels) and np.ptp(np.quantile(entry_levels[:, 0], (0.2, 0.8))) < MAX_INK_RANGE:
        ink = np.median(query_levels, 0)
    visible_fraction = float(layer.alpha[is_visible].sum() / (layer.alpha.sum() + 1))
    is_distinctive = ink is None or visible_fraction >= MIN_VISIBLE_DRAWING_FRACTION
    if is_aligned and is_distinctive and _is_textured(samples, background, ink):
        layers = _Layers(foreground, transparency, background, ink is not None)
        if composite := _composite_on_texture(candidate, layers, partial(_sample_query, query, chroma)):
            return composite
    if _is_dimmed_white(float(background[0]), entry_levels, query_levels):
        background[0] = 255
    predicted, correlation = foreground + transparency * background, None
    if is_aligned and ink is not None:  # The classifier accepts a sparse drawing for one shared shape.
        # A part of a drawing must also agree where it is empty.
        weights = 1 - transparency[..., 0] if is_distinctive else np.ones(is_visible.shape, np.float32)
        correlation = _correlate_bands(predicted, observed, weights * is_visible)
        correlation *= min(1, visible_fraction / MIN_CROPPED_DRAWING_FRACTION)
    return Composite(candidate._replace(entry=entry.replace_image(_split_channels(predicted))), correlation)


def _composite_on_texture(
    candidate: Candidate, layers: _Layers, sample_query: Callable[[Candidate], _Observation]
) -> Composite | None:
    """Realign the opaque area and copy the query's background, or return None if that area disagrees."""
    (foreground, transparency, color, _), opacity = layers, 1 - layers.transparency[..., 0]
    is_clear = cv2.erode(transparency, np.ones((5, 5), np.uint8)) >= MIN_CLEAR_TRANSPARENCY

    def fit_background(candidate: Candidate) -> _TextureFit:
        observed, is_visible = sample_query(candidate)
        background = _interpolate_background(observed, is_clear & is_visible, color)
        predicted = foreground + transparency * background
        # The background comes from the query, so it must not count as agreement.
        correlation = _correlate_bands(predicted - background, observed - background, opacity * is_visible)
        if layers.is_drawing:  # Hidden strokes agree with any region of their color.
            is_contrasting = np.abs(observed - background).max(2) > MIN_STROKE_CONTRAST
            contrasting_fraction = float(np.average(is_contrasting, weights=opacity))
            correlation *= min(1, contrasting_fraction / MIN_CONTRASTING_FRACTION)
        return _TextureFit(correlation, candidate, predicted, observed, is_visible)

    fit = fit_background(candidate)
    if fit.correlation >= MIN_REALIGNED_CORRELATION and (realigned := _realign_foreground(fit, opacity)):
        fit = max(fit, fit_background(realigned), key=lambda item: item.correlation)
    if fit.correlation < MIN_FOREGROUND_CORRELATION:
        return None
    is_copied = ((opacity < 0.02) & fit.is_visible)[..., None]
    image = _split_channels(np.where(is_copied, fit.observed, fit.predicted))
    entry = candidate.entry.replace_image(image, _mask_foreground(opacity, COMPARED_MARGIN))
    return Composite(fit.candidate._replace(entry=entry), fit.correlation)


def _mask_foreground(opacity: FloatArray, margin: int) -> GrayscaleImage:
    """Return 255 within `margin` pixels of the opaque area, else 0."""
    mask = np.where(opacity > 0.1, np.uint8(255), np.uint8(0))
    return np.asarray(cv2.dilate(mask, np.ones((2 * margin + 1,) * 2, np.uint8)), np.uint8)


def _realign_foreground(fit: _TextureFit, opacity: FloatArray) -> Candidate | None:
    """Align on the opaque area alone, because a background's edges bias the usual alignment."""
    observed, predicted = (_reduce_plane(image[..., 0]) for image in (fit.observed, fit.predicted))
    mask = _mask_foreground(_reduce_plane(opacity * fit.is_visible), 1)
    try:
        _, warp = cv2.findTransformECC(
            observed, predicted, np.eye(3, dtype=np.float32), cv2.MOTION_HOMOGRAPHY, _ECC_CRITERIA, mask, 3
        )
    except cv2.error:  # no convergence
        return None
    candidate = fit.candidate
    correction = np.linalg.inv(EDGE_TO_CENTER) @ np.linalg.inv(warp) @ EDGE_TO_CENTER
    homography = candidate.thumbnail_to_query @ correction @ candidate.entry.boxes[candidate.box_index]
    return candidate._replace(homography=homography) if is_plausible_homography(homography) else None


def _reduce_plane(image: FloatArray) -> FloatArray:
    return np.asarray(cv2.resize(image, (THUMBNAIL_SIZE, THUMBNAIL_SIZE)), np.float32)


def composite_on_gray(entry: EntryFeatures, level: int) -> EntryFeatures:
    """Return `entry` composited on the gray `level`. An opaque entry is returned unchanged."""
    if (layer := entry.alpha_layer) is None:
        return entry
    foreground, transparency = _separate_foreground(entry.color_image, layer)
    return entry.replace_image(
        _split_channels(foreground + transparency * np.array([level, 0, 0], np.float32))
    )


def _separate_foreground(image: ColorImage, layer: AlphaLayer) -> tuple[FloatArray, FloatArray]:
    """Return the channels premultiplied by the opacity, and the transparency in 0..1 with one channel."""
    foreground, transparency = _merge_channels(image), (255 - layer.alpha[..., None]) / np.float32(255)
    foreground[..., :1] -= transparency * layer.background_level
    return foreground, np.asarray(transparency, np.float32)


def _sample_query(query: Pyramid, chroma: NDArray[np.uint8] | None, candidate: Candidate) -> _Observation:
    """Return the query in the entry's frame and polarity, as by `_merge_channels`, and the valid pixels."""
    to_query = compose_homographies(candidate.thumbnail_to_query, _THUMBNAIL_BOX)
    luma, valid_mask = warp_region(query, to_query, DETAIL_SIZE)
    pixels = np.zeros((DETAIL_SIZE, DETAIL_SIZE, 3), np.float32)
    pixels[..., 0] = luma
    if chroma is not None:
        scale_x, scale_y = (chroma.shape[1::-1] / query.levels[0, 1:]).tolist()
        to_chroma = compose_homographies(make_box_homography(0.0, 0.0, scale_x, scale_y), to_query)
        pixels[..., 1:] = _warp_chroma(chroma, to_chroma) - np.float32(128)
    if candidate.is_negative:
        pixels = np.array([255, 0, 0], np.float32) - pixels
    return pixels, valid_mask > 0


def _warp_chroma(chroma: NDArray[np.uint8], homography: Homography) -> NDArray[Any]:
    start, end = 0.5 / DETAIL_SIZE, 1.5 / DETAIL_SIZE
    matrix = EDGE_TO_CENTER @ homography @ make_box_homography(start, start, end, end)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(chroma, matrix, (DETAIL_SIZE, DETAIL_SIZE), None, flags, cv2.BORDER_REPLICATE)


def _merge_channels(image: ColorImage) -> FloatArray:
    """Return shape (height, width, 3): the luma, then Cb and Cr centered on 0."""
    assert image.chroma is not None
    chroma = cv2.resize(image.chroma, image.luma.shape) - np.float32(128)
    return np.asarray(np.dstack([image.luma, chroma]), np.float32)


def _split_channels(pixels: FloatArray) -> ColorImage:
    levels = (pixels + np.array([0.5, 128.5, 128.5], np.float32)).clip(0, 255).astype(np.uint8)
    return ColorImage(levels[..., 0].copy(), resize_to_thumbnail(levels[..., 1:]))


def _select_samples(pixels: FloatArray, mask: NDArray[np.bool_]) -> FloatArray:
    """Return up to about 2,000 of the pixels in `mask`."""
    indexes = np.flatnonzero(mask)
    return pixels.reshape(-1, 3)[indexes[:: 2 * (len(indexes) // 4000) + 1]]


def _is_textured(samples: FloatArray, color: FloatArray, ink: FloatArray | None) -> bool:
    """Return whether many background `samples` differ from `color`.

    Those in the `ink` of a one-color drawing are not counted: they are the strokes of another drawing.
    """
    is_outlier = np.abs(samples - color).max(1) > PLAIN_TOLERANCE
    if ink is not None:
        stroke = ink - color
        coverage = ((samples - color) @ stroke / (stroke @ stroke + 1)).clip(0, 1)
        is_ink = np.abs(samples - color - coverage[:, None] * stroke).max(1) <= PLAIN_TOLERANCE
        # Antialiased edges blend the ink with the background, but they are fewer than the solid pixels.
        if np.count_nonzero(is_outlier & is_ink & (coverage > 0.85)) > 0.25 * np.count_nonzero(is_outlier):
            is_outlier &= ~is_ink
    return bool(is_outlier.mean() > MAX_PLAIN_OUTLIER_FRACTION)


def _is_dimmed_white(background_level: float, entry_levels: FloatArray, query_levels: FloatArray) -> bool:
    """Return whether the query shows content that is brighter than `background_level` as no brighter."""
    if not len(entry_levels):
        return False
    entry_peak, query_peak = (np.quantile(levels[:, 0], 0.98) for levels in (entry_levels, query_levels))
    return bool(query_peak <= background_level + PLAIN_TOLERANCE < entry_peak - PLAIN_TOLERANCE)


def _interpolate_background(observed: FloatArray, mask: NDArray[np.bool_], color: FloatArray) -> FloatArray:
    """Extend the pixels in `mask` smoothly under the outline, and with `color` beyond it."""
    weights = mask.astype(np.float32)[..., None]
    weighted = cv2.resize(np.dstack([observed * weights, weights]), (THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    sums = cv2.GaussianBlur(weighted, (0, 0), INTERPOLATION_SIGMA)
    means = (sums[..., :3] + np.float32(1e-3) * color) / (sums[..., 3:] + np.float32(1e-3))
    return np.asarray(cv2.resize(means, (DETAIL_SIZE, DETAIL_SIZE)), np.float32)


def _correlate_bands(predicted: FloatArray, observed: FloatArray, weights: FloatArray) -> float:
    """Return the weighted correlation of the band-pass filtered luma."""
    first, second, weights = map(_reduce_plane, (predicted[..., 0], observed[..., 0], weights))
    first, second = (
        np.subtract(*(cv2.GaussianBlur(image, (0, 0), sigma) for sigma in BAND_SIGMAS))
        for image in (first, second)
    )
    first_energy, second_energy = (float((weights * band**2).sum()) for band in (first, second))
    norm = ((first_energy + MIN_FOREGROUND_ENERGY) * (second_energy + 1)) ** 0.5
    return float((weights * first * second).sum()) / float(norm)
