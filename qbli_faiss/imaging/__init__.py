"""Decoding of originals and queries into upright 8-bit pages. The entry point is `decode`."""

from qbli_faiss.imaging.inputs import ImageLike, get_display_name
from qbli_faiss.imaging.limits import MAX_PAGES, MAX_PIXELS, MAX_STREAM_BYTES, MAX_TOTAL_PIXELS
lazy from qbli_faiss.imaging.decoder import compute_content_digest, copy_image_input, decode
lazy from qbli_faiss.imaging.formats import HEADER_BYTES, IMAGE_SUFFIXES, has_image_signature
lazy from qbli_faiss.imaging.picture import Picture

__all__ = [
    "HEADER_BYTES",
    "IMAGE_SUFFIXES",
    "MAX_PAGES",
    "MAX_PIXELS",
    "MAX_STREAM_BYTES",
    "MAX_TOTAL_PIXELS",
    "ImageLike",
    "Picture",
    "compute_content_digest",
    "copy_image_input",
    "decode",
    "get_display_name",
    "has_image_signature",
]
