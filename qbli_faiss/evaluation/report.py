"""Presentation of an evaluation as table rows and as a self-contained HTML report."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import cycle
from pathlib import PurePath

from qbli_faiss.collection import Collection
from qbli_faiss.evaluation.measuring import Evaluation, Miss
from qbli_faiss.evaluation.metrics import RetrievalMetrics
from qbli_faiss.reporting.rendering import encode_data_url, load_preview_url, load_template

# Column label: format specification, in the field order of RetrievalMetrics.
_COLUMN_FORMATS = {
    "method": "",
    "class": "",
    "queries": ",",
    "top-1": ".1f",
    "top-10": ".1f",
    "MRR": ".3f",
    "precision": ".1f",
    "recall": ".1f",
    "false matches": ".1f",
    "ms": ".1f",
    "exact": ",",
    "exact %": ".1f",
    "95% low": ".1f",
    "95% high": ".1f",
    "wrong matches": ".1f",
    "micro AP": ".1f",
}
TABLE_HEADER = tuple(_COLUMN_FORMATS)
# The same columns, in tables that fit an 80-column terminal.
NARROW_TABLE_HEADERS = (
    ("method", "class", "queries", "top-1", "top-10", "MRR", "ms"),
    ("method", "class", "precision", "recall", "false matches", "wrong matches"),
    ("method", "class", "exact", "exact %", "95% low", "95% high", "micro AP"),
)
# Six colors of the Okabe-Ito palette, and gray.
_METHOD_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6b7280")
_MAX_MISSES_PER_METHOD = 24


@dataclass(frozen=True)
class _BarChart:
    title: str
    bar_values: dict[tuple[str, str], float]  # Keyed by (query class, method).
    axis_maximum: float


@dataclass(frozen=True)
class _Figure:
    image_url: str | None
    alt_text: str
    caption: str


def format_table_row(metrics: RetrievalMetrics) -> list[str]:
    """Return one cell per column of `TABLE_HEADER`. An undefined metric gives an empty cell."""
    return [
        "" if value is None else format(value, format_spec)
        for value, format_spec in zip(astuple(metrics), _COLUMN_FORMATS.values(), strict=True)
    ]


def render_evaluation_report(evaluation: Evaluation, collection: Collection) -> str:
    """Return an HTML document with charts, the metrics table, and misses with previews from `collection`."""
    rows = evaluation.figures
    methods = list(dict.fromkeys(row.method for row in rows))
    miss_figures = {}
    for method in methods:
        misses = [miss for miss in evaluation.misses if miss.method == method][:_MAX_MISSES_PER_METHOD]
        miss_figures[method] = [_build_miss_figures(miss, collection) for miss in misses]
    return load_template("evaluation_report.html").render(
        evaluation=evaluation,
        methods=methods,
        kinds=list(dict.fromkeys(row.kind for row in rows)),
        method_colors=dict(zip(methods, cycle(_METHOD_COLORS), strict=False)),
        charts=_build_charts(rows),
        table_header=TABLE_HEADER,
        table_rows=map(format_table_row, rows),
        miss_figures=miss_figures,
    )


def _build_charts(rows: Sequence[RetrievalMetrics]) -> list[_BarChart]:
    accuracies = {(row.kind, row.method): row.top_1 for row in rows if row.top_1 is not None}
    cpu_times = {(row.kind, row.method): row.median_ms for row in rows}
    return [
        _BarChart("Top-1, %", accuracies, 100),
        _BarChart("Median CPU time, ms", cpu_times, max([*cpu_times.values(), 0.01])),
    ]


def _build_miss_figures(miss: Miss, collection: Collection) -> list[_Figure]:
    entries = [("original", entry_id) for entry_id in miss.query.original_ids[:1]]
    if miss.wrong_hit:
        entries.append(("wrong match" if miss.wrong_hit.match else "first hit", miss.wrong_hit.id))
    return [
        _Figure(encode_data_url(miss.preview), miss.query.name, miss.query.kind),
        *(
            _Figure(load_preview_url(collection, entry_id), entry_id, f"{role}: {PurePath(entry_id).name}")
            for role, entry_id in entries
        ),
    ]
