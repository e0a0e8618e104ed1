"""The protocol that every stored column implements, and its input."""

from collections.abc import Callable
from typing import Any, Protocol, cast

from qbli_faiss.models.column_spec import ColumnSpec
from qbli_faiss.models.settings import Settings
lazy from qbli_faiss.imaging import Picture


class DecodedPage:
    """A decoded page, and the intermediate results that its extractors share."""

    def __init__(self, picture: Picture) -> None:
        self.picture = picture
        self._intermediates: dict[Callable[[DecodedPage], Any], Any] = {}

    def compute_once[T](self, function: Callable[[DecodedPage], T]) -> T:
        """Return `function(self)`, memoized by `function`. Callers must not modify the result."""
        if function not in self._intermediates:
            self._intermediates[function] = function(self)
        return cast(T, self._intermediates[function])


class FeatureExtractor(Protocol):
    """Computes the value of one column for a page. Subclass it to inherit the defaults.

    One instance serves all threads. Its module must import numba and OpenCV lazily.

    Attributes:
        name: The column name, which is also the method name of an optional method.
        version: Recorded in the collection. Increment it when a change of algorithm or weights alters the
            stored values beyond rounding.
        readable_versions: Earlier versions whose values can share a column with those of `version`.
            They are outdated, and `rebuild(refresh=True)` recomputes them.
        uses_color: Whether the input is the RGB decode of the page instead of the grayscale decode.
    """

    name: str
    version: int
    readable_versions: tuple[int, ...] = ()
    uses_color: bool = False

    def get_column_spec(self, settings: Settings) -> ColumnSpec:
        """Return the type of the column under `settings`."""
        ...

    def extract_features(self, page: DecodedPage, settings: Settings) -> bytes:
        """Return the column value of `page`, encoded as the column spec requires."""
        ...

    def is_valid_value(self, value: bytes) -> bool:
        """Return whether a non-empty imported value is usable, beyond the checks that its spec implies."""
        return True

    def is_outdated_value(self, value: bytes) -> bool:
        """Return whether a valid, non-empty value is of one of `readable_versions`."""
        return False
