"""A decoded page."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image


@dataclass(frozen=True)
class Picture:
    """One upright page. Its aspect ratio is that of `size`, which can differ from `image.size`."""

    image: Image.Image
    """Mode L or RGB. It may be downsampled, and its pixels may be non-square."""
    size: tuple[int, int]
    """Width and height at full resolution, in square pixels."""
    page: int
    """Page number, starting at 1."""
    color_image: Image.Image | None = None
    """From `decode_layers` only: the pixels of `image` in mode RGB or YCbCr, unless the file is grayscale."""
    alpha: Image.Image | None = None
    """From `decode_layers` only: the opacity of those pixels, if any is transparent."""
    background_level: int = 255
    """The gray level that `image` and `color_image` are composited on, if there is an `alpha`."""

    def grey(self, width: int, height: int) -> NDArray[np.uint8]:
        """Return the page in grayscale, resized to shape (height, width) regardless of aspect ratio."""
        image = self.image if self.image.mode == "L" else self.image.convert("L")
        if image.size != (width, height):
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        # The array is writable because numba compiles a second specialization for read-only arrays.
        return np.frombuffer(bytearray(image.tobytes()), np.uint8).reshape(height, width)

    def get_chroma(self, min_width: int, min_height: int) -> NDArray[np.uint8] | None:
        """Return Cb and Cr of `color_image`, of shape (height, width, 2), reduced to at least that size."""
        if (image := self.color_image) is None:
            return None
        factors = max(1, image.width // min_width), max(1, image.height // min_height)
        reduced = image.reduce(factors)
        _, *chroma = (reduced if reduced.mode == "YCbCr" else reduced.convert("YCbCr")).split()
        return np.dstack([np.asarray(plane) for plane in chroma])

    def scaled(self, longest: int) -> Image.Image:
        """Return a new image of `size` with square pixels, downscaled so that no side exceeds `longest`."""
        scale = min(1, longest / max(self.size))
        width, height = (max(1, round(length * scale)) for length in self.size)
        return self.image.resize((width, height), Image.Resampling.BILINEAR)
