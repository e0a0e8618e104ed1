"""`create` and `add`."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from qbli_faiss.cli.options import (
    COLOR_COUNT_OPTION,
    LEVEL_COUNT_OPTION,
    METRIC_OPTION,
    STEP_OPTION,
    WAVELET_OPTION,
    CollectionPathArgument,
    DroppedMethodsOption,
    JsonFlag,
    MethodsOption,
    SchedulerOption,
    ShardCountOption,
    WorkersOption,
)
from qbli_faiss.cli.output import format_printable, print_failures, print_json, print_stderr, show_progress
from qbli_faiss.errors import PruneRefusedError
from qbli_faiss.models.reports import AddInterrupted, Failure
lazy from qbli_faiss.collection import Collection
lazy from qbli_faiss.maintenance.discarding import discard_empty_collection

app = Typer()


@app.command(epilog="Example: qbli create indexes/museum --metric l2 --step 2")
def create(
    collection_path: CollectionPathArgument,
    metric: Annotated[str, METRIC_OPTION] = "l1",
    wavelet: Annotated[str, WAVELET_OPTION] = "coif1",
    levels: Annotated[int, LEVEL_COUNT_OPTION] = 6,
    step: Annotated[float, STEP_OPTION] = 1,
    methods: MethodsOption = None,
    drop_methods: DroppedMethodsOption = None,
    colours: Annotated[int, COLOR_COUNT_OPTION] = 6,
    shards: ShardCountOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Create an empty collection. `add` creates one with the default settings."""
    Collection.create(
        collection_path,
        metric=metric,
        wavelet=wavelet,
        levels=levels,
        step=step,
        methods=methods or (),
        drop_methods=drop_methods or (),
        colours=colours,
        shards=shards,
        scheduler=scheduler,
    ).close()
    print_stderr(f"Created {collection_path}")


@app.command(epilog="Example: qbli add indexes/museum scans/ more.zip --metadata objects.csv --relative-to .")
def add(
    collection_path: CollectionPathArgument,
    sources: Annotated[
        list[str],
        Argument(metavar="SOURCE", help="Files, directories, zip or tar archives, or their URLs."),
    ],
    metadata: Annotated[
        str | None,
        Option(metavar="FILE", help="CSV, JSON Lines, .xlsx or Parquet, with a path and an optional id."),
    ] = None,
    path_column: Annotated[
        str | None, Option(metavar="NAME", help="The metadata file's column of paths; by default `path`.")
    ] = None,
    id_column: Annotated[
        str | None, Option(metavar="NAME", help="Its column of ids; by default `id`, if there is one.")
    ] = None,
    relative_to: Annotated[
        str | None, Option(metavar="DIR", help="Make ids and sources relative to this directory.")
    ] = None,
    replace: Annotated[bool, Option("--replace", help="Allow reassigning an id to another file.")] = False,
    prune: Annotated[
        bool, Option("--prune", help="Remove the entries that are absent from the sources.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Allow pruning over 10% of a source's entries.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Report the changes without applying them.")] = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Add images, skipping unchanged ones."""
    with (
        _open_or_create(collection_path, scheduler, dry_run) as collection,
        show_progress("Adding") as progress,
    ):
        try:
            report = collection.add_many(
                sources,
                metadata_file=metadata,
                relative_to=relative_to,
                path_column=path_column,
                id_column=id_column,
                replace=replace,
                prune=prune,
                force=force,
                dry_run=dry_run,
                workers=workers,
                progress=progress,
            )
        except AddInterrupted as interrupt:
            report = interrupt.report
        except PruneRefusedError as error:
            assert error.report
            report = dataclasses.replace(
                error.report, failures=(*error.report.failures, Failure(str(collection_path), error))
            )
    print_failures(report.failures)
    if not report.finished:
        print_stderr("qbli: interrupted. Run the same command again to resume.")
    if as_json:
        print_json(report.to_json())
    else:
        for id in report.removed:
            print(f"{'would remove' if dry_run else 'removed'} {format_printable(id)}")
        print(
            f"{'Dry run: ' * dry_run}{report.added:,} added, {report.updated:,} updated, "
            f"{report.unchanged:,} unchanged, {len(report.removed):,} removed, "
            f"{report.failed:,} failed, {report.passed_over:,} skipped as non-images"
        )
    raise Exit(1 if report.failures or not report.finished else 0)


@contextmanager
def _open_or_create(path: Path, scheduler: str | None, readonly: bool) -> Iterator[Collection]:
    """A new collection may be a typo, so it is announced, and deleted again if it stays empty."""
    if readonly or Collection.exists(path):
        with Collection.open(path, readonly=readonly, scheduler=scheduler) as collection:
            yield collection
        return
    new_directories = [directory for directory in (path, *path.parents) if not os.path.lexists(directory)]
    with Collection.create(path, scheduler=scheduler, exist_ok=True) as collection:
        print_stderr(f"Creating a new collection in {collection.path}")
        try:
            yield collection
        finally:
            if discard_empty_collection(collection.path):
                with suppress(OSError):
                    for directory in new_directories:
                        directory.rmdir()
                print_stderr("qbli: nothing was added, so no collection was created")
