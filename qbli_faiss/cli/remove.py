"""`remove`."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from typer import Argument, Option, Typer

from qbli_faiss.cli.options import CollectionPathArgument, add_search_flags
from qbli_faiss.cli.output import format_printable, print_stderr
from qbli_faiss.errors import ArgumentError
from qbli_faiss.models.entry import Entry, make_page_id
lazy from qbli_faiss.collection import Collection
lazy from qbli_faiss.ingest.mutations import parse_removal_filter
lazy from qbli_faiss.reporting.duplicate_decisions import select_removals

app = Typer()


@app.command(epilog="Example: qbli remove indexes/museum C.12-1901 C.13-1901")
@add_search_flags("list")
def remove(
    collection_path: CollectionPathArgument,
    ids: Annotated[list[str] | None, Argument(metavar="ID", help="The entries to remove.")] = None,
    *,
    duplicates: Annotated[
        str | None,
        Option(metavar="FILE", help="A CSV report of `qbli duplicates`, or the review page's decisions."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the ids instead of removing them.")] = False,
    **filter_options: Any,
) -> None:
    """Remove entries, each with its later pages, in one commit. No file is deleted."""
    has_filter = any(value is not None for value in filter_options.values())
    if bool(ids) + has_filter + (duplicates is not None) != 1:
        raise ArgumentError("give either ids, or --where or --text, or --duplicates")
    if has_filter:
        parse_removal_filter(**filter_options)
    with Collection.open(collection_path, readonly=dry_run) as collection:
        ids = (ids or []) if duplicates is None else _list_duplicate_ids(collection, duplicates)
        if not dry_run:
            count = (
                collection.remove_by_filter(**filter_options) if has_filter else collection.remove_many(ids)
            )
            print_stderr(f"{count:,} removed")
            return
        entries = collection.list(**filter_options) if has_filter else map(collection.get, ids)
        page_ids = dict.fromkeys(_iter_page_ids(collection, entries))
    for id in page_ids:
        print(f"would remove {format_printable(id)}")
    print_stderr(f"Dry run: {len(page_ids):,} would be removed")


def _list_duplicate_ids(collection: Collection, report_path: str) -> list[str]:
    selection = select_removals(collection, report_path)
    for entry in selection.retained_copies:
        print_stderr(f"qbli: kept {entry.id}: the best copy lacks some of its metadata")
    selected_ids, ids = {entry.id for entry in selection.entries}, []
    for entry in selection.entries:
        if selected_ids.issuperset(_iter_page_ids(collection, [entry])):
            ids.append(entry.id)
        else:
            print_stderr(f"qbli: kept {entry.id}: its later pages would be removed with it")
    return ids


def _iter_page_ids(collection: Collection, entries: Iterable[Entry]) -> Iterator[str]:
    for entry in entries:
        yield entry.id
        later_ids = (make_page_id(entry.id, page) for page in range(2, entry.pages + 1) if entry.page == 1)
        yield from (id for id in later_ids if id in collection and collection.get(id).page > 1)
