"""Public functions that compute wavelet signatures without a collection."""

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.imaging import ImageLike, decode
from qbli_faiss.imaging.blank_pages import decode_query_pages
from qbli_faiss.models.settings import Settings
lazy from qbli_faiss.features.global_descriptors.wavelet_signature import (
    SIGNATURE_IMAGE_SIZE,
    compute_query_signature,
    compute_signatures,
)


def signatures(
    image: ImageLike, *, wavelet: str = "coif1", levels: int = 6, step: float = 1
) -> NDArray[np.float32]:
    """Return the signatures of the first page of `image`, one per black percentage.

    The keyword arguments are those of `Collection.create`.

    >>> signatures(np.eye(256, dtype=np.uint8)).shape
    (99, 19)

    Raises:
        ArgumentError: `wavelet`, `levels` or `step` is not one of its choices.
        ImageError: `image` cannot be decoded.
    """
    settings = Settings(wavelet=wavelet, levels=levels, step=step)
    picture = next(decode(image))
    return compute_signatures(picture.grey(SIGNATURE_IMAGE_SIZE, SIGNATURE_IMAGE_SIZE), settings)


def query_signature(
    image: ImageLike, *, wavelet: str = "coif1", levels: int = 6, step: float = 1
) -> tuple[NDArray[np.float32], float]:
    """Return the signature of the first non-blank page of `image`, and its black percentage.

    The keyword arguments are those of `Collection.create`.

    >>> vector, percent = query_signature(np.tri(256, dtype=bool))
    >>> vector.shape, percent
    ((19,), 50)

    Raises:
        ArgumentError: `wavelet`, `levels` or `step` is not one of its choices.
        ImageError: `image` cannot be decoded, or every page is blank.
    """
    settings = Settings(wavelet=wavelet, levels=levels, step=step)
    picture = next(decode_query_pages(image, SIGNATURE_IMAGE_SIZE))
    return compute_query_signature(picture.grey(SIGNATURE_IMAGE_SIZE, SIGNATURE_IMAGE_SIZE), settings)
