"""The reference methods of Fauzi and Lewis (2009). They rank in memory, and have no stored column."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import pywt
from numpy.typing import NDArray
from PIL import Image

from qbli_faiss.features.global_descriptors.wavelet_signature import (
    SIGNATURE_IMAGE_SIZE,
    compute_query_signature,
    compute_signatures,
)
from qbli_faiss.imaging import Picture
from qbli_faiss.models.settings import Settings

type Array = NDArray[Any]

FOURIER_COEFFICIENT_COUNT = 64
CONTOUR_SAMPLE_COUNT = 256


@dataclass(frozen=True)
class Baseline:
    """A distance-based ranking method.

    Attributes:
        extract_features: Computes the features of one original.
        compute_distances: Maps the stacked features of n originals, and a query, to n distances.
    """

    extract_features: Callable[[Picture], Array]
    compute_distances: Callable[[Array, Picture], Array]


def resize_bilinear(picture: Picture) -> Array:
    """Return the grayscale square of `SIGNATURE_IMAGE_SIZE`, resampled with antialiasing."""
    return picture.grey(SIGNATURE_IMAGE_SIZE, SIGNATURE_IMAGE_SIZE)


def resize_nearest(picture: Picture) -> Array:
    """Return the grayscale square of `SIGNATURE_IMAGE_SIZE`, resampled by nearest neighbor."""
    size = (SIGNATURE_IMAGE_SIZE, SIGNATURE_IMAGE_SIZE)
    return np.array(picture.image.resize(size, Image.Resampling.NEAREST).convert("L"))


def compute_wavelet_energies(grayscale_image: Array) -> Array:
    """Return the signature's 19 subband energies of a standardized, rather than binarized, image."""
    energies = []
    approximation = (grayscale_image - grayscale_image.mean()) / max(grayscale_image.std(), 1e-9)
    for _ in range(6):
        approximation, details = pywt.dwt2(approximation, "db4", "periodization")
        energies += [np.abs(subband).mean() for subband in details]
    return np.insert(energies, -3, np.abs(approximation).mean())


def find_dominant_contour(grayscale_image: Array) -> Array:
    """Return the largest contour after edge detection, closing, hole filling and opening.

    Returns:
        Shape (n, 2), as (x, y). The image border if no contour remains.
    """
    closing_kernel, opening_kernel = (
        cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size)) for size in (25, 15)
    )
    edges = cv2.Canny(cv2.GaussianBlur(grayscale_image, (0, 0), 3), 24, 60)
    mask = cv2.morphologyEx(edges, cv2.MORPH_CLOSE, closing_kernel)
    cv2.drawContours(mask, cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0], -1, 255, -1)
    opened = cv2.morphologyEx(mask, cv2.MORPH_OPEN, opening_kernel)
    image_border = np.array([[0, 0], [0, 1], [1, 1], [1, 0]], np.int32) * SIGNATURE_IMAGE_SIZE
    contours = cv2.findContours(opened, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    return np.reshape(max(contours, key=cv2.contourArea, default=image_border), (-1, 2))


def compute_hu_moments(contour: Array) -> Array:
    """Return the seven Hu moments, each as the signed root of its degree so that their scales agree."""
    moments = np.ravel(cv2.HuMoments(cv2.moments(contour)))
    return np.asarray(np.sign(moments) * np.abs(moments) ** (1 / np.array([1, 2, 2, 2, 4, 3, 4])))


def compute_fourier_descriptor(contour: Array) -> Array:
    """Return the magnitudes of the lowest positive and negative harmonics, divided by their maximum."""
    points = np.append(contour, contour[:1], 0) @ [1, 1j]
    arc_lengths = np.append(0, np.abs(np.diff(points)).cumsum())
    sample_positions = np.linspace(0, arc_lengths[-1], CONTOUR_SAMPLE_COUNT, endpoint=False)
    spectrum = np.abs(np.fft.fft(np.interp(sample_positions, arc_lengths, points)))
    harmonic_count = FOURIER_COEFFICIENT_COUNT // 2
    magnitudes = np.append(spectrum[1 : harmonic_count + 1], spectrum[-harmonic_count:])
    return np.asarray(magnitudes / max(magnitudes.max(), 1e-9))


def compute_minkowski_distances(
    references: Array, query: Array, power: int, normalized: bool = False
) -> Array:
    """Return the Minkowski distance to each reference, raised to `power`.

    Args:
        references: Shape (n, dimension).
        query: Shape (dimension,).
        power: The order of the distance.
        normalized: Divide each dimension by its standard deviation over `references`.
    """
    deviations = np.maximum(references.std(0), 1e-30) if normalized else 1
    return np.asarray((np.abs((references - query) / deviations) ** power).sum(1))


def _extract_pixel_features(picture: Picture) -> Array:
    pixels = resize_bilinear(picture).ravel()
    cumulative_histogram = np.append(0, np.bincount(pixels, minlength=256).cumsum())
    dtype = [("pixels", np.uint8, pixels.size), ("cumulative_histogram", np.int32, 257)]
    return np.array((pixels, cumulative_histogram), dtype)


def _count_differing_pixels(references: Array, query: Picture) -> Array:
    """Binarize each reference to the query's fraction of black pixels, and return the Hamming distances."""
    query_pixels = resize_bilinear(query).ravel()
    black_mask = query_pixels < (int(query_pixels.min()) + int(query_pixels.max()) + 1) // 2
    thresholds = np.abs(references["cumulative_histogram"] - black_mask.sum()).argmin(1).tolist()
    return np.array(
        [
            np.count_nonzero((pixels < threshold) != black_mask)
            for pixels, threshold in zip(references["pixels"], thresholds, strict=True)
        ]
    )


def _make_vector_baseline(compute_vector: Callable[[Array], Array], normalized: bool = False) -> Baseline:
    def extract_features(picture: Picture) -> Array:
        return compute_vector(resize_bilinear(picture))

    def compute_distances(references: Array, query: Picture) -> Array:
        return compute_minkowski_distances(references, extract_features(query), 2, normalized)

    return Baseline(extract_features, compute_distances)


def make_signature_baseline(
    settings: Settings, resize: Callable[[Picture], Array] = resize_bilinear, normalized: bool = False
) -> Baseline:
    """Return an in-memory variant of the wavelet signature method.

    Args:
        settings: The wavelet, the threshold step and the metric.
        resize: Converts a page to the grayscale input of the signature.
        normalized: As in `compute_minkowski_distances`.
    """

    def compute_distances(references: Array, query: Picture) -> Array:
        signature, black_percent = compute_query_signature(resize(query), settings)
        nearest_signatures = references[:, settings.get_percent_index(black_percent)]
        return compute_minkowski_distances(nearest_signatures, signature, int(settings.metric[1]), normalized)

    return Baseline(lambda picture: compute_signatures(resize(picture), settings), compute_distances)


BASELINES = {
    "pixel": Baseline(_extract_pixel_features, _count_differing_pixels),
    "pwt": _make_vector_baseline(compute_wavelet_energies),
    "hu": _make_vector_baseline(
        lambda image: compute_hu_moments(find_dominant_contour(image)), normalized=True
    ),
    "fourier": _make_vector_baseline(lambda image: compute_fourier_descriptor(find_dominant_contour(image))),
    "normalised-euclidean": make_signature_baseline(Settings("l2"), normalized=True),
    "normalised-manhattan": make_signature_baseline(Settings("l1"), normalized=True),
    "nearest-pixel": make_signature_baseline(Settings(), resize_nearest),
}
