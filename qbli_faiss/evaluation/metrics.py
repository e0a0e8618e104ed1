"""Retrieval metrics: ranks, precision, recall, wrong matches, and micro average precision."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from statistics import NormalDist, fmean, median


@dataclass(frozen=True)
class QueryOutcome:
    """The measurements of one method on one query.

    Attributes:
        rank: Rank of the first original, from 1, or None if no original is in the top 10.
        original_count: Number of entries that are originals of the query.
        predicted_count: Number of matches. A method that only ranks predicts its top `original_count` hits.
        true_positive_count: Number of predicted entries that are originals.
        has_false_match: Whether the query matches with its originals excluded; None if the method only ranks.
        cpu_time_ms: CPU time of the search.
        predictions: The score of each hit, higher for a better one, and whether it is an original.
    """

    rank: int | None
    original_count: int
    predicted_count: int
    true_positive_count: int
    has_false_match: bool | None
    cpu_time_ms: float
    predictions: Sequence[tuple[float, bool]] = ()

    @property
    def is_exact(self) -> bool:
        """Whether the predicted entries are the originals, and no others."""
        return self.true_positive_count == self.predicted_count == self.original_count


@dataclass(frozen=True)
class RetrievalMetrics:
    """The metrics of one method on the query class `kind`.

    Rates other than `mean_reciprocal_rank` are percentages. A metric with a zero denominator is None.
    `exact_low` and `exact_high` bound `exact` with 95% confidence.
    """

    method: str
    kind: str
    queries: int
    top_1: float | None
    top_10: float | None
    mean_reciprocal_rank: float | None
    precision: float | None
    recall: float | None
    false_matches: float | None
    median_ms: float
    exact_count: int
    exact: float
    exact_low: float
    exact_high: float
    wrong_matches: float
    micro_average_precision: float | None


def compute_metrics(method: str, kind: str, outcomes: Sequence[QueryOutcome]) -> RetrievalMetrics:
    """Aggregate one or more outcomes. The rank metrics cover only queries that have an original."""
    ranks = [outcome.rank for outcome in outcomes if outcome.original_count]
    false_matches = [outcome.has_false_match for outcome in outcomes if outcome.has_false_match is not None]
    true_positive_count = sum(outcome.true_positive_count for outcome in outcomes)
    original_count = sum(outcome.original_count for outcome in outcomes)
    exact_count = sum(outcome.is_exact for outcome in outcomes)
    exact_low, exact_high = compute_wilson_interval(exact_count, len(outcomes))
    predictions = [*outcome.predictions for outcome in outcomes]
    return RetrievalMetrics(
        method=method,
        kind=kind,
        queries=len(outcomes),
        top_1=_compute_percentage(ranks.count(1), len(ranks)),
        top_10=_compute_percentage(len(ranks) - ranks.count(None), len(ranks)),
        mean_reciprocal_rank=round(fmean(1 / rank if rank else 0 for rank in ranks), 4) if ranks else None,
        precision=_compute_percentage(
            true_positive_count, sum(outcome.predicted_count for outcome in outcomes)
        ),
        recall=_compute_percentage(true_positive_count, original_count),
        false_matches=_compute_percentage(sum(false_matches), len(false_matches)),
        median_ms=round(median(outcome.cpu_time_ms for outcome in outcomes), 2),
        exact_count=exact_count,
        exact=round(100 * exact_count / len(outcomes), 2),
        exact_low=round(exact_low, 2),
        exact_high=round(exact_high, 2),
        wrong_matches=round(100 * fmean(o.predicted_count > o.true_positive_count for o in outcomes), 2),
        micro_average_precision=(
            round(100 * compute_average_precision(predictions, original_count), 2) if original_count else None
        ),
    )


def compute_average_precision(predictions: Iterable[tuple[float, bool]], positive_count: int) -> float:
    """Return the area under the precision-recall curve of one threshold on all scores. Ties are one step."""
    area, predicted_count, true_count = 0.0, 0, 0
    for _, ties in groupby(sorted(predictions, reverse=True), itemgetter(0)):
        flags = [is_true for _, is_true in ties]
        predicted_count, true_count = predicted_count + len(flags), true_count + sum(flags)
        area += sum(flags) * true_count / predicted_count
    return area / positive_count


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return the 95% score interval of a proportion, in percent."""
    z = NormalDist().inv_cdf(0.975)
    center = success_count + z**2 / 2
    radius = z * (success_count * (1 - success_count / trial_count) + z**2 / 4) ** 0.5
    scale = 100 / (trial_count + z**2)
    return max(0, scale * (center - radius)), min(100, scale * (center + radius))


def _compute_percentage(numerator: int, denominator: int) -> float | None:
    return round(100 * numerator / denominator, 2) if denominator else None
