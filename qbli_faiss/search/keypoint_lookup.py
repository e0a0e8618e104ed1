"""The keypoints of a query page and their nearest stored descriptors, computed in batches."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from qbli_faiss.features.local_descriptors.hessian_detector import X, rank_keypoints
from qbli_faiss.features.local_descriptors.patch_descriptor import (
    ANGLE,
    PATCH_SIZE,
    compute_patch_descriptors,
    extract_query_patches,
)
from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.geometry.homography import Homography, make_box_homography
from qbli_faiss.geometry.pyramid import build_pyramid
from qbli_faiss.models.settings import KEYPOINTS
from qbli_faiss.storage.protocols import SnapshotReader

SCALE_EXPONENT = 1.0  # favors coarse keypoints: most fine ones of a photo are finer than any stored keypoint
# A smaller query is enlarged, by up to this factor, to detect its finest keypoints.
MIN_PIXEL_COUNT, MAX_ENLARGEMENT = 50_000, 2.5
MAX_PIXEL_COUNT = 220_000
MIN_BILINEAR_SCALE = 0.7  # a stronger reduction would alias
# Above `BASE_ENTRY_COUNT` entries, chance neighbors displace the true one, so the count grows with the size.
NEIGHBOR_COUNT, BASE_ENTRY_COUNT, NEIGHBOR_COUNT_EXPONENT = 6, 10_000, 0.15


class KeypointNeighbors(NamedTuple):
    """Query keypoints, each with its nearest stored keypoints."""

    keypoints: FloatArray
    descriptors: FloatArray
    similarities: FloatArray
    row_ids: NDArray[np.int64]
    packed_keypoints: NDArray[np.uint32]


def search_descriptors(
    snapshot: SnapshotReader, keypoints: FloatArray, descriptors: FloatArray, k: int = NEIGHBOR_COUNT
) -> KeypointNeighbors:
    """Look up each descriptor in the keypoint index."""
    return KeypointNeighbors(
        keypoints, descriptors, *snapshot.search_binary_descriptors(KEYPOINTS, descriptors, k)
    )


def concatenate_neighbors(batches: Sequence[KeypointNeighbors]) -> KeypointNeighbors:
    """Join one or more lookups of the same depth."""
    return KeypointNeighbors(*map(np.concatenate, zip(*batches, strict=True)))


class KeypointLookup:
    """Detects once, and describes and looks up only as many keypoints as the stages ask for."""

    def __init__(
        self,
        snapshot: SnapshotReader,
        image: GrayscaleImage,
        neighbor_count: int | None = None,
        pixel_count: int | None = None,
    ) -> None:
        """Detect the keypoints of `image`, resized to `pixel_count` or else into the usual range."""
        growth = max(1, snapshot.entry_count / BASE_ENTRY_COUNT) ** NEIGHBOR_COUNT_EXPONENT
        self._snapshot, self._neighbor_count = snapshot, neighbor_count or round(NEIGHBOR_COUNT * growth)
        pixel_count = pixel_count or max(MIN_PIXEL_COUNT, min(image.size, MAX_PIXEL_COUNT))
        self._page_width = image.shape[1]
        self._scale = scale = min((pixel_count / image.size) ** 0.5, MAX_ENLARGEMENT)
        if scale != 1:
            interpolation = cv2.INTER_LINEAR if scale > MIN_BILINEAR_SCALE else cv2.INTER_AREA
            interpolation = cv2.INTER_CUBIC if scale > 1 else interpolation
            image = np.asarray(
                cv2.resize(image, None, fx=scale, fy=scale, interpolation=interpolation), np.uint8
            )
        self._pyramid = build_pyramid(image)
        self._detections = rank_keypoints(image, SCALE_EXPONENT)
        self._patch_batches: list[tuple[FloatArray, FloatArray]] = []
        self._batch_ends: list[int] = []
        self._neighbor_batches: dict[bool, list[KeypointNeighbors]] = {False: [], True: []}

    @property
    def detection_count(self) -> int:
        """The number of detections, a measure of texture."""
        return len(self._detections)

    def get_page_homography(self, *, is_mirrored: bool) -> Homography:
        """Return the map to the page from keypoint coordinates, which are pixels of it or of its mirror."""
        left = float(self._page_width * is_mirrored)
        return make_box_homography(left, 0.0, left + 1 - 2 * is_mirrored, 1.0)

    def search_neighbors(self, count: int, *, is_mirrored: bool) -> KeypointNeighbors | None:
        """Return the neighbors of at least the best `count` detections, or None if that adds none."""
        if len(detections := self._detections[max(self._batch_ends, default=0) : count]):
            keypoints, patches = extract_query_patches(self._pyramid, detections)
            keypoints[:, :ANGLE] /= self._scale
            self._patch_batches.append((keypoints, patches))
            self._batch_ends.append(count)
        batches = self._neighbor_batches[is_mirrored]
        if not (pending := self._patch_batches[len(batches) : bisect_left(self._batch_ends, count) + 1]):
            return None
        for keypoints, patches in pending:
            if is_mirrored:
                keypoints, patches = self._mirror_keypoints(keypoints, patches)
            batches.append(
                search_descriptors(
                    self._snapshot, keypoints, compute_patch_descriptors(patches), self._neighbor_count
                )
            )
        return concatenate_neighbors(batches)

    def _mirror_keypoints(self, keypoints: FloatArray, patches: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Mirroring the image reflects each orientation, which reverses the rows of its patch."""
        mirrored = keypoints.copy()
        mirrored[:, X], mirrored[:, ANGLE] = (
            self._page_width - keypoints[:, X],
            (np.pi - keypoints[:, ANGLE]) % (2 * np.pi),
        )
        return mirrored, patches.reshape(-1, PATCH_SIZE, PATCH_SIZE)[:, ::-1].reshape(patches.shape)
