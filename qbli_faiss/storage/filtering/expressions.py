"""Parsing of the `where` and `text` arguments, and their evaluation against the inverted index."""

import difflib
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Integral, Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from qbli_faiss.errors import ArgumentError
from qbli_faiss.models.search_options import Where
from qbli_faiss.storage.catalog import Catalog
from qbli_faiss.storage.filtering.formatted_numbers import iter_formatted_numbers
from qbli_faiss.storage.filtering.inverted_index import (
    compute_prefix_upper_bound,
    find_rows_in_term_range,
    iter_known_fields,
)
from qbli_faiss.storage.filtering.term_encoding import (
    CONSTANT_TAG,
    MAX_ORDERED_TEXT_BYTES,
    NUMBER_TAG,
    TEXT_TAG,
    Scalar,
    encode_field_prefix,
    encode_field_term,
    encode_word_term,
    parse_number,
    tokenize_text,
)

if TYPE_CHECKING:
    from qbli_faiss.storage.protocols import SnapshotReader

RANGE_OPERATORS = ("$gt", "$gte", "$lt", "$lte")
COMPARISON_OPERATORS = ("$eq", "$ne", "$in", "$nin", "$exists", *RANGE_OPERATORS)
LOGICAL_OPERATORS = ("$and", "$or", "$not")
MAX_NESTING_DEPTH, MAX_CONDITION_COUNT, MAX_OPERAND_COUNT = 32, 1000, 1_000_000
# Up to this many numbers of an equality test, looking up their spellings replaces a scan of the field.
MAX_LOOKUP_NUMBERS = 1000
MAX_REPORTED_VALUES = 3

type TermRange = tuple[bytes, bytes]  # inclusive start, exclusive stop


@dataclass(frozen=True)
class Condition:
    """Matches the entries that have a term in any of `term_ranges` or, if `negated`, in none.

    Attributes:
        field: The dotted field name, or None for a full-text word.
        term_ranges: None for any value of `field`, or of a field nested in it.
        numbers: The numeric operands of an equality test, or None for a range or a long list.
    """

    field: str | None
    term_ranges: tuple[TermRange, ...] | None
    negated: bool = False
    numbers: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Filter:
    """The conjunction or disjunction of `clauses` or, if `negated`, its complement."""

    clauses: tuple[Filter | Condition, ...]
    is_conjunction: bool = True
    negated: bool = False

    @property
    def has_empty_clause(self) -> bool:
        """Whether a part of the expression has no condition, and so matches every entry or none."""
        return not self.clauses or any(isinstance(c, Filter) and c.has_empty_clause for c in self.clauses)

    def iter_conditions(self) -> Iterator[Condition]:
        """Yield the leaves of the expression tree."""
        for clause in self.clauses:
            yield from clause.iter_conditions() if isinstance(clause, Filter) else (clause,)


def parse_filter(where: Where | None, text: str | None) -> Filter | None:
    """Return the conjunction of `where` and every word of `text`, or None if both are empty.

    Raises:
        ArgumentError: `where` or `text` is malformed or exceeds a size limit.
    """
    if not isinstance(text, str | None):
        raise ArgumentError(f"text must be a string, not {text!r:.60}")
    words = dict.fromkeys(tokenize_text(text or ""))
    if text and text.strip() and not words:
        raise ArgumentError(f"text must contain a letter or digit, not only {text!r:.60}")
    where_clauses = () if where is None else _parse_object(where, "", 0).clauses
    word_clauses = (Condition(None, (_get_prefix_range(encode_word_term(word)),)) for word in words)
    row_filter = Filter((*where_clauses, *word_clauses))
    if (condition_count := sum(1 for _ in row_filter.iter_conditions())) > MAX_CONDITION_COUNT:
        raise ArgumentError(
            f"where and text have {condition_count:,} conditions and words, above the limit of "
            f"{MAX_CONDITION_COUNT:,}; use $in for a list of values"
        )
    return row_filter if row_filter.clauses else None


