"""`Collection`, the facade that the library, the CLI and the service share."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from numpy.typing import ArrayLike
from PIL import Image

from qbli_faiss.concurrency import ProgressCallback, resolve_worker_count
from qbli_faiss.errors import ArgumentError, ImageError, MissingEntryError, QbliError, SourceError
from qbli_faiss.features.registry import get_vector_specs
from qbli_faiss.imaging import ImageLike
from qbli_faiss.ingest.mutations import (
    DeclareFieldsRequest,
    RemoveByFilterRequest,
    UpdateMetadataRequest,
    parse_removal_filter,
    remove_entries,
)
from qbli_faiss.models.duplicates import DuplicateEntry, parse_included_verdicts
from qbli_faiss.models.entry import (
    Entry,
    Fetch,
    Id,
    Item,
    PathLike,
    validate_id,
    validate_ids,
    validate_metadata,
)
from qbli_faiss.models.paths import parse_local_path
from qbli_faiss.models.reports import AddReport, CheckReport, CollectionInfo, RebuildReport
from qbli_faiss.models.results import ImageComparison, SearchResult
from qbli_faiss.models.search_options import (
    DEFAULT_K,
    RankingArguments,
    SearchArguments,
    SearchOptions,
    Where,
    validate_query_batch,
)
from qbli_faiss.models.settings import DEFAULT_METHODS, LAYOUTS, THUMBNAILS, Settings
from qbli_faiss.schema import (
    build_columns,
    change_methods,
    get_extractor_versions,
    load_settings,
    require_current_extractors,
    serialize_settings,
)
from qbli_faiss.search.miss_warning import MissWarning
from qbli_faiss.search.scope import create_scope, run_search
from qbli_faiss.sharding.creation import create_storage
from qbli_faiss.sharding.sharded_store import ShardedStore, open_storage
from qbli_faiss.storage.filtering.expressions import Filter, parse_filter, validate_filter_fields
from qbli_faiss.storage.local_store import LocalStore, is_sharded, is_store
from qbli_faiss.storage.protocols import iter_entries
lazy from qbli_faiss.ingest.inputs import Inputs
lazy from qbli_faiss.ingest.originals import OriginalLoader, load_preview, load_thumbnail
lazy from qbli_faiss.ingest.pipeline import AddArguments, IngestPipeline
lazy from qbli_faiss.ingest.precomputed import add_signatures
lazy from qbli_faiss.ingest.pruning import add_and_prune
lazy from qbli_faiss.maintenance import import_export
lazy from qbli_faiss.maintenance.backup import create_backup
lazy from qbli_faiss.maintenance.check import check_storage
lazy from qbli_faiss.maintenance.info import get_collection_info
lazy from qbli_faiss.maintenance.rebuild import rebuild_storage
lazy from qbli_faiss.maintenance.reextraction import ReextractionArguments, ReextractionOptions
lazy from qbli_faiss.maintenance.transfer import stage_input_directory, stage_output_directory
lazy from qbli_faiss.search.deduplication.finder import find_duplicate_groups
lazy from qbli_faiss.search.engine import search_image, search_images
lazy from qbli_faiss.search.knn import search_like, search_signature
lazy from qbli_faiss.search.pairwise import compare_images

if TYPE_CHECKING:
    from qbli_faiss.cluster.executor import DaskShardExecutor


def _connect_to_cluster(address: str | None) -> DaskShardExecutor | None:
    if not (address := address or os.environ.get("QBLI_SCHEDULER")):
        return None
    try:
        from qbli_faiss.cluster.executor import DaskShardExecutor
    except ModuleNotFoundError as error:
        raise QbliError(f"scheduler={address!r} requires the `cluster` extra: {error}") from None
    return DaskShardExecutor(address)


class Collection:
    """An index of images that finds the originals of degraded copies. Thread-safe.

    Every modification is durable when its method returns. In all methods, `workers` is a thread count that
    defaults to the CPU count, and `progress` is called with the completed count and the total count or None.
    """

    def __init__(self, store: LocalStore | ShardedStore, cluster: DaskShardExecutor | None) -> None:
        """Use `create` or `open`."""
        self._store, self._cluster = store, cluster
        self._miss_warning = MissWarning(store)

    @classmethod
    def create(
        cls,
        path: PathLike,
        *,
        metric: str = "l1",
        wavelet: str = "coif1",
        levels: int = 6,
        step: float = 1,
        methods: Iterable[str] = (),
        drop_methods: Iterable[str] = (),
        colours: int = 6,
        fields: Iterable[str] = (),
        shards: int | None = None,
        scheduler: str | None = None,
        exist_ok: bool = False,
    ) -> Self:
        """Create a collection in a new or empty directory.

        Args:
            path: The collection's directory.
            metric: The distance between signatures: "l1", or "l2" (squared).
            wavelet: The wavelet of the signatures.
            levels: The decomposition level count. A signature has 3 * levels + 1 dimensions.
            step: The interval between signature indexes, in percent of black pixels.
            methods: The optional methods to index for, in addition to "keypoints".
            drop_methods: Methods to omit. A refresh does not add a dropped "keypoints".
            colours: The color cluster count of the method "regions"; 0 disables clustering.
            fields: Metadata fields to `declare`.
            shards: The shard count. Shards are stored in `path` or, with `scheduler`, on its workers.
            scheduler: As in `open`.
            exist_ok: Open an existing collection with its own settings, instead of raising.

        Raises:
            ArgumentError: A setting is invalid.
            CollectionError: `path` contains other files, or a collection and `exist_ok` is false.
        """
        settings = change_methods(
            Settings(metric, wavelet, levels, step, DEFAULT_METHODS, colours), methods, drop_methods
        )
        directory, cluster = parse_local_path(path), _connect_to_cluster(scheduler)
        columns, versions = build_columns(settings), get_extractor_versions(settings)
        create_storage(
            directory, serialize_settings(settings), columns, versions, shards, cluster, exist_ok=exist_ok
        )
        collection = cls(open_storage(directory, cluster), cluster)
        collection.declare(fields)
        return collection

    @classmethod
    def import_from(
        cls,
        export: PathLike,
        path: PathLike,
        *,
        shards: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> Self:
        """Create a collection in the new directory `path` from the directory or URL `export`."""
        destination = parse_local_path(path)
        with stage_input_directory(export) as source:
            import_export.import_collection(source, destination, shards, progress)
        return cls.open(path)

    @classmethod
    def open(cls, path: PathLike, *, readonly: bool = False, scheduler: str | None = None) -> Self:
        """Open an existing collection.

        Args:
            path: The collection's directory.
            readonly: Write nothing to `path`, which may be on read-only storage.
            scheduler: The address of a Dask scheduler. Defaults to the environment variable QBLI_SCHEDULER.

        Raises:
            CollectionError: `path` is not a readable collection.
        """
        directory, cluster = parse_local_path(path), _connect_to_cluster(scheduler)
        return cls(open_storage(directory, cluster, readonly=readonly), cluster)

    @staticmethod
    def exists(path: PathLike) -> bool:
        """Return whether the directory `path` contains a collection."""
        return is_store(Path(path)) or is_sharded(Path(path))

    def close(self) -> None:
        """Release the files and the cluster connection. No unsaved state exists."""
        self._store.close()
        if self._cluster:
            self._cluster.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Collection.open({str(self.path)!r})"

    def __len__(self) -> int:
        return self._store.read(lambda snapshot: snapshot.entry_count)

    def __contains__(self, id: object) -> bool:
        try:
            return self._store.read(methodcaller("get_row_id", validate_id(id))) is not None
        except ArgumentError:
            return False

    def __iter__(self) -> Iterator[Entry]:
        return self.list()

    @property
    def path(self) -> Path:
        """The absolute path of the collection's directory."""
        return self._store.path

    @property
    def settings(self) -> Settings:
        """The current settings, which `rebuild` can change."""
        return self._store.read(load_settings)

    def info(self) -> CollectionInfo:
        """Return the entry count, the settings and the disk usage."""
        return get_collection_info(self._store)

    def add(
        self,
        image: ImageLike | Fetch,
        id: Id | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        version: object = None,
        relative_to: PathLike | None = None,
        replace: bool = False,
    ) -> str:
        """Add or update one image, and return its id.

        Args:
            image: A path, bytes, a binary file, a Pillow image, an array, or a function that returns one.
            id: Defaults to the absolute path, or else to the content digest.
            metadata: A JSON object that replaces the stored metadata. None keeps it.
            version: If it equals the stored version, the image is not read.
            relative_to: The directory that the default id and the source are relative to.
            replace: Allow `id` to be reassigned from another file.

        Raises:
            ImageError: The image cannot be decoded.
            ArgumentError: `id` or `metadata` is invalid.
        """
        pipeline = IngestPipeline(
            self._store, Item(id, image, metadata, version), relative_to=relative_to, replace=replace
        )
        for failure in pipeline.run(worker_count=1).failures:
            raise failure.error
        return pipeline.seen_ids.pop()

    def add_many(
        self,
        inputs: Inputs,
        *,
        prune: bool = False,
        force: bool = False,
        workers: int | None = None,
        **options: Unpack[AddArguments],
    ) -> AddReport:
        """Add files, directories, archives and items in parallel, skipping unchanged ones.

        Args:
            inputs: Paths, URLs and items, one path or URL, or a pandas, Polars or Arrow table.
            prune: Then remove the entries that are absent from their directory or archive.
            force: Allow pruning more than 10% of a source's entries.
            workers: The thread count. Ignored on a cluster.
            **options: See `AddArguments`.

        Returns:
            The counts and the failures. A failed input does not stop the others.

        Raises:
            PruneRefusedError: Pruning requires `force`.
        """
        pipeline = IngestPipeline(self._store, inputs, **options)
        run_pipeline = partial(self._run_pipeline, pipeline, workers)
        return (
            add_and_prune(self._store, pipeline, run_pipeline, whole_collection=False, force=force)
            if prune
            else run_pipeline()
        )

    def sync(
        self,
        inputs: Inputs,
        *,
        force: bool = False,
        workers: int | None = None,
        **options: Unpack[AddArguments],
    ) -> AddReport:
        """Add `inputs` as `add_many` does, then remove every entry that they do not list.

        Raises:
            PruneRefusedError: More than 10% of the entries would be removed, and `force` is false.
        """
        pipeline = IngestPipeline(self._store, inputs, **options)
        return add_and_prune(
            self._store,
            pipeline,
            partial(self._run_pipeline, pipeline, workers),
            whole_collection=True,
            force=force,
        )

    def _run_pipeline(self, pipeline: IngestPipeline, workers: int | None) -> AddReport:
        if not self._cluster:
            return pipeline.run(resolve_worker_count(workers))
        with self._cluster.open_task_executor() as (executor, thread_count):
            return pipeline.run(thread_count, executor)

    def add_signatures(
        self,
        ids: Iterable[Id],
        vectors: ArrayLike,
        metadata: Iterable[Mapping[str, Any]] | None = None,
        *,
        replace: bool = False,
    ) -> AddReport:
        """Add precomputed signatures of shape (n, *settings.shape), by default (n, 99, 19)."""
        return add_signatures(self._store, self.settings, ids, vectors, metadata, replace)

    def get(self, id: Id) -> Entry:
        """Return the entry with this id, or raise `MissingEntryError`."""
        entry = self._store.read(lambda snapshot: snapshot.find_entries([validate_id(id)])[0])
        if entry is None:
            raise MissingEntryError.for_id(self.path, str(id))
        return entry

    def list(
        self, *, where: Where | None = None, text: str | None = None, after: str | None = None
    ) -> Iterator[Entry]:
        """Yield the entries that match `where` and `text` in order of id, starting after the id `after`."""
        return iter_entries(self._store, after, self._validate_filter(where, text))

    def count_entries(self, *, where: Where | None = None, text: str | None = None) -> int:
        """Return the number of entries that match `where` and `text`."""
        if (row_filter := self._validate_filter(where, text)) is None:
            return len(self)
        return self._store.read(lambda snapshot: snapshot.apply_filter(row_filter).count_visible_rows())

    def _validate_filter(self, where: Where | None, text: str | None) -> Filter | None:
        row_filter = parse_filter(where, text)
        self._store.read(lambda snapshot: validate_filter_fields(snapshot, row_filter))
        return row_filter

    def list_fields(self) -> Sequence[str]:
        """Return the metadata fields that a filter may name, in sorted order."""
        return sorted(self._store.read(lambda snapshot: snapshot.list_fields()))

    def declare(self, fields: Iterable[str]) -> None:
        """Allow filters to name metadata fields that no entry has yet."""
        if field_names := [validate_id(name) for name in ([fields] if isinstance(fields, str) else fields)]:
            self._store.require_writable()
            self._store.map_shards(DeclareFieldsRequest(field_names))

    def update(self, id: Id, metadata: Mapping[str, Any], *, merge: bool = False) -> None:
        """Replace the metadata of an entry and its later pages; with `merge`, only the given fields."""
        id = validate_id(id)
        self._store.map_partitions(UpdateMetadataRequest(validate_metadata(metadata, id), merge), [id])

    def remove(self, id: Id) -> None:
        """Remove an entry and its later pages, or raise `MissingEntryError`."""
        self.remove_many([id])

    def remove_many(self, ids: Iterable[Id], *, missing_ok: bool = False) -> int:
        """Remove entries in one commit per shard, and return the removed count.

        Raises:
            MissingEntryError: An id is unknown and `missing_ok` is false. No entry is removed.
        """
        self._store.require_writable()
        return remove_entries(self._store, validate_ids(ids), missing_ok=missing_ok)

    def remove_by_filter(self, *, where: Where | None = None, text: str | None = None) -> int:
        """Remove the matching entries and their later pages in one commit per shard, and return the count.

        Raises:
            ArgumentError: The filter is empty or invalid. No entry is removed.
        """
        row_filter = parse_removal_filter(where, text)
        self._store.require_writable()
        self.count_entries(where=where, text=text)  # An error on any shard precedes the first commit.
        return sum(self._store.map_shards(RemoveByFilterRequest(row_filter)))

    def search(
        self, image: ImageLike, k: int = DEFAULT_K, **options: Unpack[SearchArguments]
    ) -> SearchResult:
        """Return the best `k` hits for each picture in the query.

        Args:
            image: A path, bytes, a binary file, a Pillow image or an array.
            k: The maximum hit count per picture.
            **options: See `SearchArguments`, which declares and describes each option.

        Raises:
            ArgumentError: An option is invalid, or the collection has no index for `method`.
            ImageError: `image` cannot be decoded, or is blank.
            ShardError: A shard is unreachable, and `allow_partial` is false.
        """
        result = search_image(self._store, image, create_scope(SearchOptions(k, **options)))
        return self._miss_warning.check_result(result)

    def search_many(
        self,
        images: Iterable[ImageLike],
        k: int = DEFAULT_K,
        *,
        workers: int | None = None,
        **options: Unpack[SearchArguments],
    ) -> Iterator[SearchResult | QbliError]:
        """Search in parallel, and yield in order each query's result or its read error."""
        validate_query_batch(images)
        results = search_images(
            self._store, images, create_scope(SearchOptions(k, **options)), resolve_worker_count(workers)
        )
        return (self._miss_warning.check_result(result) for result in results)

    def search_signature(
        self, vector: ArrayLike, percent: float, k: int = DEFAULT_K, **options: Unpack[RankingArguments]
    ) -> SearchResult:
        """Return the `k` entries whose signatures are nearest to `vector`.

        Args:
            vector: Shape (3 * levels + 1,).
            percent: The query's percentage of black pixels, in 0..100, which selects the index.
            k: The maximum hit count.
            **options: See `RankingArguments`.
        """
        search_options = SearchOptions(k, method="signature", **options)
        return run_search(
            self._store,
            create_scope(search_options),
            partial(search_signature, vector, percent, search_options),
        )

    def search_like(
        self, id: Id, k: int = DEFAULT_K, *, method: str | None = None, **options: Unpack[RankingArguments]
    ) -> SearchResult:
        """Return the `k` other entries that are nearest to the entry `id`.

        `method` must be a ranking method. It defaults to the first enabled one, or else to "signature".
        """
        method = method or next(iter(get_vector_specs(self.settings)), "signature")
        search_options = SearchOptions(k, method=method, **options)
        return run_search(
            self._store, create_scope(search_options), partial(search_like, validate_id(id), search_options)
        )

    def compare(self, a: ImageLike, b: ImageLike) -> ImageComparison:
        """Return `compare_images(a, b)`. It exists so that a `Client` can replace a collection."""
        return compare_images(a, b)

    def duplicates(
        self,
        *,
        where: Where | None = None,
        text: str | None = None,
        include: Iterable[str] = (),
        load: OriginalLoader | None = None,
        workers: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> Iterator[Sequence[DuplicateEntry]]:
        """Yield each group of copies, best copy first. An entry is in at most one group. Nothing is deleted.

        Args:
            where: Compare only the entries whose metadata matches this filter.
            text: Compare only the entries whose metadata has these words.
            include: Verdicts to list besides "same": "edited", "variant" or "possible". Such members are
                not safe to delete.
            load: Fetches an original that is not a file. Only similar entries are reread.
            workers: The thread count.
            progress: Receives the completed and total counts.

        Raises:
            ArgumentError: The filter or `include` is invalid.
        """
        row_filter, verdicts = self._validate_filter(where, text), parse_included_verdicts(include)
        versions = self._store.read(lambda snapshot: snapshot.extractor_versions)
        require_current_extractors(str(self.path), versions, (THUMBNAILS, LAYOUTS))
        return find_duplicate_groups(
            self._store,
            row_filter,
            verdicts,
            load=load,
            workers=resolve_worker_count(workers),
            progress=progress,
        )

    def original(self, id: Id, longest: int, *, load: OriginalLoader | None = None) -> Image.Image:
        """Reload an entry's image, downscaled to at most `longest` pixels per side.

        `load(entry)` fetches an original that is not a file.

        Raises:
            ImageError: The original cannot be decoded, or differs from the indexed content.
            SourceError: The original cannot be read.
        """
        return load_preview(self.get(id), self._store.read(lambda snapshot: snapshot.roots), load, longest)

    def preview(self, id: Id, longest: int = 512, *, load: OriginalLoader | None = None) -> Image.Image:
        """Return the `original` if it is available, or else the stored thumbnail."""
        try:
            return self.original(id, longest, load=load)
        except ImageError, SourceError:
            return self._store.read(partial(load_thumbnail, validate_id(id), longest))

    def rebuild(
        self,
        *,
        metric: str | None = None,
        wavelet: str | None = None,
        levels: int | None = None,
        step: float | None = None,
        colours: int | None = None,
        methods: Iterable[str] = (),
        drop_methods: Iterable[str] = (),
        refresh: bool = False,
        **options: Unpack[ReextractionArguments],
    ) -> RebuildReport:
        """Compact the segments, and apply the settings that are not None, to all shards or none.

        New signature settings, new `methods` or a changed extractor version require re-extraction from the
        originals, which `options` configure. `refresh` recomputes the outdated entries and the columns of
        new `methods`; an entry whose original is unavailable is then kept, and reported in `skipped`. It
        also adds "keypoints", unless `drop_methods` has named it since it was last enabled.

        Raises:
            UnreadPicturesError: An original is missing or has changed, and `drop_missing` is false.
        """
        setting_changes = {
            "metric": metric,
            "wavelet": wavelet,
            "levels": levels,
            "step": step,
            "colours": colours,
        }
        return rebuild_storage(
            self._store,
            setting_changes,
            methods,
            drop_methods,
            ReextractionOptions(**options),
            refresh=refresh,
        )

    def check(self, *, repair: bool = False, **options: Unpack[ReextractionArguments]) -> CheckReport:
        """Verify every checksum and cross-reference. `repair` recomputes the corrupt data."""
        return check_storage(self._store, repair, ReextractionOptions(**options))

    def backup(self, path: PathLike, *, progress: ProgressCallback | None = None) -> None:
        """Write a verified copy to the new directory or URL `path`. Writers block while it is copied."""
        with stage_output_directory(path) as directory:
            create_backup(self._store, directory, progress)

    def export(self, path: PathLike, *, progress: ProgressCallback | None = None) -> None:
        """Write the settings, entries and columns to a new directory or URL, as JSON Lines and .npy."""
        with stage_output_directory(path) as directory:
            import_export.export_collection(self._store, directory, progress)
