"""The options `min_score` and `group_by`, applied to any ranking."""

import json
from collections.abc import Callable

from qbli_faiss.models.entry import get_metadata_field
from qbli_faiss.models.results import Hit
from qbli_faiss.models.search_options import SearchOptions

MAX_GROUPED_HITS = 16_384  # examined to find k groups; one group may hold the whole collection


def select_hits(fetch_hits: Callable[[int], list[Hit]], options: SearchOptions) -> list[Hit]:
    """Return up to `options.k` hits. `fetch_hits(n)` returns the first n hits of the ranking."""
    fetch_count = options.k
    while True:
        hits = fetch_hits(fetch_count)
        if options.min_score:
            hits = [hit for hit in hits if hit.score is not None and hit.score >= options.min_score]
        if options.group_by is None:
            return hits
        groups: dict[object, Hit] = {}
        for hit in hits:
            value = get_metadata_field(hit.metadata, options.group_by)
            groups.setdefault((hit.id,) if value in (None, "") else json.dumps(value, sort_keys=True), hit)
        if len(groups) >= options.k or len(hits) < fetch_count or fetch_count >= MAX_GROUPED_HITS:
            return list(groups.values())[: options.k]
        fetch_count *= 4
