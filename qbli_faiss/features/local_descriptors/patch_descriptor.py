"""A learned binary descriptor of the patch around each keypoint, rotated to its dominant gradient.

The 96 components are a linear projection that `tools/training/fit_keypoint_projection.py` fits. They are
uncorrelated and ordered by stability between copies, so their signs form the binary descriptor, and its
leading bits the hash key.
"""

from functools import cache
from importlib.resources import files

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.features.local_descriptors.hessian_detector import (
    SCALE,
    X,
    Y,
    detect_keypoints,
    interpolate_peak,
)
from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.geometry.homography import Homography, make_box_homography
from qbli_faiss.geometry.pyramid import Pyramid, build_pyramid, warp_region
from qbli_faiss.imaging import Picture
from qbli_faiss.jit.allocation import aligned_zeros, empty, zeros
from qbli_faiss.jit.compiler import kernel, subroutine
from qbli_faiss.jit.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    select_even_lanes,
    select_odd_lanes,
    store_vector,
)

MAX_REFERENCE_KEYPOINTS, REFERENCE_PIXEL_COUNT = 300, 64_000  # A keypoint takes 24 bytes on disk.
REFERENCE_SCALE_EXPONENT = 0.5
DESCRIPTOR_BITS = 96
MAX_REPEAT_DISTANCE = 10  # Bits in which two descriptors of one position may differ and count as one.
PATCH_SIZE, PATCH_RADIUS_SCALES = 16, 6.5  # Samples per side; half-width in keypoint scales.
POOLED_SIZE = (PATCH_SIZE - 2) // 2
PATCH_FEATURE_COUNT = PATCH_SIZE * PATCH_SIZE + 4 * POOLED_SIZE * POOLED_SIZE + 1
HARMONIC_COUNT, ORIENTATION_BIN_COUNT = 4, 32
MIN_SECONDARY_PEAK_RATIO = 0.7  # Relative to the highest peak. Only queries use secondary orientations.

