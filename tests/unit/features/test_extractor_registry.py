"""The extractor registry, and the schema that derives from it."""

import subprocess
import sys

import numpy as np
import pytest
from support.images import make_test_image

from qbli_faiss import ArgumentError
from qbli_faiss.features.base import DecodedPage
from qbli_faiss.features.extraction import extract_columns
from qbli_faiss.features.registry import METHODS
from qbli_faiss.imaging import decode
from qbli_faiss.models.settings import Settings
from qbli_faiss.schema import validate_column_values, validate_methods

SETTINGS = Settings(step=10, methods=tuple(METHODS))


@pytest.fixture(scope="module")
def values():
    return next(extract_columns(make_test_image(0), "image", SETTINGS))[1]


def test_build_columns_loads_neither_numba_nor_opencv():
    program = """
import sys
from qbli_faiss.features.registry import METHODS
from qbli_faiss.models.settings import Settings
from qbli_faiss.schema import build_columns
build_columns(Settings(methods=tuple(METHODS)))
print(sorted({"numba", "cv2"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_compute_once_memoizes_per_page():
    def make_intermediate(page):
        return object()

    picture = next(decode(make_test_image(0)))
    page = DecodedPage(picture)
    assert page.compute_once(make_intermediate) is page.compute_once(make_intermediate)
    assert page.compute_once(make_intermediate) is not DecodedPage(picture).compute_once(make_intermediate)


def test_validate_methods_returns_registry_order():
    assert validate_methods(["keypoints", "auto", "Regions", "regions"]) == ("regions", "keypoints")


def test_validate_column_values_accepts_extracted_and_signature_only_rows(values):
    validate_column_values(values, SETTINGS)
    validate_column_values(dict.fromkeys(values, b"") | {"signatures": values["signatures"]}, SETTINGS)


@pytest.mark.parametrize(
    ("column", "invalid_value"),
    [
        ("signatures", b""),
        ("thumbnails", b""),
        ("thumbnails", b"not a JPEG"),
        ("layouts", bytes(132)),
        ("layouts", bytes(131)),
        ("keypoints", bytes(15)),
        ("regions", np.full(150, np.nan, np.float32).tobytes()),
        ("histogram-edges", bytes(4)),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else str(len(parameter)),
)
def test_validate_column_values_names_the_invalid_column(values, column, invalid_value):
    with pytest.raises(ArgumentError, match=column):
        validate_column_values(values | {column: invalid_value}, SETTINGS)
