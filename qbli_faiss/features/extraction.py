"""Decoding of an image as its extractors require, and extraction of its column values."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qbli_faiss.deadline import iter_until_deadline
from qbli_faiss.features.base import DecodedPage, FeatureExtractor
from qbli_faiss.features.registry import get_enabled_extractors
from qbli_faiss.geometry.array_types import FloatArray
from qbli_faiss.imaging import ImageLike, Picture, decode
from qbli_faiss.imaging.blank_pages import skip_blank_pages
from qbli_faiss.imaging.decoder import decode_layers
from qbli_faiss.models.settings import Settings
from qbli_faiss.opencv_threads import single_threaded_opencv

# The decoder reduces a page to no less than these sizes, in pixels.
GRAYSCALE_DECODE_SIZE = 256
COLOR_DECODE_SIZE = 384


def extract_columns(
    image: ImageLike, name: str, settings: Settings
) -> Iterator[tuple[tuple[int, int], dict[str, bytes]]]:
    """Yield the (width, height) of each page of `image`, and its values by column name.

    Raises:
        ImageError: `image` cannot be decoded. The message refers to it as `name`.
    """
    extractors = get_enabled_extractors(settings)
    uses_color = any(extractor.uses_color for extractor in extractors)
    # A separate decode keeps the grayscale columns independent of which other methods are enabled.
    color_pictures = decode(image, side=COLOR_DECODE_SIZE, colour=True, name=name) if uses_color else iter(())
    for picture in iter_until_deadline(decode_layers(image, GRAYSCALE_DECODE_SIZE, name)):
        grayscale_page, color_picture = DecodedPage(picture), next(color_pictures, None)
        color_page = DecodedPage(reduce_picture(color_picture)) if color_picture else None
        values = {}
        with single_threaded_opencv:
            for extractor in extractors:
                page = color_page if extractor.uses_color else grayscale_page
                values[extractor.name] = extractor.extract_features(page, settings) if page else b""
        yield picture.size, values


def iter_query_pictures(image: ImageLike, *, uses_color: bool) -> Iterator[Picture]:
    """Decode the non-blank pages of a query exactly as `extract_columns` does for an extractor."""
    side = COLOR_DECODE_SIZE if uses_color else GRAYSCALE_DECODE_SIZE
    pages = skip_blank_pages(iter_until_deadline(decode(image, side=side, colour=uses_color)), image)
    return map(reduce_picture, pages) if uses_color else pages


def extract_vector(extractor: FeatureExtractor, picture: Picture, settings: Settings) -> FloatArray:
    """Return the descriptor of `picture` from an extractor that has a `DenseVectorSpec`."""
    return np.frombuffer(extractor.extract_features(DecodedPage(picture), settings), np.float32).copy()


def reduce_picture(picture: Picture) -> Picture:
    """Box-filter a large picture toward `COLOR_DECODE_SIZE`, so that bilinear resizing does not alias."""
    factor_x, factor_y = (max(1, length // COLOR_DECODE_SIZE) for length in picture.image.size)
    if factor_x == factor_y == 1:
        return picture
    return replace(picture, image=picture.image.reduce((factor_x, factor_y)))
