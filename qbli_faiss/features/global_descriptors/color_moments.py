"""The descriptor of the method `regions`: moments of quantized, binarized colors on a 5 x 5 grid."""

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.geometry.array_types import FloatArray
from qbli_faiss.imaging import Picture
from qbli_faiss.jit.allocation import empty, zeros
from qbli_faiss.jit.compiler import kernel

IMAGE_SIZE, GRID_SIZE = 300, 5
BIN_BITS = 4  # Per channel. k-means runs on the mean colors of these bins, not on the pixels.
MAX_KMEANS_ITERATIONS = 30

RgbImage = NDArray[np.uint8]


def compute_color_moments(picture: Picture, color_count: int) -> FloatArray:
    """Return the 150 moments of an RGB `picture`, quantized to `color_count` colors unless that is 0."""
    pixels = np.asarray(cv2.resize(np.asarray(picture.image), (IMAGE_SIZE, IMAGE_SIZE)), np.uint8)
    return _compute_grid_moments(quantize_colors(pixels, color_count) if color_count else pixels)


def _compute_grid_moments(pixels: RgbImage) -> FloatArray:
    """Binarize each channel at its mean; return the cells' means, then variances, scaled to 0..255."""
    binary_channels = [
        cv2.threshold(channel, cv2.mean(channel)[0], 1, cv2.THRESH_BINARY)[1] for channel in cv2.split(pixels)
    ]
    cell_size = len(pixels) // GRID_SIZE
    sums = np.stack([cv2.integral(channel)[::cell_size, ::cell_size] for channel in binary_channels], 2)
    white_fractions = np.diff(np.diff(sums, axis=0), axis=1).ravel() / cell_size**2
    return np.asarray(
        255 * np.concatenate([white_fractions, 4 * white_fractions * (1 - white_fractions)]), np.float32
    )


@kernel
def quantize_colors(pixels: RgbImage, color_count: int) -> RgbImage:
    """Replace each pixel with its k-means centroid. Initialization is by brightness quantile, not random."""
    flat_pixels, shift = pixels.reshape(-1, 3), 8 - BIN_BITS
    pixel_bins, sums = empty(len(flat_pixels), np.uint16), zeros((1 << 3 * BIN_BITS, 4), np.int32)
    for i in range(len(flat_pixels)):
        red, green, blue = flat_pixels[i, 0], flat_pixels[i, 1], flat_pixels[i, 2]
        pixel_bins[i] = (red >> shift << BIN_BITS | green >> shift) << BIN_BITS | blue >> shift
        bin_sums = sums[pixel_bins[i]]
        bin_sums[0], bin_sums[1], bin_sums[2], bin_sums[3] = (
            bin_sums[0] + red,
            bin_sums[1] + green,
            bin_sums[2] + blue,
            bin_sums[3] + 1,
        )
    occupied_bins = np.flatnonzero(sums[:, 3])
    means, brightness = empty((len(occupied_bins), 3), np.float64), zeros(len(occupied_bins), np.float64)
    for i in range(len(occupied_bins)):
        for channel in range(3):
            means[i, channel] = sums[occupied_bins[i], channel] / sums[occupied_bins[i], 3]
            brightness[i] += means[i, channel]
    labels, darker_count = empty(len(occupied_bins), np.intp), 0
    for i in np.argsort(brightness):
        labels[i] = (darker_count + sums[occupied_bins[i], 3] // 2) * color_count // len(flat_pixels)
        darker_count += sums[occupied_bins[i], 3]
    centroids = np.full((color_count, 3), 1e9)  # An initially empty cluster stays empty.
    for _ in range(MAX_KMEANS_ITERATIONS):
        cluster_sums = zeros((color_count, 4), np.float64)
        for i in range(len(occupied_bins)):
            for channel in range(4):
                cluster_sums[labels[i], channel] += sums[occupied_bins[i], channel]
        for label in range(color_count):
            for channel in range(3 if cluster_sums[label, 3] else 0):
                centroids[label, channel] = cluster_sums[label, channel] / cluster_sums[label, 3]
        has_changed = False
        for i in range(len(occupied_bins)):
            nearest_label, min_distance = 0, np.inf
            for label in range(color_count):
                distance = 0.0
                for channel in range(3):
                    distance += (means[i, channel] - centroids[label, channel]) ** 2
                if distance < min_distance:
                    nearest_label, min_distance = label, distance
            has_changed, labels[i] = has_changed or nearest_label != labels[i], nearest_label
        if not has_changed:
            break
    palette, result = zeros((len(sums), 3), np.uint8), np.empty_like(flat_pixels)
    for i in range(len(occupied_bins)):
        for channel in range(3):
            palette[occupied_bins[i], channel] = round(centroids[labels[i], channel])
    for i in range(len(flat_pixels)):
        for channel in range(3):
            result[i, channel] = palette[pixel_bins[i], channel]
    return result.reshape(pixels.shape)
