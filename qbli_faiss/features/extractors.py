"""The built-in extractors: adapters from the algorithms to `FeatureExtractor`.

The algorithms are imported lazily, so that opening a collection loads neither numba nor OpenCV.
"""

from typing import Literal, override

from qbli_faiss.features.base import DecodedPage, FeatureExtractor
from qbli_faiss.geometry.array_types import GrayscaleImage
from qbli_faiss.models.column_spec import (
    BinaryDescriptorSpec,
    BlobSpec,
    ColumnSpec,
    DenseVectorSpec,
    QuantizedVectorSpec,
)
from qbli_faiss.models.settings import KEYPOINTS, LAYOUTS, SIGNATURES, THUMBNAILS, Settings
lazy from qbli_faiss.features import thumbnail
lazy from qbli_faiss.features.global_descriptors import (
    color_moments,
    dct_layout,
    refined_histogram,
    wavelet_signature,
)
lazy from qbli_faiss.features.local_descriptors import patch_descriptor
lazy from qbli_faiss.imaging.transparency import list_renditions, reveal_content


def _resize_to_square(page: DecodedPage) -> GrayscaleImage:
    return page.picture.grey(wavelet_signature.SIGNATURE_IMAGE_SIZE, wavelet_signature.SIGNATURE_IMAGE_SIZE)


def _resize_to_thumbnail(page: DecodedPage) -> GrayscaleImage:
    return thumbnail.resize_to_thumbnail(page.compute_once(_resize_to_square))


def _render_pages(page: DecodedPage) -> list[DecodedPage]:
    """Return the page on each indexed background. The last is the one of the thumbnail."""
    return [DecodedPage(picture) for picture in list_renditions(reveal_content(page.picture))]


def _get_renditions(page: DecodedPage) -> list[DecodedPage]:
    return [page] if page.picture.alpha is None else page.compute_once(_render_pages)


def _equalize_page(page: DecodedPage) -> GrayscaleImage:
    return refined_histogram.equalize_picture(page.picture)


class SignatureExtractor(FeatureExtractor):
    """Wavelet signatures, with one index per black percentage."""

    name = SIGNATURES
    version = 1

    @override
    def get_column_spec(self, settings: Settings) -> ColumnSpec:
        index_names = tuple(f"p{percent:04.1f}".removesuffix(".0") for percent in settings.percents)
        return DenseVectorSpec(index_names, settings.shape[1], settings.metric)

    @override
    def extract_features(self, page: DecodedPage, settings: Settings) -> bytes:
        return wavelet_signature.compute_signatures(page.compute_once(_resize_to_square), settings).tobytes()


class ThumbnailExtractor(FeatureExtractor):
    """The JPEG thumbnail that verification aligns with the query."""

    name = THUMBNAILS
    version = 2
    readable_versions = (1,)  # grayscale, at half the resolution

    @override
    def get_column_spec(self, settings: Settings) -> ColumnSpec:
        return BlobSpec()

    @override
    def extract_features(self, page: DecodedPage, settings: Settings) -> bytes:
        rendition = _get_renditions(page)[-1]
        return thumbnail.encode_thumbnail(rendition.compute_once(_resize_to_square), rendition.picture)

    @override
    def is_valid_value(self, value: bytes) -> bool:
        return thumbnail.is_valid_thumbnail(value)

    @override
    def is_outdated_value(self, value: bytes) -> bool:
        return not thumbnail.has_detail(value)


class LayoutExtractor(FeatureExtractor):
    """Quantized DCT layouts of the thumbnail and of its content boxes."""

    name = LAYOUTS
    version = 1

    @override
    def get_column_spec(self, settings: Settings) -> ColumnSpec:
        return QuantizedVectorSpec(record_bytes=132)  # LAYOUT_DTYPE.itemsize, without loading numba.

    @override
    def extract_features(self, page: DecodedPage, settings: Settings) -> bytes:
        return b"".join(
            dct_layout.extract_layout_records(rendition.compute_once(_resize_to_thumbnail))
            for rendition in _get_renditions(page)
        )

    @override
    def is_valid_value(self, value: bytes) -> bool:
        return dct_layout.has_valid_records(value, thumbnail.THUMBNAIL_SIZE)


class KeypointExtractor(FeatureExtractor):
    """Hessian keypoints with binary patch descriptors."""

    name = KEYPOINTS
    version = 1

    @override
    def get_column_spec(self, settings: Settings) -> ColumnSpec:
        return BinaryDescriptorSpec()

    @override
    def extract_features(self, page: DecodedPage, settings: Settings) -> bytes:
        return patch_descriptor.merge_keypoint_records(
            [patch_descriptor.extract_keypoint_records(item.picture) for item in _get_renditions(page)]
        )


class ColorMomentsExtractor(FeatureExtractor):
    """Means and variances of the binarized color channels on a grid."""

    name = "regions"
    version = 1
    uses_color = True

    @override
    def get_column_spec(self, settings: Settings) -> ColumnSpec:
        return DenseVectorSpec((self.name,), dimension=150, metric="l2")

    @override
    def extract_features(self, page: DecodedPage, settings: Settings) -> bytes:
        return color_moments.compute_color_moments(page.picture, settings.colours).tobytes()


class RefinedHistogramExtractor(FeatureExtractor):
    """Connected-component area statistics per intensity bin, after one of three filters."""

    version = 1
    uses_color = True  # Version 1 converts the color decode, which has the resolution that it needs.

    def __init__(self, filter_name: Literal["median", "edges", "laplacian"]) -> None:
        self.name = f"histogram-{filter_name}"
        self._filter_name = filter_name

    @override
    def get_column_spec(self, settings: Settings) -> ColumnSpec:
        return DenseVectorSpec((self.name,), dimension=64, metric="l1")

    @override
    def extract_features(self, page: DecodedPage, settings: Settings) -> bytes:
        filtered_image = refined_histogram.FILTERS[self._filter_name](page.compute_once(_equalize_page))
        return refined_histogram.compute_region_moments(filtered_image).tobytes()
