"""The persisted settings of a collection, and the names of its built-in columns."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qbli_faiss.errors import ArgumentError

# Column names.
SIGNATURES, THUMBNAILS, LAYOUTS, KEYPOINTS = "signatures", "thumbnails", "layouts", "keypoints"

DEFAULT_METHODS = (KEYPOINTS,)  # The optional methods that a collection has unless they are dropped.

METRICS = ("l1", "l2")
WAVELETS = ("coif1", "db2", "db4", "sym4", "haar")
LEVELS = (3, 4, 5, 6)
STEPS = (0.5, 1, 2, 5, 10)
COLOR_COUNTS = (0, 3, 4, 5, 6, 7, 8)
MAX_FEATURE_MAGNITUDE = 1e15  # Keeps squared distances finite in float32. Real signatures are at most 64.


@dataclass(frozen=True)
class Settings:
    """The parameters that determine the columns of a collection and their values.

    Attributes:
        metric: Distance between signatures: "l1", or "l2" for the squared Euclidean distance.
        wavelet: PyWavelets name of the signature wavelet.
        levels: Number of wavelet decomposition levels.
        step: Interval between the indexed black percentages.
        methods: Enabled optional methods, as returned by `schema.validate_methods`.
        colours: Number of color clusters of the method `regions`; 0 disables clustering.
        dropped_methods: The `DEFAULT_METHODS` that were explicitly disabled, which a refresh does not add.

    Raises:
        ArgumentError: A value other than `methods` and `dropped_methods` is not one of its choices.
    """

    metric: str = "l1"
    wavelet: str = "coif1"
    levels: int = 6
    step: float = 1
    methods: tuple[str, ...] = ()
    colours: int = 6
    dropped_methods: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, choices in (
            ("metric", METRICS),
            ("wavelet", WAVELETS),
            ("levels", LEVELS),
            ("step", STEPS),
            ("colours", COLOR_COUNTS),
        ):
            argument = getattr(self, name)
            value = argument.lower() if isinstance(argument, str) else argument
            if value not in choices:
                raise ArgumentError(f"{name} must be one of {', '.join(map(str, choices))}, not {argument!r}")
            # Store the canonical value, so that 6.0 and 6 serialize identically.
            object.__setattr__(self, name, next(choice for choice in choices if choice == value))

    @cached_property
    def percents(self) -> tuple[float, ...]:
        """The black percentages that have an index, in ascending order."""
        return tuple(self.step * multiple for multiple in range(1, round(100 / self.step)))

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one page's signatures: (percentage count, signature dimension)."""
        return len(self.percents), 3 * self.levels + 1

    @property
    def missing_methods(self) -> tuple[str, ...]:
        """The `DEFAULT_METHODS` that are neither enabled nor dropped, which a refresh adds."""
        return tuple(name for name in DEFAULT_METHODS if name not in (*self.methods, *self.dropped_methods))

    def has_all_features_of(self, other: Settings) -> bool:
        """Return whether the values extracted with these settings include all that `other` requires."""
        has_same_regions = self.colours == other.colours or "regions" not in other.methods
        return (
            self.has_same_signatures(other) and has_same_regions and set(self.methods) >= set(other.methods)
        )

    def has_same_signatures(self, other: Settings) -> bool:
        """Return whether `other` produces identical signatures. The metric affects only their indexes."""
        return (self.wavelet, self.levels, self.step) == (other.wavelet, other.levels, other.step)

    def get_percent_index(self, percent: float) -> int:
        """Return the index into `percents` of the value closest to `percent`.

        Raises:
            ArgumentError: `percent` is not a number in 0..100.
        """
        if not (isinstance(percent, Real) and 0 <= float(percent) <= 100):
            raise ArgumentError(f"percent must be a number from 0 to 100, not {percent!r}")
        return min(max(round(float(percent) / self.step), 1), len(self.percents)) - 1


def validate_vectors(vectors: ArrayLike, shape: tuple[int, ...], name: str = SIGNATURES) -> NDArray[Any]:
    """Return `vectors` as an array that FAISS can search. It returns no results and no error for a NaN.

    Raises:
        ArgumentError: `vectors` is not numeric, not of `shape`, or not within `MAX_FEATURE_MAGNITUDE`.
            The message refers to it as `name`.
    """
    try:
        array = np.asarray(vectors)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} must be an array of shape {shape}: {error}") from None
    if array.dtype.kind not in "fiu":
        raise ArgumentError(f"{name} must be numbers, not {array.dtype}")
    if array.shape != shape:
        raise ArgumentError(f"{name} must have shape {shape}, not {array.shape}")
    if array.size:
        minimum, maximum = float(array.min()), float(array.max())
        if not (minimum > -MAX_FEATURE_MAGNITUDE and maximum < MAX_FEATURE_MAGNITUDE):
            raise ArgumentError(
                f"{name} must be finite and below {MAX_FEATURE_MAGNITUDE:g} in magnitude, with no NaN; "
                f"found {minimum=:g}, {maximum=:g}"
            )
    return array
