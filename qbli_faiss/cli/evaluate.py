"""`evaluate`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from qbli_faiss.cli.options import JsonFlag, WorkersOption
from qbli_faiss.cli.output import print_failures, print_json, print_rows, print_stderr, show_progress
from qbli_faiss.errors import SourceError
from qbli_faiss.features.registry import METHODS
lazy from qbli_faiss.collection import Collection
lazy from qbli_faiss.evaluation import degradations, measuring
lazy from qbli_faiss.evaluation.metrics import RetrievalMetrics
lazy from qbli_faiss.evaluation.report import (
    NARROW_TABLE_HEADERS,
    TABLE_HEADER,
    format_table_row,
    render_evaluation_report,
)
lazy from qbli_faiss.reporting.rendering import validate_report_path

app = Typer()


@app.command(epilog="Example: qbli evaluate indexes/museum --sample 200 --report evaluation.html")
def evaluate(
    input_directory: Annotated[Path, Argument(metavar="DIR", help="A collection, or a directory of images.")],
    method: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="May be repeated; by default every indexed method."),
    ] = None,
    classes: Annotated[
        str | None, Option(metavar="A,B", help="The degradations to simulate, such as fax,page,photo.")
    ] = None,
    sample: Annotated[int, Option(min=1, metavar="N", help="The number of originals to sample.")] = 100,
    seed: Annotated[
        int, Option(min=0, metavar="N", help="Selects the originals and their degradations.")
    ] = 1,
    answer_key: Annotated[
        Path | None,
        Option(metavar="FILE", help="Use real queries: a CSV of query, original and optionally class."),
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="Also write an HTML report.")] = None,
    workers: WorkersOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure the retrieval accuracy of each method on your own images."""
    if report:
        validate_report_path(report, (".html", ".htm"))
    methods = method or []
    degradation_kinds = [kind.strip() for kind in classes.split(",")] if classes else degradations.CORE_KINDS
    measuring.validate_names(methods, degradation_kinds)  # Indexing a directory can take minutes.
    with ExitStack() as stack:
        if Collection.exists(input_directory):
            collection = Collection.open(input_directory, readonly=True)
        else:
            temporary_directory = stack.enter_context(TemporaryDirectory())
            collection = Collection.create(temporary_directory, methods=set(METHODS) & set(methods))
            with show_progress("Adding") as progress:
                add_report = collection.add_many(input_directory, workers=workers, progress=progress)
            print_failures(add_report.failures)
            if not len(collection):
                raise SourceError(f"{input_directory}: is not a collection, and contains no images")
        with show_progress("Evaluating") as progress:
            evaluation = measuring.evaluate(
                collection,
                methods=methods,
                classes=degradation_kinds,
                sample=sample,
                seed=seed,
                answer_key=answer_key,
                workers=workers,
                progress=progress,
            )
        if report:
            report.write_text(render_evaluation_report(evaluation, collection), "utf-8", "backslashreplace")
    print_failures(evaluation.failures)
    if as_json:
        print_json(evaluation.to_json())
    else:
        print_stderr("The copies are simulated." if evaluation.simulated else f"Queries from {answer_key}.")
        _print_metrics(evaluation.figures)
        if any(row.false_matches for row in evaluation.figures):
            print_stderr(
                "A second copy of an original counts as a false match; `qbli duplicates` lists those."
            )
    raise Exit(int(bool(evaluation.failures)))


def _print_metrics(figures: Sequence[RetrievalMetrics]) -> None:
    rows = [dict(zip(TABLE_HEADER, format_table_row(metrics), strict=True)) for metrics in figures]
    for header in NARROW_TABLE_HEADERS if sys.stdout.isatty() else [TABLE_HEADER]:
        print_rows(header, map(itemgetter(*header), rows), always_print_header=True)
        if sys.stdout.isatty():
            print()
