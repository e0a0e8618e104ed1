"""The refined histogram: area statistics of the connected components in each of 32 intensity bins."""

import cv2
import numpy as np

from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.imaging import Picture
from qbli_faiss.jit.allocation import empty, zeros
from qbli_faiss.jit.compiler import kernel

LONG_SIDE_PIXELS, SHORT_SIDE_PIXELS, BIN_COUNT = 384, 256, 32
CANNY_THRESHOLDS = (100, 250)  # In the ratio that MATLAB uses.
SHARPENING_KERNEL = np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]], np.float32)  # Identity minus Laplacian.


def equalize_picture(picture: Picture) -> GrayscaleImage:
    """Resize `picture` to 384 x 256 in its own orientation, and equalize its histogram."""
    width, height = picture.size
    return np.asarray(
        cv2.equalizeHist(
            picture.grey(
                *(
                    (LONG_SIDE_PIXELS, SHORT_SIDE_PIXELS)
                    if width >= height
                    else (SHORT_SIDE_PIXELS, LONG_SIDE_PIXELS)
                )
            )
        )
    )


def apply_median_filter(image: GrayscaleImage) -> GrayscaleImage:
    """Apply a 3 x 3 median filter."""
    return np.asarray(cv2.medianBlur(image, 3))


def apply_edge_preserving_median(image: GrayscaleImage) -> GrayscaleImage:
    """Apply a 3 x 3 median filter to all pixels except Canny edges."""
    return np.asarray(cv2.copyTo(image, cv2.Canny(image, *CANNY_THRESHOLDS), apply_median_filter(image)))


def apply_laplacian_sharpening(image: GrayscaleImage) -> GrayscaleImage:
    """Subtract the Laplacian from `image`, with saturation."""
    return np.asarray(cv2.filter2D(image, -1, SHARPENING_KERNEL, borderType=cv2.BORDER_REPLICATE))


FILTERS = {
    "median": apply_median_filter,
    "edges": apply_edge_preserving_median,
    "laplacian": apply_laplacian_sharpening,
}


@kernel
def compute_region_moments(image: GrayscaleImage) -> FloatArray:
    """Label the 4-connected components of all intensity bins in one pass, and summarize their areas.

    Returns:
        Shape (2 * BIN_COUNT,): the mean area in pixels per bin, then the standard deviation per bin.
    """
    height, width = image.shape
    bins = image.ravel() // np.uint8(256 // BIN_COUNT)
    # Union-find: the parent of a pixel is an earlier pixel of its component, or itself.
    parents = empty(image.size, np.int32)
    for y in range(height):
        root = y * width
        for index in range(y * width, (y + 1) * width):
            is_in_run = index > y * width and bins[index] == bins[index - 1]
            parents[index] = root = root if is_in_run else index
            if (
                y
                and bins[index] == bins[index - width]
                and not (is_in_run and bins[index] == bins[index - width - 1])
            ):
                upper_root = index - width
                while parents[upper_root] != upper_root:
                    parents[upper_root] = parents[parents[upper_root]]
                    upper_root = parents[upper_root]
                parents[max(root, upper_root)] = min(root, upper_root)
                root = min(root, upper_root)
    areas, sums = np.ones(image.size, np.int32), zeros((3, BIN_COUNT), np.float64)
    for index in range(image.size - 1, -1, -1):
        if parents[index] != index:
            areas[parents[index]] += areas[index]
        else:
            sums[0, bins[index]] += 1
            sums[1, bins[index]] += areas[index]
            sums[2, bins[index]] += float(areas[index]) ** 2
    moments = zeros(2 * BIN_COUNT, np.float32)
    for bin_index in range(BIN_COUNT):
        if sums[0, bin_index]:
            moments[bin_index] = mean = sums[1, bin_index] / sums[0, bin_index]
            moments[BIN_COUNT + bin_index] = np.sqrt(
                max(sums[2, bin_index] / sums[0, bin_index] - mean**2, 0)
            )
    return moments
