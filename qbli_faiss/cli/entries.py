"""`info`, `get`, `list`, `count`, `update` and `declare`."""

import json
import shlex
from itertools import islice
from typing import Annotated, Any

from typer import Argument, Option, Typer

from qbli_faiss.cli.options import (
    CollectionPathArgument,
    EntryIdArgument,
    JsonFlag,
    add_search_flags,
    parse_json_object,
)
from qbli_faiss.cli.output import print_json, print_rows, print_stderr
from qbli_faiss.models.entry import Metadata
lazy from qbli_faiss.collection import Collection

app = Typer()

MAX_TABLE_ROWS = 500  # A table is buffered until it is complete.


def _print_fields(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(fields)
    else:
        print_rows(("", ""), fields.items())


@app.command(epilog="Example: qbli info indexes/museum --json")
def info(collection_path: CollectionPathArgument, as_json: JsonFlag = False) -> None:
    """Show a collection's size and settings."""
    collection_info = Collection.open(collection_path, readonly=True).info()
    _print_fields(collection_info.to_json(), as_json)
    reasons = [f"the collection has no index for {name}" for name in collection_info.settings.missing_methods]
    if outdated_count := collection_info.outdated:
        reasons.append(f"{outdated_count:,} of {collection_info.count:,} entries have outdated features")
    if reasons:
        command = f"qbli rebuild {shlex.quote(str(collection_path))} --refresh"
        print_stderr(f"qbli: {', and '.join(reasons)}. Run `{command}`.")


@app.command(epilog="Example: qbli get indexes/museum C.12-1901")
def get(
    collection_path: CollectionPathArgument,
    id: EntryIdArgument,
    as_json: JsonFlag = False,
) -> None:
    """Show one entry."""
    _print_fields(Collection.open(collection_path, readonly=True).get(id).to_json(), as_json)


@app.command("list", epilog="Example: qbli list indexes/museum --limit 20")
@add_search_flags("list")
def list_entries(
    collection_path: CollectionPathArgument,
    *,
    limit: Annotated[int | None, Option(min=0, metavar="N", help="The maximum entry count.")] = None,
    after: Annotated[str | None, Option(metavar="ID", help="Start after this id.")] = None,
    as_json: JsonFlag = False,
    **filter_options: Any,
) -> None:
    """List the entries in order of id, one per line."""
    entries = islice(
        Collection.open(collection_path, readonly=True).list(after=after, **filter_options), limit
    )
    if as_json:
        for entry in entries:
            print_json(entry.to_json())
    while rows := [(entry.id, entry.metadata) for entry in islice(entries, MAX_TABLE_ROWS)]:
        print_rows(("id", "metadata"), rows)


@app.command(epilog="Example: qbli count indexes/museum --text vase")
@add_search_flags("list")
def count(
    collection_path: CollectionPathArgument, *, as_json: JsonFlag = False, **filter_options: Any
) -> None:
    """Print the number of entries that match a filter."""
    entry_count = Collection.open(collection_path, readonly=True).count_entries(**filter_options)
    print_json({"count": entry_count} if as_json else entry_count)


@app.command(epilog="""Example: qbli update indexes/museum C.12-1901 --metadata '{"year": 1761}' --merge""")
def update(
    collection_path: CollectionPathArgument,
    id: EntryIdArgument,
    metadata: Annotated[
        dict[str, Any], Option(parser=parse_json_object, metavar="JSON", help="The new metadata.")
    ],
    merge: Annotated[bool, Option("--merge", help="Keep the fields that are not given.")] = False,
) -> None:
    """Replace an entry's metadata, without reading its image."""
    with Collection.open(collection_path) as collection:
        old_metadata = collection.get(id).metadata
        collection.update(id, metadata, merge=merge)
        changes = _describe_changes(old_metadata, collection.get(id).metadata)
    print_stderr(f"Updated {id}: {'; '.join(changes)}" if changes else f"{id} is unchanged")


def _describe_changes(old: Metadata, new: Metadata) -> list[str]:
    old_texts, new_texts = (
        {name: json.dumps(value, ensure_ascii=False) for name, value in fields.items()}
        for fields in (old, new)
    )
    return [
        f"{name}: {old_texts.get(name, '(none)'):.200} -> {new_texts.get(name, '(removed)'):.200}"
        for name in old_texts | new_texts
        if old_texts.get(name) != new_texts.get(name)
    ]


@app.command(epilog="Example: qbli declare indexes/museum on_loan")
def declare(
    collection_path: CollectionPathArgument,
    fields: Annotated[list[str], Argument(metavar="FIELD", help="The field names.")],
) -> None:
    """Allow filters to name metadata fields that no entry has yet."""
    Collection.open(collection_path).declare(fields)
