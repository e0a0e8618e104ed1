"""An HTTP service over a collection. Needs the `service` extra."""

from qbli_faiss.service.app import create_app

__all__ = ["create_app"]
