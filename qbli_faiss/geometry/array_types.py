"""Array type aliases of the image processing code."""

import numpy as np
from numpy.typing import NDArray

GrayscaleImage = NDArray[np.uint8]  # Shape (height, width).
FloatArray = NDArray[np.float32]
