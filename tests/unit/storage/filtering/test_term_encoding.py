"""Order preservation of encoded terms."""

from hypothesis import given
from hypothesis import strategies as st

from qbli_faiss.storage.filtering.term_encoding import encode_field_term

NUMBERS = st.integers(-(2**100), 2**100) | st.floats(allow_nan=False)


@given(NUMBERS, NUMBERS)
def test_encode_field_term_preserves_numeric_order(left, right):
    left_term, right_term = encode_field_term("field", left), encode_field_term("field", right)
    assert (left_term < right_term, left_term == right_term) == (left < right, left == right)
