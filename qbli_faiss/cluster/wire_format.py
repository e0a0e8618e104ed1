"""Serialization of shard requests and results.

Messages use standard pickle, which refers to classes by name and rejects closures and lambdas.
"""

import io
import pickle
from typing import Any, override

import cloudpickle

from qbli_faiss.sharding.operations import UserCallback

_IMPORTABLE_PACKAGES = ("builtins", "qbli_faiss")


class _MessagePickler(pickle.Pickler):
    """Serializes a user's callback, and the exceptions that it can raise, by value."""

    @override
    def reducer_override(self, value: object, /) -> Any:
        if isinstance(value, UserCallback) or (
            isinstance(value, Exception)
            and type(value).__module__.partition(".")[0] not in _IMPORTABLE_PACKAGES
        ):
            # It can be a lambda or be defined in `__main__`, which the receiver cannot import.
            return pickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented


def serialize_message(message: object) -> bytes:
    """Serialize requests or results for `pickle.loads` in another process.

    Raises:
        pickle.PicklingError: `message` contains a closure or a lambda outside a `UserCallback`.
    """
    buffer = io.BytesIO()
    _MessagePickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    return buffer.getvalue()
