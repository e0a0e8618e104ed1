"""Fit the projection of the keypoint patch descriptor, by linear discriminant analysis.

It pairs the keypoints of images with those of their warped, blurred and compressed copies, and keeps the
directions with the highest ratio of variance between patches to variance within a pair. Stored descriptors
depend on the projection, so a new one needs a new extractor version for `keypoints`.
"""

import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from qbli_faiss.features.local_descriptors import patch_descriptor
from qbli_faiss.features.local_descriptors.patch_descriptor import (
    DESCRIPTOR_BITS,
    MAX_REFERENCE_KEYPOINTS,
    PATCH_FEATURE_COUNT,
    REFERENCE_SCALE_EXPONENT,
    compute_patch_features,
    extract_patches,
    resize_to_reference,
)
from qbli_faiss.imaging import decode
from tools.arguments import create_parser
from tools.benchmarks.query_sets import list_image_paths

PROJECTION_PATH = Path(patch_descriptor.__file__).with_name("projection.npy")
# Regularizes against degradations that are not simulated. A fraction of the mean within-pair variance.
RIDGE_FRACTION = 0.02
# The leading directions mostly separate dark blobs from light ones, and would unbalance the inverted lists.
# They are moved behind the directions whose signs select a list.
POLARITY_DIRECTION_COUNT = 3
HASH_DIRECTION_COUNT = 24


def _simulate_copy(image, rng):
    """Return a degraded copy, and the 2 x 3 affine transform from `image` to it."""
    second_rotation, first_rotation = (
        cv2.getRotationMatrix2D((0, 0), angle, 1)[:, :2] for angle in rng.uniform(0, 360, 2)
    )
    linear = second_rotation @ np.diag([1, rng.uniform(0.75, 1)]) @ first_rotation * rng.uniform(0.9, 1.8)
    size = round(1.5 * max(image.shape))
    affine = np.c_[linear, size / 2 - linear @ (np.array(image.shape[::-1]) / 2)]
    copy = cv2.warpAffine(image, affine, (size, size), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    illumination = cv2.resize(rng.uniform(0.6, 1.1, (5, 5)), (size, size), interpolation=cv2.INTER_CUBIC)
    copy = cv2.GaussianBlur(copy, (0, 0), rng.uniform(0.2, 1.3)) / 255
    copy = 255 * illumination * copy ** rng.uniform(0.6, 1.6) + rng.normal(0, rng.uniform(0, 5), copy.shape)
    Image.fromarray(copy.clip(0, 255).astype(np.uint8)).save(
        buffer := io.BytesIO(), "JPEG", quality=int(rng.integers(40, 90))
    )
    return np.array(Image.open(buffer)), affine


def _extract_feature_pairs(path, rng):
    """Return the features of corresponding patches, of shape (n, 2, features), and the keypoint count."""
    image = resize_to_reference(next(decode(path)))
    copy, affine = _simulate_copy(image, rng)
    keypoints, patches = extract_patches(
        image, MAX_REFERENCE_KEYPOINTS, REFERENCE_SCALE_EXPONENT, include_secondary_orientations=False
    )
    copy_keypoints, copy_patches = extract_patches(copy, 1500, 1.0, include_secondary_orientations=True)
    if not (len(keypoints) and len(copy_keypoints)):
        return np.empty((0, 2, PATCH_FEATURE_COUNT), np.float32), len(keypoints)
    # The expected keypoints of the copy. Centers and directions are complex numbers.
    linear = affine[:, :2]
    centers = ((keypoints[:, :2] - 0.5) @ linear.T + affine[:, 2] + 0.5) @ [1, 1j]
    scales = keypoints[:, 2] * np.linalg.det(linear) ** 0.5
    directions = np.c_[np.cos(keypoints[:, 3]), np.sin(keypoints[:, 3])] @ np.linalg.inv(linear) @ [1, 1j]
    position_errors = np.abs(centers[:, None] - copy_keypoints[:, :2] @ [1, 1j]) / scales[:, None]
    indices, copy_indices = np.nonzero(position_errors < 0.8)
    angle_errors = np.angle(np.exp(1j * copy_keypoints[copy_indices, 3]) / directions[indices])
    log_scale_errors = np.log(copy_keypoints[copy_indices, 2] / scales[indices])
    inlier_mask = (np.abs(log_scale_errors) < 0.2) & (np.abs(angle_errors) < 0.3)
    pairs = np.empty((inlier_mask.sum(), 2, PATCH_FEATURE_COUNT), np.float32)
    for pair, index, copy_index in zip(pairs, indices[inlier_mask], copy_indices[inlier_mask], strict=True):
        compute_patch_features(patches[index], pair[0])
        compute_patch_features(copy_patches[copy_index], pair[1])
    return pairs[:, :, :-1], len(keypoints)


def _fit_projection(pairs):
    """Return the projection, scaled to unit within-pair variance, and the sorted variance ratios."""
    between, within = np.cov(pairs[:, 0].T), np.cov((pairs[:, 0] - pairs[:, 1]).T) / 2
    within += RIDGE_FRACTION * np.trace(within) / len(within) * np.eye(len(within))
    whitening = np.linalg.inv(np.linalg.cholesky(within)).T
    variance_ratios, eigenvectors = np.linalg.eigh(whitening.T @ between @ whitening)
    projection = whitening @ eigenvectors[:, ::-1][:, :DESCRIPTOR_BITS]
    start, stop = POLARITY_DIRECTION_COUNT, POLARITY_DIRECTION_COUNT + HASH_DIRECTION_COUNT
    return projection[:, np.r_[start:stop, :start, stop:DESCRIPTOR_BITS]], variance_ratios[::-1]


def main():
    """Fit the projection and save it."""
    parser = create_parser(__doc__)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--count", type=int, default=600, help="number of training images")
    parser.add_argument("--out", type=Path, default=PROJECTION_PATH, help="default: the shipped weights")
    args, rng = parser.parse_args(), np.random.default_rng(1)
    paths = list_image_paths(args.image_directory)
    samples = [
        _extract_feature_pairs(paths[index], rng) for index in rng.permutation(len(paths))[: args.count]
    ]
    pairs = np.concatenate([image_pairs for image_pairs, _ in samples if len(image_pairs)])
    projection, variance_ratios = _fit_projection(pairs)
    medians = np.median(pairs[:, 0] @ projection, 0)
    np.save(args.out, np.r_[projection, -medians[None]].astype(np.float16))
    flip_rates = ((pairs[:, 0] @ projection < medians) != (pairs[:, 1] @ projection < medians)).mean(0)
    print(
        f"{len(pairs):,} pairs; keypoint repeatability {len(pairs) / sum(count for _, count in samples):.1%}"
    )
    print("signal-to-noise ratio of every 8th direction:", *variance_ratios[:DESCRIPTOR_BITS:8].round(1))
    print("bit flip rate per 16 bits:", *flip_rates.reshape(-1, 16).mean(1).round(3))


if __name__ == "__main__":
    main()