def validate_filter_fields(
    snapshot: SnapshotReader, row_filter: Filter | None, *extra_fields: str | None
) -> None:
    """Check the field names in `row_filter` and `extra_fields`, to catch typos. None is ignored.

    Raises:
        ArgumentError: A field was never declared and has never occurred in an entry.
    """
    conditions = row_filter.iter_conditions() if row_filter else ()
    referenced_fields = dict.fromkeys((*extra_fields, *(condition.field for condition in conditions)))
    fields = [field for field in referenced_fields if field is not None]
    for field, is_known in zip(fields, snapshot.has_fields(fields) if fields else (), strict=True):
        if not is_known:
            known_fields = {name.casefold(): name for name in snapshot.list_fields()}
            if suggestions := difflib.get_close_matches(field.casefold()[:100], known_fields, 1):
                hint = f"Did you mean {known_fields[suggestions[0]]!r}?"
            else:
                hint = "Declare it to use it before an entry has it."
            raise ArgumentError(f"no entry has ever had the field {field!r:.100}. {hint}")


def evaluate_filter(
    catalog: Catalog, row_filter: Filter | Condition, row_ids: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Return the mask of the `row_ids` that match `row_filter`.

    Args:
        catalog: The catalog that holds the posting lists.
        row_filter: The expression to evaluate.
        row_ids: Ascending. Must include the row of every entry in `catalog`.

    Raises:
        ArgumentError: A numeric comparison would misread a stored text value.
    """
    if isinstance(row_filter, Filter):
        mask = np.full(len(row_ids), row_filter.is_conjunction)
        combine_masks = np.logical_and if row_filter.is_conjunction else np.logical_or
        for clause in row_filter.clauses:
            combine_masks(mask, evaluate_filter(catalog, clause, row_ids), out=mask)
        return ~mask if row_filter.negated else mask
    _reject_misread_numbers(catalog, row_filter)
    mask = np.full(len(row_ids), row_filter.negated)
    for term_range in _get_term_ranges(catalog, row_filter):
        matching_row_ids = np.sort(find_rows_in_term_range(catalog, *term_range))  # for cache locality
        mask[row_ids.searchsorted(matching_row_ids)] = not row_filter.negated
    return mask


def _get_term_ranges(catalog: Catalog, condition: Condition) -> Sequence[TermRange]:
    if condition.term_ranges is not None:
        return condition.term_ranges
    return [
        _get_prefix_range(encode_field_prefix(type_tag, field))
        for field in iter_known_fields(catalog)
        if f"{field}.".startswith(f"{condition.field}.")
        for type_tag in (TEXT_TAG, NUMBER_TAG, CONSTANT_TAG)
    ]


def _reject_misread_numbers(catalog: Catalog, condition: Condition) -> None:
    """Raise `ArgumentError` if a text value matches `condition` under one reading but not as indexed."""
    field = condition.field
    number_ranges = sorted(
        bounds for bounds in condition.term_ranges or () if bounds[0].startswith(NUMBER_TAG)
    )
    if field is None or not number_ranges:
        return

    def is_match(number: float | None) -> bool:
        if number is None:
            return False
        term = encode_field_term(field, number)
        index = bisect_left(number_ranges, (term + b"\0",)) - 1  # The last range that starts at or before it.
        return index >= 0 and term < number_ranges[index][1]

    misread_values = (
        f"{text!r:.60} ({' or '.join(map(str, readings))})"
        for text, readings in iter_formatted_numbers(catalog, field, condition.numbers)
        if set(map(is_match, readings)) != {is_match(parse_number(text))}
    )
    if examples := dict.fromkeys(islice(misread_values, MAX_REPORTED_VALUES)):
        raise ArgumentError(
            f"{field}: the numeric comparison is ambiguous for the stored text {', '.join(examples)}, "
            "because of a decimal comma, thousands separator or other number formatting. Store such values "
            "as JSON numbers or as plain text such as 12.5 and 1300, or compare with a string."
        )


def _parse_object(where: object, field_prefix: str, depth: int) -> Filter:
    """Parse one JSON object. `field_prefix` is empty, or the enclosing field name and a dot."""
    if not isinstance(where, Mapping):
        raise ArgumentError(f'a filter must be an object such as {{"year": 1760}}, not {where!r:.60}')
    if depth > MAX_NESTING_DEPTH:
        raise ArgumentError(f"where is nested deeper than the limit of {MAX_NESTING_DEPTH} levels")
    clauses: list[Filter | Condition] = []
    for key, operand in where.items():
        if not isinstance(key, str):
            raise ArgumentError(f"a field name must be a string, not {key!r:.60}")
        if key == "$not":
            clauses.append(Filter((_parse_object(operand, field_prefix, depth + 1),), negated=True))
        elif key in LOGICAL_OPERATORS:
            children = _validate_list(key, operand, MAX_CONDITION_COUNT)
            parsed_children = tuple(_parse_object(child, field_prefix, depth + 1) for child in children)
            clauses.append(Filter(parsed_children, key == "$and"))
        elif key in COMPARISON_OPERATORS and field_prefix:
            clauses.append(_parse_condition(field_prefix[:-1], key, operand))
        elif key in COMPARISON_OPERATORS:
            raise ArgumentError(f'{key} requires a field, as in {{"year": {{"{key}": ...}}}}')
        elif key.startswith("$"):
            operators = " ".join(COMPARISON_OPERATORS + LOGICAL_OPERATORS)
            raise ArgumentError(f"unknown operator {key:.60}; use one of {operators}")
        elif isinstance(operand, Mapping) and operand:
            clauses.append(_parse_object(operand, f"{field_prefix}{key}.", depth + 1))
        else:
            clauses.append(_parse_condition(field_prefix + key, "$eq", operand))
    return Filter(tuple(clauses))


def _parse_condition(field: str, operator: str, operand: object) -> Condition:
    if operator == "$exists":
        if not isinstance(operand, bool):
            raise ArgumentError(f"{field}: $exists requires true or false, not {operand!r:.60}")
        return Condition(field, None, not operand)
    if operator in RANGE_OPERATORS:
        return Condition(field, (_parse_range(field, operator, operand),))
    is_membership_test = operator in ("$in", "$nin")
    values = _validate_list(operator, operand, MAX_OPERAND_COUNT) if is_membership_test else [operand]
    scalars = [_validate_scalar(field, value) for value in values]
    term_ranges = tuple(_get_prefix_range(encode_field_term(field, value)) for value in scalars)
    numbers = tuple(value for value in scalars if not isinstance(value, str | bool | None))
    is_short = len(numbers) <= MAX_LOOKUP_NUMBERS
    return Condition(field, term_ranges, operator in ("$ne", "$nin"), numbers if is_short else None)


def _parse_range(field: str, operator: str, operand: object) -> TermRange:
    value = _validate_scalar(field, operand)
    if value is None or isinstance(value, bool):
        raise ArgumentError(f"{field}: {operator} requires a number or a string, not {value!r}")
    if isinstance(value, str):
        byte_count = len(value.encode(errors="surrogatepass"))
        if byte_count > MAX_ORDERED_TEXT_BYTES:
            raise ArgumentError(
                f"{field}: {operator} compares strings of up to {MAX_ORDERED_TEXT_BYTES} bytes, "
                f"not {byte_count:,}"
            )
    term = encode_field_term(field, value)
    field_start, field_stop = _get_prefix_range(encode_field_prefix(term[:1], field))
    return {
        "$gt": (compute_prefix_upper_bound(term), field_stop),
        "$gte": (term, field_stop),
        "$lt": (field_start, term),
        "$lte": (field_start, compute_prefix_upper_bound(term)),
    }[operator]


def _get_prefix_range(prefix: bytes) -> TermRange:
    return prefix, compute_prefix_upper_bound(prefix)


def _validate_list(operator: str, operand: object, max_count: int) -> list[object]:
    if not isinstance(operand, list | tuple | set | frozenset):
        raise ArgumentError(f"{operator} requires a list, not {operand!r:.60}")
    if len(operand) > max_count:
        raise ArgumentError(f"{operator} accepts at most {max_count:,} items, not {len(operand):,}")
    return list(operand)


def _validate_scalar(field: str, value: object) -> Scalar:
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and not math.isnan(value):
        return float(value)
    hint = "; use $in to match any of several values" if isinstance(value, list | tuple | set) else ""
    raise ArgumentError(
        f"{field}: the operand must be a string, a number, true, false or null, not {value!r:.60}{hint}"
    )
