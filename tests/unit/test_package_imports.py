"""The modules that importing the package loads."""

import subprocess
import sys

import pytest

import qbli_faiss


def list_loaded_modules(code):
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


@pytest.mark.parametrize(
    "code",
    [
        "import qbli_faiss",
        "from qbli_faiss import Entry, Hit, Item, QbliError, SearchResult",
        "import qbli_faiss.models.search_options",
        """
import httpx2, numpy
from qbli_faiss.client import AsyncClient, Client
transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json={"results": [{"status": "added"}]}))
assert Client("http://127.0.0.1", transport=transport).add_many([numpy.eye(9)]).added == 1
""",
    ],
)
def test_import_loads_neither_faiss_nor_numba(code):
    assert not {"faiss", "numba"} & list_loaded_modules(code)


def test_collection_export_loads_on_first_access():
    assert "qbli_faiss.collection" in list_loaded_modules("import qbli_faiss; qbli_faiss.Collection")


@pytest.mark.parametrize("name", qbli_faiss.__all__)
def test_export_resolves(name):
    assert getattr(qbli_faiss, name).__name__ == name
