"""An entry's stored features, and hypotheses about where a query shows that entry."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from qbli_faiss.features.global_descriptors.dct_layout import LAYOUT_DTYPE
from qbli_faiss.features.local_descriptors.patch_descriptor import (
    KEYPOINT_DTYPE,
    get_reference_size,
    unpack_keypoints,
)
from qbli_faiss.features.thumbnail import (
    THUMBNAIL_SIZE,
    AlphaLayer,
    ColorImage,
    decode_alpha_layer,
    decode_color_thumbnail,
    decode_thumbnail,
    resize_to_thumbnail,
)
from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.geometry.homography import (
    Homography,
    compose_homographies,
    invert_homography,
    make_box_homography,
)
from qbli_faiss.geometry.pyramid import Pyramid, build_pyramid
from qbli_faiss.geometry.quadrilateral import Quadrilateral, project_corners
from qbli_faiss.models.entry import Entry
from qbli_faiss.models.results import Difference, Verdict
from qbli_faiss.models.settings import KEYPOINTS, LAYOUTS, THUMBNAILS
from qbli_faiss.verification.classifier import compute_score
from qbli_faiss.verification.ransac import KeypointSet


class FeatureSource(Protocol):
    """The part of a snapshot that verification reads."""

    def get_value(self, column: str, row: int, /) -> bytes:
        """Return one row's value of a column."""

    def get_entries(self, rows: Sequence[int], /) -> list[Entry]:
        """Return the entries of rows."""


class EntryFeatures:
    """The columns of one entry, decoded on first use."""

    def __init__(self, source: FeatureSource, row_id: int) -> None:
        """Read the layouts. An entry that was added as signatures has none."""
        self._source, self.row_id = source, row_id
        records = np.frombuffer(source.get_value(LAYOUTS, row_id), LAYOUT_DTYPE)
        self.layouts = records["code"].astype(np.float32)
        self.boxes = [make_box_homography(*map(float, box)) for box in records["box"].tolist()]
        """From the unit square to thumbnail pixels: the whole image first, the innermost content last."""
        self.content_mask: GrayscaleImage | None = None
        """0 where `color_image` has a background that was copied from the query, else 255."""

    def get_region(self, box_index: int) -> tuple[float, ...]:
        """Return a box as left, top, right and bottom in 0..1."""
        return tuple((project_corners(self.boxes[box_index])[::2].ravel() / THUMBNAIL_SIZE).tolist())

    @cached_property
    def thumbnail(self) -> bytes:
        """The encoded thumbnail."""
        return self._source.get_value(THUMBNAILS, self.row_id)

    @cached_property
    def pyramid(self) -> Pyramid:
        """The thumbnail's luma at `THUMBNAIL_SIZE`."""
        return build_pyramid(decode_thumbnail(self.thumbnail))

    @cached_property
    def color_image(self) -> ColorImage:
        """The thumbnail at its full resolution."""
        return decode_color_thumbnail(self.thumbnail)

    @cached_property
    def alpha_layer(self) -> AlphaLayer | None:
        """The transparency of `color_image`, or None if it is opaque."""
        return decode_alpha_layer(self.thumbnail)

    def replace_image(self, image: ColorImage, content_mask: GrayscaleImage | None = None) -> EntryFeatures:
        """Return a copy that has the opaque `image` instead of its thumbnail."""
        entry = copy.copy(self)
        entry.color_image, entry.alpha_layer, entry.content_mask = image, None, content_mask
        entry.pyramid = build_pyramid(resize_to_thumbnail(image.luma))
        return entry

    @cached_property
    def size(self) -> tuple[int, int]:
        """The width and height of the original."""
        entry = self._source.get_entries([self.row_id])[0]
        return entry.width or 1, entry.height or 1

    @cached_property
    def fidelity(self) -> tuple[bool, bool, int]:
        """Orders copies of one image: continuous tone first, then color, then the number of pixels."""
        luma, chroma = self.color_image
        midtone_fraction = np.count_nonzero((luma > 32) & (luma < 224)) / luma.size
        has_color = chroma is not None and float(np.abs(chroma - np.float32(128)).mean()) > 1
        return has_color or bool(midtone_fraction > 0.3), has_color, self.size[0] * self.size[1]

    @cached_property
    def reference_size(self) -> tuple[int, int]:
        """The width and height at which the keypoints were detected."""
        return get_reference_size(self.size)

    @cached_property
    def keypoint_set(self) -> KeypointSet:
        """The keypoints, in pixels at `reference_size`."""
        records = np.frombuffer(self._source.get_value(KEYPOINTS, self.row_id), KEYPOINT_DTYPE)
        return KeypointSet(unpack_keypoints(records["keypoint"]), records["code"].copy().view("<u4").T.copy())


class Candidate(NamedTuple):
    """The hypothesis that one box of an entry fills a region of the query."""

    entry: EntryFeatures
    box_index: int
    homography: Homography  # from the unit square to the query region
    is_negative: bool = False
    similarity: float = 0  # of the layouts, as a correlation
    inliers: FloatArray | None = None  # positions at `entry.reference_size`, if keypoints located the region
    window: Quadrilateral | None = None  # the boundary of the copy in the query, if it is not the page's

    @property
    def corners(self) -> Quadrilateral:
        """The corners of the query region."""
        return project_corners(self.homography)

    @property
    def thumbnail_to_query(self) -> Homography:
        """The map from thumbnail pixels to query pixels."""
        return compose_homographies(self.homography, invert_homography(self.entry.boxes[self.box_index]))

    def locate_box(self, box_index: int) -> Homography:
        """Return the query region of any box of the entry. Box 0 is the whole image."""
        if box_index == self.box_index:
            return self.homography
        return compose_homographies(self.thumbnail_to_query, self.entry.boxes[box_index])


class VerifiedCandidate(NamedTuple):
    """An aligned candidate with its scores. The defaults stand for a candidate that was not scored."""

    candidate: Candidate
    edge_correlation: float = -1
    logit: float = -np.inf
    features: FloatArray | None = None  # the classifier's input, for training
    verdict: Verdict | None = None  # set by content comparison
    differences: tuple[Difference, ...] = ()
    is_ambiguous: bool = False
    is_covered: bool = False  # accepted for an identical part, not by the classifier

    @property
    def row_id(self) -> int:
        """The entry's row."""
        return self.candidate.entry.row_id

    @property
    def is_match(self) -> bool:
        """Whether the classifier accepts the candidate."""
        return self.logit >= 0

    @property
    def score(self) -> float:
        """The score that users see, in 0..1."""
        return compute_score(self.logit, self.edge_correlation)

    @property
    def sort_key(self) -> tuple[float, float]:
        """Sorts the best candidate first."""
        return -self.score, -self.edge_correlation
