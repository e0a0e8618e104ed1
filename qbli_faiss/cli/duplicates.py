"""`duplicates`."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

from qbli_faiss.cli.options import (
    CollectionPathArgument,
    JsonFlag,
    WorkersOption,
    format_choices,
    parse_json_object,
)
from qbli_faiss.cli.output import print_json, print_rows, print_stderr, show_progress
from qbli_faiss.models.duplicates import OPTIONAL_VERDICTS, DuplicateEntry
lazy from qbli_faiss.collection import Collection
lazy from qbli_faiss.reporting.duplicates_report import open_duplicates_report

app = Typer()


@app.command(epilog="Example: qbli duplicates indexes/museum --report duplicates.html")
def duplicates(
    collection_path: CollectionPathArgument,
    *,
    where: Annotated[
        dict[str, Any] | None,
        Option(parser=parse_json_object, metavar="JSON", help="Compare only entries with this metadata."),
    ] = None,
    text: Annotated[
        str | None, Option(metavar="WORDS", help="Compare only entries with these words in their metadata.")
    ] = None,
    include: Annotated[
        list[str] | None,
        Option(
            metavar=format_choices(OPTIONAL_VERDICTS),
            help="Also list members with this verdict, which are not safe to delete. Repeatable.",
        ),
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the groups as a .csv or .html file.")
    ] = None,
    workers: WorkersOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List the groups of copies, best copy first. Deletes nothing."""
    group_count = 0
    with (
        Collection.open(collection_path, readonly=True) as collection,
        open_duplicates_report(report, collection) if report else nullcontext() as add_to_report,
        show_progress("Comparing") as progress,
    ):
        groups = collection.duplicates(
            where=where, text=text, include=include or (), workers=workers, progress=progress
        )
        for group_count, group in enumerate(groups, 1):
            _print_group(group_count, group, as_json)
            if add_to_report:
                add_to_report(group)
    print_stderr(f"{group_count:,} {'group' if group_count == 1 else 'groups'}")


def _print_group(number: int, group: Sequence[DuplicateEntry], as_json: bool) -> None:
    if as_json:
        print_json({"ids": [member.id for member in group], "members": [m.to_json() for m in group]})
        return
    rows = (
        (m.id, f"{m.width} x {m.height}", m.verdict if index else "best", m.file_size, m.source)
        for index, m in enumerate(group)
    )
    print_rows(("id", "pixels", "verdict", "bytes", "source"), rows, f"group {number}")
