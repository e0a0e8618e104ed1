"""Requests that run on a shard's store, and the protocol that delivers them to remote shards.

Every request is an instance of a frozen, module-level dataclass, so that standard pickle can serialize it.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from qbli_faiss.sharding.manifest import ShardManifest, verify_routing
from qbli_faiss.sharding.shard_store import ShardStore
from qbli_faiss.storage.columns.base import Column
from qbli_faiss.storage.local_store import ItemsRequest, LocalStore, StoreRequest
from qbli_faiss.storage.serialization import ExtractorVersions

type ShardRequest[Result] = Callable[[ShardStore], Result]


@dataclass(frozen=True)
class CreateStoreRequest:
    """Create an empty store."""

    settings: dict[str, Any]
    columns: Sequence[Column]
    extractor_versions: ExtractorVersions

    def __call__(self, path: Path) -> None:
        """Create the store at `path`."""
        LocalStore.create(path, self.settings, self.columns, self.extractor_versions)


@dataclass(frozen=True)
class BroadcastRequest[Result]:
    """A request of `Storage.map_shards`. It reads the result of the rebuild `committed_id`, if any."""

    request: StoreRequest[Result]
    committed_id: str | None

    def __call__(self, store: ShardStore) -> Result:
        """Run the request without a progress callback: the caller reports progress per shard."""
        return self.request(store.get_view(self.committed_id), None)


@dataclass(frozen=True)
class PartitionRequest[Item, Result]:
    """A request of `Storage.map_partitions`, with the items that belong to one shard."""

    request: ItemsRequest[Item, Result]
    items: list[Item]
    shard_index: int
    shard_count: int

    def __call__(self, store: LocalStore) -> Result:
        """Run the request on `items`."""
        store.read(lambda snapshot: verify_routing(snapshot, self.shard_index, self.shard_count))
        return self.request(store, self.items)


@dataclass(frozen=True)
class UserCallback[Argument, Result]:
    """Marks a user's function inside a request. It is serialized by value, so it can be a lambda."""

    function: Callable[[Argument], Result]

    def __call__(self, argument: Argument) -> Result:
        """Call the user's function."""
        return self.function(argument)


class ShardExecutor(Protocol):
    """Runs requests on shards that other processes host. `key` is the collection's `ShardManifest.key`."""

    def create_shards(self, key: str, shard_count: int, request: CreateStoreRequest) -> None:
        """Assign the shards of a new collection to workers, and run `request` on each shard's path."""

    def lock_collection(self, key: str) -> AbstractContextManager[None]:
        """Wait for a lock that all clients share. It expires if its holder stops responding."""

    def run_requests[Result](
        self,
        manifest: ShardManifest,
        requests: Mapping[int, ShardRequest[Result]],
        *,
        retry_timeout: float,
        response_timeout: float | None,
    ) -> dict[int, Result | Exception]:
        """Run one request per shard index. A request can run more than once.

        Args:
            manifest: Identifies the collection.
            requests: Requests by shard index.
            retry_timeout: Seconds during which an unreachable shard is retried.
            response_timeout: Seconds to wait for a worker's response, or None to wait while it is responsive.

        Returns:
            Each shard's result or exception. The exception for an unreachable shard is a `ShardError`.

        Raises:
            DamageError: A worker has a shard that `manifest` omits.
        """
