"""`LocalStore.read` retries only when its directory is replaced, and a bounded number of times."""

import pytest

from qbli_faiss.errors import CollectionError
from qbli_faiss.storage.local_store import MAX_READ_ATTEMPTS, LocalStore


@pytest.fixture
def store(tmp_path):
    """A store opened through a symlink to the directory `0`, beside a second store `1`."""
    for name in "01":
        LocalStore.create(tmp_path / name, {"name": name}, [], {})
    (tmp_path / "current").symlink_to("0")
    return LocalStore(tmp_path / "current", readonly=True)


def make_swapping_reader(store, failure_count, names_read):
    """Return a reader whose first `failure_count` calls repoint the symlink and then fail."""

    def read_name(snapshot):
        names_read.append(name := snapshot.settings["name"])
        if len(names_read) > failure_count:
            return name
        store.path.unlink()
        store.path.symlink_to("1" if name == "0" else "0")
        raise FileNotFoundError

    return read_name


def test_read_retries_in_the_replacement_directory(store):
    names_read = []

    assert store.read(make_swapping_reader(store, 1, names_read)) == "1"
    assert names_read == ["0", "1"]


def test_read_stops_after_max_attempts(store):
    names_read = []

    with pytest.raises(CollectionError, match=f"replaced during each of {MAX_READ_ATTEMPTS} read attempts"):
        store.read(make_swapping_reader(store, MAX_READ_ATTEMPTS, names_read))

    assert len(names_read) == MAX_READ_ATTEMPTS


def test_read_does_not_retry_in_an_unchanged_directory(store):
    snapshots = []

    def raise_error(snapshot):
        snapshots.append(snapshot)
        raise RuntimeError("reader failed")

    with pytest.raises(RuntimeError, match="reader failed"):
        store.read(raise_error)

    assert len(snapshots) == 1
