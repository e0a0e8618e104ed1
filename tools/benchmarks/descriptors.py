"""Time each optional global descriptor against a reference implementation in OpenCV."""

from functools import partial
from pathlib import Path

import cv2
import numpy as np

from qbli_faiss.features.extraction import COLOR_DECODE_SIZE, extract_vector
from qbli_faiss.features.global_descriptors import refined_histogram
from qbli_faiss.features.registry import METHODS
from qbli_faiss.imaging import decode
from qbli_faiss.models.settings import Settings
from tools.arguments import create_parser
from tools.benchmarks.measurement import Targets, measure_seconds, pin_to_cores
from tools.benchmarks.query_sets import list_image_paths


def _compute_reference_color_moments(picture):
    pixels = cv2.resize(np.asarray(picture.image), (300, 300)).reshape(-1, 3)
    criteria = (cv2.TERM_CRITERIA_EPS + cv2.TERM_CRITERIA_MAX_ITER, 10, 1)
    _, labels, centroids = cv2.kmeans(
        np.float32(pixels), Settings().colours, None, criteria, 1, cv2.KMEANS_PP_CENTERS
    )
    channels = cv2.split(np.uint8(centroids)[labels].reshape(300, 300, 3))
    cells = cv2.merge(
        [cv2.threshold(channel, channel.mean(), 255, cv2.THRESH_BINARY)[1] for channel in channels]
    ).reshape(5, 60, 5, 60, 3)
    return np.concatenate([cells.mean((1, 3)).ravel(), cells.var((1, 3)).ravel() * 4 / 255])


def compute_reference_region_moments(grayscale_image):
    """Return the 32 means, then the 32 standard deviations, of the component areas of each intensity bin."""
    masks = (np.uint8(grayscale_image // 8 == bin_index) for bin_index in range(32))
    bin_areas = [
        cv2.connectedComponentsWithStats(mask, connectivity=4)[2][1:, cv2.CC_STAT_AREA] for mask in masks
    ]
    return np.array(
        [moment(areas) if len(areas) else 0 for moment in (np.mean, np.std) for areas in bin_areas]
    )


def _compute_reference_histogram(apply_filter, picture):
    return compute_reference_region_moments(apply_filter(refined_histogram.equalize_picture(picture)))


REFERENCE_IMPLEMENTATIONS = {
    "regions": _compute_reference_color_moments,
    "histogram-median": partial(_compute_reference_histogram, refined_histogram.apply_median_filter),
    "histogram-edges": partial(_compute_reference_histogram, refined_histogram.apply_edge_preserving_median),
    "histogram-laplacian": partial(
        _compute_reference_histogram, refined_histogram.apply_laplacian_sharpening
    ),
}


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("image_directory", type=Path)
    paths, targets, settings = list_image_paths(parser.parse_args().image_directory), Targets(), Settings()
    pictures = [
        next(decode(path, side=COLOR_DECODE_SIZE, colour=True))
        for path in paths[:: max(1, len(paths) // 100)]
    ]
    cv2.setNumThreads(1)
    for name, compute_reference in REFERENCE_IMPLEMENTATIONS.items():
        extract_features = partial(extract_vector, METHODS[name].extractor)
        extract_features(pictures[0], settings)  # Compiles and loads the kernels.
        with pin_to_cores(1):
            mean_ms = 1000 * np.mean(
                [measure_seconds(extract_features, picture, settings) for picture in pictures]
            )
            reference_ms = 1000 * np.mean(
                [measure_seconds(compute_reference, picture) for picture in pictures]
            )
        label = f"{name}: {mean_ms:.2f} ms, reference {reference_ms:.2f} ms; speedup"
        targets.check_minimum(label, reference_ms / mean_ms, 2)
    targets.exit_process()


if __name__ == "__main__":
    main()