ANGLE = 3  # The columns of a keypoint are x, y, scale and angle.
KEYPOINT_DTYPE = np.dtype([("code", np.uint8, DESCRIPTOR_BITS // 8), ("keypoint", "<u4")])
# A packed keypoint is x and y in pixels, the scale in 1/12 octaves, and the angle in 1/64 revolutions.
_SHIFTS, _MASKS = np.array([[0, 10, 20, 26], [1023, 1023, 63, 63]], np.uint32)
_QUANTIZATION_SCALES = np.array([1, 1, 12, 32 / np.pi], np.float32)
MAX_ASPECT_RATIO = 14  # Keeps each side within 1,024 pixels.

_CENTER_OFFSETS = np.arange(PATCH_SIZE, dtype=np.float32) - np.float32((PATCH_SIZE - 1) / 2)
_WINDOW = np.exp(-(_CENTER_OFFSETS[:, None] ** 2 + _CENTER_OFFSETS**2) / np.float32(2 * 3.6**2)).ravel()
_INTERIOR_WINDOW = np.pad(_WINDOW.reshape(PATCH_SIZE, PATCH_SIZE)[1:-1, 1:-1], 1).ravel()
_PHASES = (
    np.outer(np.arange(1, HARMONIC_COUNT + 1), np.arange(ORIENTATION_BIN_COUNT))
    * 2
    * np.pi
    / ORIENTATION_BIN_COUNT
)
_FOURIER_BASIS = np.stack([np.cos(_PHASES), np.sin(_PHASES)], 1).astype(np.float32)
_FOURIER_BASIS *= np.array([1, 0.85, 0.65, 0.45], np.float32)[:, None, None]


def get_reference_size(size: tuple[int, int]) -> tuple[int, int]:
    """Return the (width, height) at which the keypoints of an original of `size` are detected."""
    aspect_ratio = min(max(size[0] / size[1], 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO)
    return round((REFERENCE_PIXEL_COUNT * aspect_ratio) ** 0.5), round(
        (REFERENCE_PIXEL_COUNT / aspect_ratio) ** 0.5
    )


def resize_to_reference(picture: Picture) -> GrayscaleImage:
    """Return `picture` in grayscale at its reference size."""
    width, height = get_reference_size(picture.size)
    if picture.image.width > 1.3 * width or picture.image.height > 1.3 * height:
        return picture.grey(width, height)
    # Aliasing is negligible at this ratio, and bilinear interpolation is several times faster.
    return np.asarray(cv2.resize(picture.grey(*picture.image.size), (width, height)), np.uint8)


def extract_keypoint_records(picture: Picture) -> bytes:
    """Return up to `MAX_REFERENCE_KEYPOINTS` records of `KEYPOINT_DTYPE` for an original."""
    image = resize_to_reference(picture)
    keypoints, patches = extract_patches(
        image, MAX_REFERENCE_KEYPOINTS, REFERENCE_SCALE_EXPONENT, include_secondary_orientations=False
    )
    records = np.empty(len(keypoints), KEYPOINT_DTYPE)
    records["code"] = binarize_descriptors(compute_patch_descriptors(patches))
    keypoints[:, SCALE] = np.log2(keypoints[:, SCALE])
    records["keypoint"] = (
        np.minimum((keypoints * _QUANTIZATION_SCALES).astype(np.uint32), _MASKS) << _SHIFTS
    ).sum(1)
    return records.tobytes()


def merge_keypoint_records(values: list[bytes]) -> bytes:
    """Interleave the records of several renditions of one image, without repeats, up to the usual count."""
    if len(values) == 1:
        return values[0]
    renditions = [np.frombuffer(value, KEYPOINT_DTYPE) for value in values]
    ranks = np.concatenate([np.arange(len(records)) for records in renditions])
    records = np.concatenate(renditions)[np.argsort(ranks, kind="stable")]
    positions = unpack_keypoints(records["keypoint"])[:, :2]
    later, earlier = np.nonzero(np.tril(np.abs(positions[:, None] - positions).max(2) <= 1, -1))
    distances = np.bitwise_count(records["code"][later] ^ records["code"][earlier]).sum(1)
    return np.delete(records, later[distances <= MAX_REPEAT_DISTANCE])[:MAX_REFERENCE_KEYPOINTS].tobytes()


def _unpack_fields(packed_keypoints: NDArray[np.uint32], fields: int | slice) -> FloatArray:
    levels = (packed_keypoints >> _SHIFTS[fields] & _MASKS[fields]).astype(np.float32)
    return np.asarray((levels + np.float32(0.5)) / _QUANTIZATION_SCALES[fields], np.float32)


def unpack_angles(packed_keypoints: NDArray[np.uint32]) -> FloatArray:
    """Unpack only the angles of keypoints, in radians."""
    return _unpack_fields(packed_keypoints, ANGLE)


def unpack_keypoints(packed_keypoints: NDArray[np.uint32]) -> FloatArray:
    """Unpack keypoints to shape (..., 4): x, y and scale in pixels at the reference size, and the angle."""
    keypoints = _unpack_fields(packed_keypoints[..., None], slice(None))
    keypoints[..., SCALE] = np.exp2(keypoints[..., SCALE])
    return keypoints


def binarize_descriptors(descriptors: FloatArray) -> NDArray[np.uint8]:
    """Pack the sign bits of `descriptors`, of shape (n, 96), into shape (n, 12)."""
    return np.packbits(descriptors < 0, 1, bitorder="little")


def extract_patches(
    image: GrayscaleImage, max_count: int, scale_exponent: float, *, include_secondary_orientations: bool
) -> tuple[FloatArray, FloatArray]:
    """Detect keypoints and warp an oriented patch around each.

    Args:
        image: Shape (height, width).
        max_count: Maximum number of detections.
        scale_exponent: See `detect_keypoints`.
        include_secondary_orientations: Whether each secondary orientation peak yields a keypoint too.

    Returns:
        Keypoints of shape (n, 4): x, y, scale, and the angle in 0..2 pi; and patches of shape
        (n, PATCH_SIZE ** 2).
    """
    return _extract_oriented_patches(
        build_pyramid(image),
        detect_keypoints(image, max_count, scale_exponent),
        MIN_SECONDARY_PEAK_RATIO if include_secondary_orientations else 1.0,
    )


def extract_query_patches(pyramid: Pyramid, detections: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Like `extract_patches` for given `detections`, with a keypoint for each secondary orientation too."""
    return _extract_oriented_patches(pyramid, detections, MIN_SECONDARY_PEAK_RATIO)


def compute_patch_descriptors(patches: FloatArray) -> FloatArray:
    """Return the real-valued descriptors of `patches`, with shape (n, DESCRIPTOR_BITS)."""
    return _project_patches(patches, _load_projection())


@cache
def _load_projection() -> FloatArray:
    with files(__package__).joinpath("projection.npy").open("rb") as file:
        aligned = aligned_zeros(PATCH_FEATURE_COUNT * DESCRIPTOR_BITS)
        aligned[:] = np.load(file).ravel()
    return aligned


@subroutine
def _warp_patch(pyramid: Pyramid, homography: Homography, detection: FloatArray, angle: float) -> FloatArray:
    cosine, sine = (
        PATCH_RADIUS_SCALES * detection[SCALE] * np.cos(angle),
        PATCH_RADIUS_SCALES * detection[SCALE] * np.sin(angle),
    )
    homography[0, 0], homography[0, 1], homography[0, 2] = 2 * cosine, -2 * sine, detection[X] - cosine + sine
    homography[1, 0], homography[1, 1], homography[1, 2] = 2 * sine, 2 * cosine, detection[Y] - sine - cosine
    return warp_region(pyramid, homography, PATCH_SIZE)[0].ravel()


@subroutine
def _compute_orientation_histogram(patch: FloatArray, histogram: FloatArray) -> None:
    """Reconstruct a smoothed histogram from its first harmonics, which requires no arctangent."""
    a1 = b1 = a2 = b2 = a3 = b3 = a4 = b4 = np.float32(0)
    for i in range(PATCH_SIZE * PATCH_SIZE - 2 * PATCH_SIZE):
        dx, dy = (
            patch[i + PATCH_SIZE + 1] - patch[i + PATCH_SIZE - 1],
            patch[i + 2 * PATCH_SIZE] - patch[i],
        )
        inverse_norm = np.float32(1) / np.sqrt(dx * dx + dy * dy + np.float32(1e-3))
        c, s = dx * inverse_norm, dy * inverse_norm
        a, b = dx * _INTERIOR_WINDOW[i + PATCH_SIZE], dy * _INTERIOR_WINDOW[i + PATCH_SIZE]
        a1, b1, a, b = a1 + a, b1 + b, a * c - b * s, a * s + b * c
        a2, b2, a, b = a2 + a, b2 + b, a * c - b * s, a * s + b * c
        a3, b3, a, b = a3 + a, b3 + b, a * c - b * s, a * s + b * c
        a4, b4 = a4 + a, b4 + b
    histogram[:] = 0
    for harmonic, (a, b) in enumerate(((a1, b1), (a2, b2), (a3, b3), (a4, b4))):
        for index in range(ORIENTATION_BIN_COUNT):
            histogram[index] += (
                a * _FOURIER_BASIS[harmonic, 0, index] + b * _FOURIER_BASIS[harmonic, 1, index]
            )


@kernel
def _extract_oriented_patches(
    pyramid: Pyramid, detections: FloatArray, min_peak_ratio: float
) -> tuple[FloatArray, FloatArray]:
    capacity = len(detections) * (1 if min_peak_ratio >= 1 else HARMONIC_COUNT)
    keypoints, patches = (
        empty((capacity, 4), np.float32),
        empty((capacity, PATCH_SIZE * PATCH_SIZE), np.float32),
    )
    homography, histogram, count = (
        make_box_homography(0.0, 0.0, 1.0, 1.0),
        empty(ORIENTATION_BIN_COUNT, np.float32),
        0,
    )
    for detection in detections:
        _compute_orientation_histogram(_warp_patch(pyramid, homography, detection, 0.0), histogram)
        max_height = np.float32(0)
        for height in histogram:
            max_height = height if height > max_height else max_height
        for index in range(ORIENTATION_BIN_COUNT):
            before, peak, after = (
                histogram[index - 1],
                histogram[index],
                histogram[(index + 1) % ORIENTATION_BIN_COUNT],
            )
            if peak >= min_peak_ratio * max_height and before < peak >= after and count < capacity:
                angle = (
                    (index + interpolate_peak(before, peak, after))
                    % ORIENTATION_BIN_COUNT
                    * 2
                    * np.pi
                    / ORIENTATION_BIN_COUNT
                )
                for i in range(4):
                    keypoints[count, i] = angle if i == ANGLE else detection[i]
                patch = _warp_patch(pyramid, homography, detection, angle)
                for i in range(0, len(patch), LANE_COUNT):
                    store_vector(patches, count * len(patch) + i, load_vector(patch, i))
                count += 1
    return keypoints[:count], patches[:count]


@kernel
def compute_patch_features(patch: FloatArray, features: FloatArray) -> None:
    """Write the projection input to `features`, of length `PATCH_FEATURE_COUNT`.

    It is the contrast-normalized patch, pooled gradient magnitudes in four directions, and a bias term.
    """
    total = squares = weight = np.float32(0)
    for i in range(PATCH_SIZE * PATCH_SIZE):
        total, weight = total + _WINDOW[i] * patch[i], weight + _WINDOW[i]
    mean = total / weight
    for i in range(PATCH_SIZE * PATCH_SIZE):
        squares += _WINDOW[i] * (patch[i] - mean) ** 2
    gain = np.float32(1) / np.sqrt(squares / weight + np.float32(0.25))
    for i in range(PATCH_SIZE * PATCH_SIZE):
        value = (patch[i] - mean) * gain
        features[i] = value / np.sqrt(np.float32(1) + np.float32(0.3) * value * value)  # Compresses glare.
    energy, scratch = np.float32(1e-3), empty((4, PATCH_SIZE * PATCH_SIZE), np.float32)
    for i in range(PATCH_SIZE * PATCH_SIZE - 2 * PATCH_SIZE):
        dx, dy = (
            patch[i + PATCH_SIZE + 1] - patch[i + PATCH_SIZE - 1],
            patch[i + 2 * PATCH_SIZE] - patch[i],
        )
        scratch[0, i], scratch[1, i] = abs(dy), abs(dx)
        scratch[2, i], scratch[3, i] = abs(dx - dy), abs(dx + dy)
        energy += (abs(dx - dy) + abs(dx + dy)) * _INTERIOR_WINDOW[i + PATCH_SIZE]
    edges = features[PATCH_SIZE * PATCH_SIZE :]
    for index in range(4):
        for y in range(POOLED_SIZE):
            offset = (index * PATCH_SIZE + 2 * y) * PATCH_SIZE + 1
            sums = load_vector(scratch, offset) + load_vector(scratch, offset + PATCH_SIZE)
            # In place, behind the rows that are read. The next store overwrites the lanes beyond this row.
            pooled = select_even_lanes(sums, sums) + select_odd_lanes(sums, sums)
            store_vector(scratch, (index * POOLED_SIZE + y) * POOLED_SIZE, pooled)
    magnitudes = scratch.ravel()
    for i in range(4 * POOLED_SIZE * POOLED_SIZE):
        edges[i] = np.sqrt(magnitudes[i] * (np.float32(20) / energy))
    features[PATCH_FEATURE_COUNT - 1] = 1


@kernel
def _project_patches(patches: FloatArray, projection: FloatArray) -> FloatArray:
    """Project four patches per pass, because loading `projection` from the L2 cache is the bottleneck."""
    result = empty((len(patches) + 3, DESCRIPTOR_BITS), np.float32)
    features = zeros((4, PATCH_FEATURE_COUNT), np.float32)
    for start in range(0, len(patches), 4):
        for index in range(min(4, len(patches) - start)):
            compute_patch_features(patches[start + index], features[index])
        for column in range(0, DESCRIPTOR_BITS, 2 * LANE_COUNT):
            a = b = c = d = e = f = g = h = broadcast_scalar(0)
            for i in range(PATCH_FEATURE_COUNT):
                offset = i * DESCRIPTOR_BITS + column
                low, high = load_vector(projection, offset), load_vector(projection, offset + LANE_COUNT)
                w, x = broadcast_scalar(features[0, i]), broadcast_scalar(features[1, i])
                y, z = broadcast_scalar(features[2, i]), broadcast_scalar(features[3, i])
                a, b, c, d = a + w * low, b + w * high, c + x * low, d + x * high
                e, f, g, h = e + y * low, f + y * high, g + z * low, h + z * high
            for index, values in enumerate((a, b, c, d, e, f, g, h)):
                offset = (start + index // 2) * DESCRIPTOR_BITS + column + index % 2 * LANE_COUNT
                store_vector(result, offset, values)
    return result[: len(patches)]
