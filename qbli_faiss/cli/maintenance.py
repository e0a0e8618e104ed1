"""`rebuild`, `check`, `backup`, `export` and `import`."""

from collections.abc import Iterator
from contextlib import contextmanager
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
    ShardCountOption,
    WorkersOption,
)
from qbli_faiss.cli.output import format_printable, print_failures, print_json, print_stderr, show_progress
from qbli_faiss.errors import UnreadPicturesError
lazy from qbli_faiss.collection import Collection

app = Typer()

DropMissingFlag = Annotated[
    bool, Option("--drop-missing", help="Remove the entries whose originals are missing or have changed.")
]
SourceRootOption = Annotated[
    str | None, Option("--relative-to", metavar="DIR", help="The current root of relative sources.")
]
OutputUrlArgument = Annotated[
    str, Argument(metavar="NEW", help="A directory or URL that does not exist yet.")
]
OutputDirectoryArgument = Annotated[
    Path, Argument(metavar="NEW", help="A directory that does not exist yet.")
]


@contextmanager
def _report_unread_originals(as_json: bool) -> Iterator[None]:
    try:
        yield
    except UnreadPicturesError as error:
        print_failures(error.failures, "cannot reload ")
        if as_json:
            print_json({"error": str(error), "missing": [failure.to_json() for failure in error.failures]})
        raise


@app.command(epilog="Example: qbli rebuild indexes/museum --metric l2")
def rebuild(
    collection_path: CollectionPathArgument,
    metric: Annotated[str | None, METRIC_OPTION] = None,
    wavelet: Annotated[str | None, WAVELET_OPTION] = None,
    levels: Annotated[int | None, LEVEL_COUNT_OPTION] = None,
    step: Annotated[float | None, STEP_OPTION] = None,
    methods: MethodsOption = None,
    drop_methods: DroppedMethodsOption = None,
    colours: Annotated[int | None, COLOR_COUNT_OPTION] = None,
    refresh: Annotated[
        bool, Option("--refresh", help="Compute outdated or missing features from the originals. Resumable.")
    ] = False,
    relative_to: SourceRootOption = None,
    drop_missing: DropMissingFlag = False,
    workers: WorkersOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compact the segments. New signature settings or methods re-extract features from the originals."""
    with (
        Collection.open(collection_path) as collection,
        _report_unread_originals(as_json),
        show_progress("Rebuilding") as progress,
    ):
        report = collection.rebuild(
            metric=metric,
            wavelet=wavelet,
            levels=levels,
            step=step,
            colours=colours,
            methods=methods or (),
            drop_methods=drop_methods or (),
            refresh=refresh,
            relative_to=relative_to,
            drop_missing=drop_missing,
            workers=workers,
            progress=progress,
        )
    print_failures(report.dropped, "dropped ")
    print_failures(report.skipped, "not refreshed: ")
    refresh_summary = f": {report.refreshed:,} refreshed, {len(report.skipped):,} still outdated"
    print_stderr(f"Rebuilt {report.count:,} entries{refresh_summary if refresh else ''}")
    if as_json:
        print_json(report.to_json())
    raise Exit(int(bool(report.skipped)))


@app.command(epilog="Example: qbli check indexes/museum --repair")
def check(
    collection_path: CollectionPathArgument,
    repair: Annotated[bool, Option("--repair", help="Recompute corrupt data from the originals.")] = False,
    relative_to: SourceRootOption = None,
    drop_missing: DropMissingFlag = False,
    workers: WorkersOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Verify every checksum and cross-reference, and list the integrity issues."""
    with (
        Collection.open(collection_path) as collection,
        _report_unread_originals(as_json),
        show_progress("Checking") as progress,
    ):
        report = collection.check(
            repair=repair,
            relative_to=relative_to,
            drop_missing=drop_missing,
            workers=workers,
            progress=progress,
        )
    print_failures(report.dropped, "dropped ")
    if as_json:
        print_json(report.to_json())
    else:
        for status, problems in (("repaired", report.repaired), ("damaged", report.damage)):
            for problem in problems:
                print(f"{status}: {format_printable(problem)}")
        print("OK" if report.ok else "Restore a backup" if repair else "Run `qbli check --repair`")
    raise Exit(int(not report.ok))


@app.command(epilog="Example: qbli backup indexes/museum releases/monday")
def backup(collection_path: CollectionPathArgument, output_directory: OutputUrlArgument) -> None:
    """Copy a collection, even one in use, and verify the copy."""
    with Collection.open(collection_path, readonly=True) as collection, show_progress("Copying") as progress:
        collection.backup(output_directory, progress=progress)
    print_stderr(f"Wrote {output_directory}")


@app.command(epilog="Example: qbli export indexes/museum museum-export")
def export(collection_path: CollectionPathArgument, output_directory: OutputUrlArgument) -> None:
    """Write the settings, entries and columns as JSON Lines and .npy files."""
    with (
        Collection.open(collection_path, readonly=True) as collection,
        show_progress("Exporting") as progress,
    ):
        collection.export(output_directory, progress=progress)
    print_stderr(f"Wrote {output_directory}")


@app.command("import", epilog="Example: qbli import museum-export indexes/museum")
def import_collection(
    export_directory: Annotated[str, Argument(metavar="EXPORT", help="The directory or URL of an export.")],
    output_directory: OutputDirectoryArgument,
    shards: ShardCountOption = None,
) -> None:
    """Create a collection from an export."""
    with show_progress("Importing") as progress:
        collection = Collection.import_from(
            export_directory, output_directory, shards=shards, progress=progress
        )
    print_stderr(f"Imported {len(collection):,} entries into {output_directory}")
