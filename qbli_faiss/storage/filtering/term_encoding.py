"""Tokenization of metadata, and its encoding as terms: byte strings that sort like their values.

A field term is a type tag, a hash of the field name, and the encoded value. A word term is a type tag and the
encoded word. No term is a prefix of another.
"""

import hashlib
import math
import re
import struct
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

from qbli_faiss.models.entry import Metadata

TEXT_TAG, NUMBER_TAG, CONSTANT_TAG, WORD_TAG = b"T", b"N", b"C", b"W"
MAX_ORDERED_TEXT_BYTES = 400  # longer text is truncated and hashed, because an LMDB key has at most 511 bytes

Scalar = str | int | float | bool | None  # not a `type` alias, which isinstance rejects

_NUMBER_PATTERN = re.compile(r"\s*[-+]?(\d{1,40}(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?\s*", re.ASCII)
# Chinese and Japanese have no word separators, so each character is a token.
_CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
# Python's \w lacks the vowel signs of South and Southeast Asian scripts.
_WORD_PATTERN = re.compile(rf"[{_CJK_RANGES}]|(?:[^\W_{_CJK_RANGES}]|[\u0900-\u0963\u0966-\u109f])+")
_DIACRITIC_PATTERN = re.compile("[\u0300-\u036f\u0591-\u05bd\u064b-\u0652\u00ad]")
# ASCII transliterations of letters that have no Unicode decomposition.
_ASCII_FOLDING = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe"})
# UTF-8 never uses the highest byte values, so incrementing every byte reserves 0 as the terminator.
_BYTE_INCREMENT_TABLE = bytes(min(byte + 1, 255) for byte in range(256))
_BYTE_DECREMENT_TABLE = bytes(max(byte - 1, 0) for byte in range(256))


def tokenize_text(text: str) -> list[str]:
    """Split `text` into case-folded words without diacritics."""
    if not text.isascii():
        decomposed = unicodedata.normalize("NFKD", text).casefold()
        text = _DIACRITIC_PATTERN.sub("", decomposed).translate(_ASCII_FOLDING)
    return _WORD_PATTERN.findall(text.lower())


def encode_word_term(word: str) -> bytes:
    """Return the full-text term for a word from `tokenize_text`."""
    return WORD_TAG + _encode_text(word)


@lru_cache(4096)
def encode_field_prefix(type_tag: bytes, field: str) -> bytes:
    """Return the prefix of all terms of `field` whose values have one type."""
    return type_tag + hashlib.blake2b(field.encode(errors="surrogatepass"), digest_size=8).digest()


def encode_field_term(field: str, value: Scalar) -> bytes:
    """Return the term for `value` in `field`. Terms of one field and type sort like their values."""
    if isinstance(value, str):
        return encode_field_prefix(TEXT_TAG, field) + _encode_text(unicodedata.normalize("NFC", value))
    if value is None or isinstance(value, bool):
        return encode_field_prefix(CONSTANT_TAG, field) + _encode_text(str(value))
    return encode_field_prefix(NUMBER_TAG, field) + _encode_number(value)


def encode_text_prefix(field: str, prefix: str) -> bytes:
    """Return the prefix of the terms of `field` whose text starts with the short string `prefix`."""
    return encode_field_term(field, prefix)[:-1]


def decode_text_bytes(encoded: bytes) -> bytes:
    """Invert the text encoding byte by byte, which gives null-terminated UTF-8 for the text in a term."""
    return encoded.translate(_BYTE_DECREMENT_TABLE)


def parse_number(text: str) -> float | None:
    """Return the number under which `text` is also indexed, if any."""
    if not _NUMBER_PATTERN.fullmatch(text):
        return None
    return int(text) if text.strip().lstrip("+-").isdigit() else float(text)


def extract_terms(metadata: Metadata) -> tuple[set[bytes], set[str]]:
    """Return an entry's terms and dotted field names. A numeric string also gets a number term."""
    terms: set[bytes] = set()
    fields: set[str] = set()
    words: set[str] = set()
    for name, root_value in metadata.items():
        for field, value in _flatten_value(name, root_value, fields):
            terms.add(encode_field_term(field, value))
            if isinstance(value, str) and (number := parse_number(value)) is not None:
                terms.add(encode_field_term(field, number))
            if value is not None and not isinstance(value, bool):
                words.update(tokenize_text(str(value)))
    return terms | set(map(encode_word_term, words)), fields


def _flatten_value(field: str, value: object, fields: set[str]) -> Iterator[tuple[str, Scalar]]:
    """Yield each scalar in `value` with its dotted field name, and add every visited name to `fields`."""
    fields.add(field)
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _flatten_value(f"{field}.{name}", child, fields)
    elif isinstance(value, list):
        for child in value:
            yield from _flatten_value(field, child, fields)
    elif isinstance(value, Scalar):
        yield field, value


def _encode_text(text: str) -> bytes:
    encoded = text.encode(errors="surrogatepass")
    if len(encoded) > MAX_ORDERED_TEXT_BYTES:
        encoded = encoded[:MAX_ORDERED_TEXT_BYTES] + hashlib.sha256(encoded).hexdigest()[:32].encode()
    return encoded.translate(_BYTE_INCREMENT_TABLE) + b"\0"


def _encode_number(number: float) -> bytes:
    """Encode the nearest float64, then the rounding error, which keeps large integers such as ids exact."""
    try:
        nearest_float = float(number) + 0.0  # -0.0 becomes 0.0
    except OverflowError:
        nearest_float = math.inf if number > 0 else -math.inf
    residual = number - int(nearest_float) if isinstance(number, int) and math.isfinite(nearest_float) else 0
    bits = int.from_bytes(struct.pack(">d", nearest_float))
    sortable_bits = bits ^ (2**64 - 1 if bits >> 63 else 2**63)
    if residual == 0:
        return sortable_bits.to_bytes(8) + b"\1"
    return sortable_bits.to_bytes(8) + (b"\0" if residual < 0 else b"\2") + (residual % 2**128).to_bytes(16)
