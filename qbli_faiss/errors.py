"""The exception hierarchy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qbli_faiss.models.reports import AddReport, Failure

ERROR_TYPE_HEADER = "Qbli-Error-Type"  # In an HTTP response, the name of the class to raise.


class QbliError(Exception):
    """The base class of all errors of this package."""


class ArgumentError(QbliError, ValueError):
    """An option, filter, vector, id or metadata value is invalid."""


class ImageError(QbliError):
    """An image cannot be decoded, exceeds a limit, or is blank."""


class SourceError(QbliError):
    """A directory, archive or metadata file cannot be read."""


class DeadlineError(QbliError):
    """An operation timed out or was cancelled. A search returns a `truncated` result instead."""


class CollectionError(QbliError):
    """A collection cannot be created, opened or modified."""


class DamageError(CollectionError):
    """A collection's files are missing, truncated or corrupt. `problem` omits the recovery advice."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem}. {advice}" if advice else problem)
        self.problem = problem


class ServiceError(CollectionError):
    """A service is unreachable, or refused a request. `status` is the HTTP status, if it responded."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ShardError(CollectionError):
    """A shard is unreachable."""


class UnreadPicturesError(CollectionError):
    """The originals in `failures` could not be reloaded, so the collection is unchanged."""

    def __init__(self, name: str, failures: Sequence[Failure] = ()) -> None:
        if failures:  # Unpickling passes the complete message as `name`, and no failures.
            name += (
                f" is unchanged: {len(failures):,} originals cannot be reloaded, such as "
                f"{failures[0].error}. Restore them, or pass drop_missing (--drop-missing)."
            )
        super().__init__(name)
        self.failures = tuple(failures)


class PruneRefusedError(CollectionError):
    """Pruning would remove too many entries. The additions in `report` are committed."""

    def __init__(self, message: str, report: AddReport | None = None) -> None:
        super().__init__(message)
        self.report = report


class MissingEntryError(QbliError, LookupError):
    """No entry has the given id."""

    id = ""

    @classmethod
    def for_id(cls, collection: object, id: str) -> MissingEntryError:
        """Create the error for `id` in `collection`, which is a path or a display name."""
        error = cls(f"{collection} has no entry with the id {id!r}")
        error.id = id
        return error
