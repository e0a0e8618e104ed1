"""The `shards.json` file, and the mapping of entry ids to shards.

The file has no checksum, so its shard count is compared with the shards. If it is too low, a further shard
exists. If it is too high, the ids that a shard stores hash to other shards.
"""

import hashlib
import json
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Self

from qbli_faiss.errors import DamageError
from qbli_faiss.sharding.records import save_record
from qbli_faiss.storage.local_store import SHARD_MANIFEST_FILE_NAME, is_store
from qbli_faiss.storage.serialization import (
    FIRST_FORMAT_VERSION,
    SHARD_MANIFEST_KEYS,
    check_format_version,
    serialize_fields,
)
from qbli_faiss.storage.snapshot import Snapshot

SHARDS_DIRECTORY = "shards"
MAX_SHARD_COUNT = 256
ROUTING_SAMPLE_ROWS = 12  # Twice the true shard count passes with a probability of 2 ** -12.

_PAGE_SUFFIX_PATTERN = re.compile(r"#page=[0-9]")


def format_shard_name(shard_index: int) -> str:
    """Return the name of a shard's directory."""
    return f"{shard_index:03}"


def get_local_shard_path(collection_directory: Path, shard_index: int) -> Path:
    """Return the directory of a shard that is not on a cluster worker."""
    return collection_directory / SHARDS_DIRECTORY / format_shard_name(shard_index)


def compute_shard_index(entry_id: str, shard_count: int) -> int:
    """Hash an entry id to a shard. The hash is part of the storage format.

    All pages of an original map to one shard, so that they change in one transaction.
    """
    original_id = _PAGE_SUFFIX_PATTERN.split(entry_id, 1)[0].encode(errors="surrogatepass")
    return int.from_bytes(hashlib.sha256(original_id).digest()[:8]) % shard_count


def verify_routing(snapshot: Snapshot, shard_index: int, shard_count: int) -> None:
    """Raise `DamageError` unless a sample of the ids in a shard hashes to `shard_index`."""
    entries = []
    with suppress(DamageError):  # A corrupt record must fail only the calls that need it.
        entries = snapshot.get_entries(list(islice(snapshot.catalog.iter_row_ids(), ROUTING_SAMPLE_ROWS)))
    for entry in entries:
        if (expected_index := compute_shard_index(entry.id, shard_count)) != shard_index:
            raise _make_shard_count_error(
                f"{SHARD_MANIFEST_FILE_NAME} records {shard_count} shards, which puts {entry.id!r:.80} "
                f"in shard {expected_index}, but it is in {snapshot.name}"
            )


def _make_shard_count_error(problem: str) -> DamageError:
    return DamageError(problem, "Restore that file from a backup, or correct its shard count.")


@dataclass(frozen=True)
class ShardManifest:
    """The only file that the directory of a sharded collection must contain.

    Attributes:
        shards: Number of shards.
        key: Name of the collection's directory on cluster workers.
    """

    shards: int
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def load(cls, collection_directory: Path) -> Self:
        """Read the manifest of a collection.

        Raises:
            DamageError: The file is not a valid manifest, or its shard count omits a local shard.
            OSError: The file cannot be read.
        """
        path = collection_directory / SHARD_MANIFEST_FILE_NAME
        try:
            record = json.loads(path.read_bytes())
            check_format_version(str(collection_directory), record["format"])
            # `index` raises ValueError for any value outside the range, whatever its type.
            shard_count = range(1, MAX_SHARD_COUNT + 1).index(record["shards"]) + 1
            manifest = cls(shards=shard_count, key=uuid.UUID(record["key"]).hex)
        except ValueError, TypeError, KeyError, AttributeError:
            raise DamageError(f"{path} is damaged", "Restore it from a backup.") from None
        if is_store(shard_path := get_local_shard_path(collection_directory, shard_count)):
            raise manifest.make_omitted_shard_error(str(shard_path))
        return manifest

    def make_omitted_shard_error(self, location: str) -> DamageError:
        """Return the error for a shard at `location` whose index is not below the shard count."""
        return _make_shard_count_error(
            f"{SHARD_MANIFEST_FILE_NAME} records {self.shards} shards, but {location} exists"
        )

    def save(self, collection_directory: Path) -> None:
        """Write the manifest atomically and durably."""
        record = serialize_fields(self, SHARD_MANIFEST_KEYS) | {"format": FIRST_FORMAT_VERSION}
        save_record(collection_directory / SHARD_MANIFEST_FILE_NAME, record)
