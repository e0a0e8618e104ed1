import pickle

import pytest

from qbli_faiss import ImageError
from qbli_faiss.cluster.wire_format import serialize_message
from qbli_faiss.sharding.operations import BroadcastRequest, UserCallback


def test_serialize_message_rejects_lambda():
    with pytest.raises(pickle.PicklingError, match="lambda"):
        serialize_message({0: BroadcastRequest(lambda store, progress: None, None)})


def test_serialize_message_copies_user_callback_by_value():
    offset = 2
    payload = serialize_message({0: UserCallback(lambda value: value + offset)})
    assert pickle.loads(payload)[0](40) == 42


def test_serialize_message_copies_user_exception_class_by_value():
    class DownloadError(ImageError):
        pass

    error = pickle.loads(serialize_message({0: DownloadError("status 503")}))[0]
    assert (type(error).__name__, str(error)) == ("DownloadError", "status 503")
