"""Text that spells a number with a decimal comma, thousands separators or a currency symbol.

The index has no number term for "12,50", and has 1.3 for "1.300", so a numeric comparison can misread both.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import batched, takewhile

from qbli_faiss.storage.catalog import POSTING_PREFIX, Catalog
from qbli_faiss.storage.filtering.inverted_index import compute_prefix_upper_bound
from qbli_faiss.storage.filtering.term_encoding import decode_text_bytes, encode_text_prefix

_SPACES = " \t\n\r\u00a0\u2009\u202f"
_CURRENCY_SYMBOLS = "$€£¥₹"
_GROUP_SEPARATORS = ".,'\u2019 \u00a0\u2009\u202f"
_MINUS_SIGN = "\u2212"
_FULL_WIDTH_DIGITS = "".join(map(chr, range(0xFF10, 0xFF1A)))
_LEADING_CHARACTERS = f"{_SPACES}{_CURRENCY_SYMBOLS}{_MINUS_SIGN}{_FULL_WIDTH_DIGITS}+,"

SCAN_BATCH_KEYS = 4096
# Captures a null-terminated value, unless it is only digits and a point without exactly three decimals.
_CANDIDATE_PATTERN = rb"(?!-?\d*(?:\.(?!\d{3}\0)\d*)?\0)([^\0]*)"
_DECIMAL_PATTERN = re.compile(r"(?P<integer>\d{0,40})(?:[.,](?P<fraction>\d+))?", re.ASCII)
# Groups of two digits are the Indian convention: 1,23,456.
_GROUPED_PATTERN = re.compile(
    r"(?P<integer>[1-9]\d{0,2}(?P<separator>[.,'\u2019 ])(?:\d{3}(?P=separator)|(?<=,)\d\d,){0,12}\d{3})"
    r"(?:(?!(?P=separator))[.,](?P<fraction>\d+))?",
    re.ASCII,
)


def parse_number_readings(text: str) -> list[float]:
    """Return each number that `text` can mean, ascending: [1.3, 1300] for "1.300", and [] for other text."""
    text = unicodedata.normalize("NFKC", text).replace(_MINUS_SIGN, "-").strip(_SPACES + _CURRENCY_SYMBOLS)
    sign = -1 if text.startswith("-") else 1
    text = text.removeprefix("-" if sign < 0 else "+").lstrip(_CURRENCY_SYMBOLS)
    readings: list[float] = []
    for pattern in (_DECIMAL_PATTERN, _GROUPED_PATTERN):
        if text and (match := pattern.fullmatch(text)):
            integer, fraction = re.sub(r"\D", "", match["integer"]), match["fraction"]
            readings.append(sign * (float(f"{integer}.{fraction}") if fraction else int(integer)))
    return sorted(readings)


def iter_formatted_numbers(
    catalog: Catalog, field: str, numbers: Iterable[float] | None
) -> Iterator[tuple[str, list[float]]]:
    """Yield the text values of `field` that may be misread, each with its readings.

    Args:
        catalog: The catalog that holds the posting lists.
        field: The dotted field name.
        numbers: Visit only the values that can mean one of these, or all values if None.
    """
    field_prefix = POSTING_PREFIX + encode_text_prefix(field, "")
    if next(_iter_keys(catalog, field_prefix), None) is None:
        return
    # One search over many joined keys runs no Python code for the plain numbers of a clean field.
    pattern = re.compile(re.escape(decode_text_bytes(field_prefix)) + _CANDIDATE_PATTERN)
    for text_prefix in [""] if numbers is None else _get_spelling_prefixes(numbers):
        keys = _iter_keys(catalog, POSTING_PREFIX + encode_text_prefix(field, text_prefix))
        for batch in batched(keys, SCAN_BATCH_KEYS, strict=False):
            for value in dict.fromkeys(pattern.findall(decode_text_bytes(b"".join(batch)))):
                if readings := parse_number_readings(text := value.decode(errors="replace")):
                    yield text, readings


def _iter_keys(catalog: Catalog, prefix: bytes) -> Iterator[bytes]:
    """Iterate over the keys that have `prefix`, without reading their posting lists."""
    cursor = catalog.transaction.cursor()
    keys = cursor.iternext(values=False) if cursor.set_range(prefix) else ()
    return takewhile(compute_prefix_upper_bound(prefix).__gt__, map(bytes, keys))


def _get_spelling_prefixes(numbers: Iterable[float]) -> list[str]:
    """Return prefixes that cover the formatted spellings of `numbers`, and few plain numbers."""
    prefixes = {*_LEADING_CHARACTERS, *(f"-{symbol}" for symbol in _CURRENCY_SYMBOLS)}
    for number in numbers:
        if abs(number) >= 1e40:
            continue
        integer, _, fraction = format(Decimal(repr(abs(number))), "f").partition(".")
        sign = "-" if number < 0 else ""
        prefixes.update(sign + integer + suffix for suffix in ("," + _SPACES + _CURRENCY_SYMBOLS))
        prefixes.add(f"{sign}{integer}.{fraction.rstrip('0') or '00'}")
        prefixes.add(f"{sign}{integer}.0 ")
        if len(integer) > 3:
            end = len(integer) % 3 or 3
            prefixes.update(sign + integer[:end] + c + integer[end : end + 3] for c in _GROUP_SEPARATORS)
            prefixes.add(f"{sign}{integer[: 2 - (len(integer) - 3) % 2]},")  # Indian grouping.
    return sorted(prefixes)
