"""Search results."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Any, Literal, overload

from qbli_faiss.models.entry import Metadata

Corners = tuple[tuple[float, float], ...]
DifferenceKind = Literal["color", "content"]


class Verdict(StrEnum):
    """How an entry relates to a picture. `SAME` and `EDITED` are matches."""

    SAME = "same"
    """A copy, which differs only in geometry, framing, tone, blur, noise, a color cast or loss of color."""
    EDITED = "edited"
    """Made from the entry, with content added, covered or recolored."""
    VARIANT = "variant"
    """A different item that shares a template, scene or design with the entry."""
    POSSIBLE = "possible"
    """The evidence is too weak to decide, so a person should look."""
    DIFFERENT = "different"
    """Unrelated: the hit only fills the list."""

    @property
    def is_match(self) -> bool:
        """Whether the picture was made from the entry."""
        return self in (Verdict.SAME, Verdict.EDITED)


@dataclass(frozen=True, slots=True)
class Difference:
    """An area in which a picture differs from an entry.

    Attributes:
        kind: "color" or "content".
        region: Left, top, right and bottom, in 0..1 of the entry.
    """

    kind: DifferenceKind
    region: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class ImageComparison:
    """The result of `compare_images`. The fields are those of a `Hit` whose query is the second image."""

    verdict: Verdict
    score: float
    corners: Corners | None = None
    differences: tuple[Difference, ...] = ()
    region: tuple[float, ...] | None = None
    orientation: int | None = None
    negative: bool | None = None

    @property
    def match(self) -> bool:
        """Whether the verdict is `same` or `edited`."""
        return self.verdict.is_match

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that the CLI and the service output."""
        return {"match": self.match, **asdict(self)}


@dataclass(frozen=True, slots=True)
class Hit:
    """A candidate original. The fields from `score` on are None for a hit that was not verified.

    Attributes:
        id: The entry's id.
        metadata: The entry's metadata.
        source: The entry's source path.
        distance: The distance between the descriptors of the query and the entry.
        page: The query's page number, from 1.
        picture: The index in `SearchResult.pictures`.
        score: In 0..1. A match has at least 0.5.
        match: Whether the entry is classified as the original.
        corners: The original's top left, top right, bottom right and bottom left, in query page pixels.
        region: The part of the original that `corners` outline: left, top, right and bottom, in 0..1.
        orientation: The Exif orientation, 1..8, that makes the copy upright.
        negative: Whether the copy's intensities are inverted.
        verdict: How the entry relates to the picture. `match` is true for `same` and `edited`.
        differences: Where the picture differs from the entry, for the verdicts `edited` and `variant`.
    """

    id: str
    metadata: Metadata
    source: str | None = None
    distance: float | None = None
    page: int | None = None
    picture: int | None = None
    score: float | None = None
    match: bool | None = None
    corners: Corners | None = None
    region: tuple[float, ...] | None = None
    orientation: int | None = None
    negative: bool | None = None
    verdict: Verdict | None = None
    differences: tuple[Difference, ...] = ()


@dataclass(frozen=True, slots=True)
class SeenPicture:
    """A picture detected in the query.

    Attributes:
        page: The query's page number, from 1.
        corners: Its outline, in query page pixels.
        found: Whether an entry matches. None under a ranking method.
        ambiguous: Whether several distinct entries match, as the picture lacks what tells them apart.
    """

    page: int
    corners: Corners
    found: bool | None
    ambiguous: bool = False


def _serialize_fields(value: Hit | SeenPicture) -> dict[str, Any]:
    values = {field.name: getattr(value, field.name) for field in fields(value)}
    return (
        values | {"differences": list(map(asdict, value.differences))} if isinstance(value, Hit) else values
    )


@dataclass(frozen=True)
class SearchResult(Sequence[Hit]):
    """A sequence of hits, best first.

    Attributes:
        hits: Up to k hits for each picture.
        pictures: The pictures detected in the query, in reading order.
        missing_shards: The indexes of the unreachable shards. Empty without `allow_partial`.
        truncated: Whether the timeout or a limit left part of the query unexamined.
    """

    hits: tuple[Hit, ...]
    pictures: tuple[SeenPicture, ...] = ()
    missing_shards: tuple[int, ...] = ()
    truncated: bool = False

    def __len__(self) -> int:
        return len(self.hits)

    @overload
    def __getitem__(self, index: int) -> Hit: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Hit]: ...

    def __getitem__(self, index: int | slice) -> Hit | Sequence[Hit]:
        return self.hits[index]

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that the CLI and the service output."""
        result = {
            "hits": list(map(_serialize_fields, self.hits)),
            "pictures": list(map(_serialize_fields, self.pictures)),
            "truncated": self.truncated,
        }
        return {**result, "missing_shards": self.missing_shards} if self.missing_shards else result
