"""`search` and `like`."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import tee
from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument, Exit, Option, Typer

from qbli_faiss.cli.options import (
    CollectionPathArgument,
    EntryIdArgument,
    JsonFlag,
    SchedulerOption,
    WorkersOption,
    add_search_flags,
)
from qbli_faiss.cli.output import format_printable, print_json, print_rows, print_stderr
from qbli_faiss.errors import ArgumentError, QbliError, SourceError
from qbli_faiss.models.results import SearchResult, Verdict
from qbli_faiss.models.search_options import DEFAULT_K, RankingArguments, SearchArguments
from qbli_faiss.reporting.labels import (
    TRUNCATION_NOTICE,
    Status,
    format_differences,
    format_skipped_count,
    format_status_counts,
    format_verdict,
    get_query_status,
)
from qbli_faiss.search.scope import VERIFYING_METHODS
from qbli_faiss.sources.base import ListedFile, SkippedFile, SourceFile, UnreadableFile
lazy from qbli_faiss.collection import Collection
lazy from qbli_faiss.reporting.search_report import open_search_report
lazy from qbli_faiss.sources.files import list_files

app = Typer()


@app.command(epilog="Example: qbli search indexes/museum inbox/ -k 5 --report answers.html")
@add_search_flags("search")
def search(
    collection_path: CollectionPathArgument,
    queries: Annotated[list[str], Argument(metavar="QUERY", help="Files, directories, or their URLs.")],
    k: Annotated[int, Option("-k", min=1, metavar="N", help="Hit count per picture in a query.")] = DEFAULT_K,
    *,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the batch as a .csv or .html file.")
    ] = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    as_json: JsonFlag = False,
    **options: Unpack[SearchArguments],
) -> None:
    """Find the originals of copies."""
    method, allow_partial = options["method"], options["allow_partial"]
    if report and (method not in VERIFYING_METHODS or allow_partial):
        raise ArgumentError(
            f"--report requires auto or keypoints, and every shard: {method=}, {allow_partial=}"
        )
    where, text, skipped_count = options["where"], options["text"], 0
    status_counts: Counter[str] = Counter()
    files, prefetched_files = tee(_list_query_files(queries))
    with (
        Collection.open(collection_path, readonly=True, scheduler=scheduler) as collection,
        open_search_report(report, collection, where=where, text=text)
        if report
        else nullcontext() as search_report,
    ):
        outcomes = collection.search_many(
            (file.path for file in prefetched_files if isinstance(file, SourceFile)),
            k,
            workers=workers,
            **options,
        )
        if (where or text) and not allow_partial and not collection.count_entries(where=where, text=text):
            print_stderr("qbli: no entry passes the filter, so no query can match")
        for file in files:
            if isinstance(file, SkippedFile):
                skipped_count += 1
                if search_report:
                    search_report.add_skipped(file.path)
                continue
            outcome = SourceError(file.error) if isinstance(file, UnreadableFile) else next(outcomes)
            status_counts[get_query_status(outcome)] += 1
            _print_outcome(file.path, outcome, as_json)
            if search_report:
                search_report.add(file.path, outcome)
    if status_counts.total() + skipped_count > 1:
        skipped_label = f"; {format_skipped_count(skipped_count)}" if skipped_count else ""
        print_stderr(format_status_counts(status_counts, "query", "queries") + skipped_label)
    raise Exit(int(Status.UNREADABLE in status_counts))


def _list_query_files(queries: Sequence[str]) -> Iterator[ListedFile]:
    for query in queries:
        is_empty = True
        for file in list_files(query, archives=False):
            is_empty &= isinstance(file, SkippedFile)
            yield file
        if is_empty:
            yield UnreadableFile(query, f"{query}: contains no images")


def _print_outcome(query: str, outcome: SearchResult | QbliError, as_json: bool) -> None:
    if isinstance(outcome, SearchResult) and outcome.missing_shards:
        print_stderr(f"qbli: {query}: partial, without shards {', '.join(map(str, outcome.missing_shards))}")
    if isinstance(outcome, SearchResult) and outcome.truncated:
        print_stderr(f"qbli: {query}: {TRUNCATION_NOTICE}")
    if isinstance(outcome, QbliError):
        print_stderr(f"qbli: {outcome}")
        if as_json:
            print_json({"query": query, "error": str(outcome)})
    elif as_json:
        print_json({"query": query} | outcome.to_json())
    elif all(picture.found is None for picture in outcome.pictures):
        rows = ((f"{hit.distance:.4g}", hit.page, hit.id, hit.metadata) for hit in outcome)
        print_rows(("distance", "page", "id", "metadata"), rows, query)
    else:
        match_labels = {True: "match", False: "no match", None: "not verified"}
        scored_rows = [
            (
                match_labels[hit.match],
                None if hit.score is None else f"{hit.score:.3f}",
                hit.page,
                hit.id,
                hit.metadata,
                format_verdict(hit, outcome),
                format_differences(hit.differences),
            )
            for hit in outcome
            if not (sys.stdout.isatty() and hit.verdict is Verdict.DIFFERENT)
        ]
        if not scored_rows and sys.stdout.isatty():
            print(f"{format_printable(query)}: no match")
            return
        print_rows(
            ("", "score", "page", "id", "metadata", "verdict", "differences"),
            scored_rows or [(match_labels[False], *[None] * 6)],
            query,
        )


@app.command(epilog="Example: qbli like indexes/museum C.12-1901 --method regions")
@add_search_flags("like")
def like(
    collection_path: CollectionPathArgument,
    id: EntryIdArgument,
    k: Annotated[int, Option("-k", min=1, metavar="N", help="Hit count.")] = DEFAULT_K,
    method: Annotated[
        str | None, Option(metavar="NAME", help="By default the first indexed ranking method.")
    ] = None,
    *,
    as_json: JsonFlag = False,
    **options: Unpack[RankingArguments],
) -> None:
    """Find the entries nearest to a stored one."""
    collection = Collection.open(collection_path, readonly=True)
    result = collection.search_like(id, k, method=method, **options)
    _print_outcome(id, result, as_json)
