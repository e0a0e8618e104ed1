"""Results of the operations that add to, check, rebuild or describe a collection."""

from dataclasses import asdict, dataclass
from typing import Any

from qbli_faiss.errors import QbliError
from qbli_faiss.models.settings import Settings


@dataclass(frozen=True, slots=True)
class Failure:
    """An input or entry that could not be processed.

    Attributes:
        name: Its id or path.
        error: The cause. Its message also names the input.
    """

    name: str
    error: QbliError

    def to_json(self) -> dict[str, str]:
        """Return the name and the error message."""
        return {"name": self.name, "error": str(self.error)}


@dataclass(frozen=True)
class AddReport:
    """The result of an ingestion. A multi-page original counts once.

    Attributes:
        added: Number of new ids.
        updated: Number of existing entries whose image, metadata, source or id changed.
        unchanged: Number of existing ids that did not change.
        passed_over: Number of files in directories and archives that are not images.
        failures: The inputs that were not added.
        finished: False if the ingestion was interrupted.
        removed: Ids of the pruned entries.
    """

    added: int = 0
    updated: int = 0
    unchanged: int = 0
    passed_over: int = 0
    failures: tuple[Failure, ...] = ()
    finished: bool = True
    removed: tuple[str, ...] = ()

    @property
    def failed(self) -> int:
        """Number of `failures`."""
        return len(self.failures)

    def to_json(self) -> dict[str, Any]:
        """Return the fields and `failed` as JSON-serializable values."""
        failures = [failure.to_json() for failure in self.failures]
        return vars(self) | {"failed": self.failed, "failures": failures}


class AddInterrupted(KeyboardInterrupt):
    """Ctrl-C during `add_many`. Everything that `report` counts is committed."""

    def __init__(self, report: AddReport) -> None:
        super().__init__()
        self.report = report


@dataclass(frozen=True)
class CheckReport:
    """The result of an integrity check. It is truthy if `ok`.

    Attributes:
        damage: Descriptions of the integrity issues that remain.
        repaired: Descriptions of those that were repaired.
        dropped: Entries that the repair removed because their originals could not be read.
    """

    damage: tuple[str, ...] = ()
    repaired: tuple[str, ...] = ()
    dropped: tuple[Failure, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether no integrity issue remains."""
        return not self.damage

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        """Return the fields and `ok` as JSON-serializable values."""
        return {
            "damage": self.damage,
            "repaired": self.repaired,
            "dropped": [failure.to_json() for failure in self.dropped],
            "ok": self.ok,
        }


@dataclass(frozen=True)
class RebuildReport:
    """The result of a rebuild.

    Attributes:
        count: Number of entries after the rebuild.
        dropped: Entries that were removed because their originals could not be read.
        refreshed: Number of outdated entries that a refresh recomputed.
        skipped: Entries that a refresh left outdated because their originals could not be read.
    """

    count: int
    dropped: tuple[Failure, ...] = ()
    refreshed: int = 0
    skipped: tuple[Failure, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values."""
        return {
            "count": self.count,
            "dropped": [failure.to_json() for failure in self.dropped],
            "refreshed": self.refreshed,
            "skipped": [failure.to_json() for failure in self.skipped],
        }


@dataclass(frozen=True)
class CollectionInfo:
    """The settings of a collection, and its statistics summed over all shards.

    Attributes:
        settings: The persisted settings.
        shards: Number of shards.
        count: Number of entries.
        segments: Number of segments.
        pending: Number of entries that are in the catalog and not yet in a segment.
        deleted: Number of deleted rows whose space has not been reclaimed.
        outdated: Number of entries with outdated features. `rebuild(refresh=True)` recomputes these, or
            all entries if `settings.missing_methods` is not empty.
        disk_bytes: Size on disk.
        format_version: Version of the storage format.
    """

    settings: Settings
    shards: int
    count: int
    segments: int
    pending: int
    deleted: int
    outdated: int
    disk_bytes: int
    format_version: int

    def to_json(self) -> dict[str, Any]:
        """Return one flat object of the statistics and the settings."""
        return {
            "count": self.count,
            **asdict(self.settings),
            "missing_methods": self.settings.missing_methods,
            "shards": self.shards,
            "segments": self.segments,
            "pending": self.pending,
            "deleted": self.deleted,
            "outdated": self.outdated,
            "disk_bytes": self.disk_bytes,
            "format_version": self.format_version,
        }
