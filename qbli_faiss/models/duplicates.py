"""Members of duplicate groups."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from operator import attrgetter
from typing import Any, Self

from qbli_faiss.errors import ArgumentError
from qbli_faiss.models.entry import Entry
from qbli_faiss.models.results import Difference, Verdict

OPTIONAL_VERDICTS = (Verdict.EDITED, Verdict.VARIANT, Verdict.POSSIBLE)
_get_entry_values = attrgetter(*(field.name for field in fields(Entry)))


@dataclass(frozen=True, slots=True, eq=False)
class DuplicateEntry(Entry):
    """An entry in a duplicate group. It compares equal to the plain `Entry`.

    Attributes:
        verdict: Its relation to the group's first entry, whose own verdict is `same`.
        differences: The areas in which it differs, in the coordinates of the group's first entry.
    """

    verdict: Verdict = Verdict.SAME
    differences: tuple[Difference, ...] = ()

    __hash__ = Entry.__hash__

    def __eq__(self, other: object) -> bool:
        """Compare the fields of `Entry` only."""
        return isinstance(other, Entry) and _get_entry_values(self) == _get_entry_values(other)

    @classmethod
    def from_entry(cls, entry: Entry, verdict: Verdict, differences: tuple[Difference, ...]) -> Self:
        """Return `entry` with a verdict."""
        return cls(*_get_entry_values(entry), verdict=verdict, differences=differences)  # type: ignore[misc]

    @property
    def file_size(self) -> int | None:
        """The size of the original in bytes, or None if it was not added from a file."""
        return self.fingerprint.size

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that the CLI outputs."""
        return Entry.to_json(self) | {
            "verdict": self.verdict,
            "differences": [asdict(difference) for difference in self.differences],
            "file_size": self.file_size,
        }


def parse_included_verdicts(include: Iterable[str]) -> frozenset[Verdict]:
    """Return the verdicts that `include` names.

    Raises:
        ArgumentError: `include` is not a list of values from `OPTIONAL_VERDICTS`.
    """
    if isinstance(include, str) or not isinstance(include, Iterable):
        raise ArgumentError(f"include must be a list of verdicts, not {include!r:.80}")
    names = list(include)
    for name in names:
        if name not in OPTIONAL_VERDICTS:
            raise ArgumentError(f"include accepts {', '.join(OPTIONAL_VERDICTS)}, not {name!r:.80}")
    return frozenset(map(Verdict, names))
