"""HTTP clients with the methods, results and errors of `Collection`. They load neither FAISS nor numba."""

from qbli_faiss.client.asynchronous import AsyncClient
from qbli_faiss.client.blocking import Client

__all__ = ["AsyncClient", "Client"]
