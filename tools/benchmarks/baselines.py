"""The systems that the benchmarks compare with, each with its best options, on one thread.

`phash` and `pdq` get square pixels, border trimming and all 8 orientations. `sift` is RootSIFT, IVF
voting, mirroring and RANSAC: the design of the VISE and pastec engines. JPEG files are decoded at a
reduced size, as ours are. `search_file` returns arrays of scores and of indexes in `paths`.
"""

from functools import partial

import cv2
import faiss
import imagehash
import numpy as np
import pdqhash
import pywt
from PIL import Image, ImageOps

from tools.benchmarks.query_sets import map_in_processes
lazy from tools.benchmarks.learned_baseline import DinoIndex

HIT_COUNT, HASH_IMAGE_SIZE, CERTAIN_INLIER_COUNT = 10, 256, 30

cv2.setNumThreads(1)
faiss.omp_set_num_threads(1)


def load_image(path, min_side=None):
    """Return an upright RGB image with square pixels. A JPEG file may be reduced down to `min_side`."""
    image = Image.open(path)
    if min_side:
        image.draft("RGB", (min_side, min_side))
    image = ImageOps.exif_transpose(image)
    dpi_x, dpi_y = image.info.get("dpi", (1, 1))
    image = image.convert("RGB")
    if dpi_x and dpi_y and dpi_x != dpi_y:
        return image.resize((image.width, round(image.height * float(dpi_x / dpi_y))))
    return image


def compute_reference_signatures(grayscale_image):
    """Compute the 99 signatures of a 256 x 256 image with one PyWavelets transform each."""
    cumulative_counts = np.r_[0, np.bincount(grayscale_image.ravel(), minlength=256).cumsum()]
    signatures = []
    for percent in range(1, 100):
        threshold = np.abs(100 * cumulative_counts - percent * grayscale_image.size).argmin()
        binary_image = (grayscale_image >= threshold).astype(np.float32)
        approximation, *details = pywt.wavedec2(binary_image, "coif1", "periodization", level=6)
        subbands = [subband for level in details[:0:-1] for subband in level] + [approximation, *details[0]]
        signatures.append([np.abs(subband).mean() for subband in subbands])
    return np.array(signatures, np.float32)


def trim_border(image):
    """Return `image` without a border of the color of its first pixel."""
    pixels = np.asarray(image.convert("L"), int)
    foreground = np.abs(pixels - pixels[0, 0]) > 16
    rows, columns = np.flatnonzero(foreground.mean(1) > 0.05), np.flatnonzero(foreground.mean(0) > 0.05)
    if min(len(rows), len(columns)) <= 8:
        return image
    return image.crop((int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1))


def _compute_phash(image):
    return np.packbits(imagehash.phash(image, 16).hash)


def _compute_pdq(image):
    return np.packbits(pdqhash.compute(np.asarray(image))[0].astype(bool))


class HashIndex:
    """Exhaustive Hamming search over a 256-bit perceptual hash."""

    def __init__(self, compute_hash, paths):
        self._compute_hash = compute_hash
        self._index = faiss.IndexBinaryFlat(256)
        self._index.add(np.stack([compute_hash(load_image(path, HASH_IMAGE_SIZE)) for path in paths]))

    def search_file(self, path):
        image = load_image(path, HASH_IMAGE_SIZE)
        image.thumbnail((2 * HASH_IMAGE_SIZE,) * 2)
        bases = {base.size: base for base in (image, trim_border(image))}.values()
        for base in bases:
            base.thumbnail((HASH_IMAGE_SIZE,) * 2)
        variants = [variant for base in bases for variant in [base, *map(base.transpose, Image.Transpose)]]
        distances, labels = self._index.search(np.stack(list(map(self._compute_hash, variants))), HIT_COUNT)
        return -distances, labels


def _extract_root_sift(image, long_side, max_keypoints):
    image = image.convert("L")
    scale = long_side / max(image.size)
    size = [max(8, round(length * scale)) for length in image.size]
    pixels = np.asarray(image.resize(size, Image.Resampling.LANCZOS))
    keypoints, descriptors = cv2.SIFT_create(max_keypoints).detectAndCompute(pixels, None)
    if not keypoints:
        return np.zeros((0, 2), "f4"), np.zeros((0, 128), "f4")
    return cv2.KeyPoint_convert(keypoints), np.sqrt(descriptors / (descriptors.sum(1, keepdims=True) + 1e-6))


def _count_unique_inliers(reference_points, query_points):
    _, mask = cv2.estimateAffine2D(reference_points, query_points, ransacReprojThreshold=10, maxIters=300)
    return min(
        len(np.unique(points[mask.ravel() > 0], axis=0)) for points in (query_points, reference_points)
    )


class SiftIndex:
    """RootSIFT descriptors in an IVF index, with voting and RANSAC verification."""

    def __init__(self, paths):
        features = map_in_processes(lambda path: _extract_root_sift(load_image(path, 320), 320, 300), paths)
        points, descriptors = zip(*features, strict=True)
        self._image_indices = np.repeat(np.arange(len(paths)), list(map(len, points)))
        self._points, descriptors = np.concatenate(points), np.concatenate(descriptors)
        self._index = faiss.index_factory(128, f"IVF{min(2048, len(descriptors) // 39)},SQ8")
        self._index.cp.niter = 8
        self._index.train(descriptors[:: max(1, len(descriptors) // 80000)])
        self._index.add(descriptors)
        self._index.nprobe = 4

    def search_file(self, path):
        """The score is the inlier count. The mirror image is tried only without a certain match."""
        image, inlier_counts, image_indexes = load_image(path, 600), [], []
        for variant in (image, ImageOps.mirror(image)):
            if max(inlier_counts, default=0) >= CERTAIN_INLIER_COUNT:
                break
            points, descriptors = _extract_root_sift(variant, 800 if max(image.size) > 800 else 480, 700)
            if not len(points):
                continue
            distances, labels = self._index.search(descriptors, 8)
            weights = np.maximum(distances[:, -1:] - distances, 0) * (labels >= 0).all(1, keepdims=True)
            votes = np.bincount(self._image_indices[labels].ravel(), weights.ravel())
            for image_index in np.argsort(-votes)[:HIT_COUNT]:
                rows, ranks = np.nonzero(self._image_indices[labels] == image_index)
                if len(rows) >= 4:
                    inlier_counts.append(
                        _count_unique_inliers(self._points[labels[rows, ranks]], points[rows])
                    )
                    image_indexes.append(image_index)
        return np.array(inlier_counts), np.array(image_indexes)


# Each factory takes image paths.
INDEX_FACTORIES = {
    "phash": partial(HashIndex, _compute_phash),
    "pdq": partial(HashIndex, _compute_pdq),
    "sift": SiftIndex,
    "dinov2": lambda paths: DinoIndex(paths),
}
