"""Removal of a collection that was created for inputs of which none was added."""

import shutil
from contextlib import closing
from pathlib import Path

from qbli_faiss.storage.environment import CATALOG_DIRECTORY_NAME
from qbli_faiss.storage.local_store import SEGMENTS_DIRECTORY_NAME, LocalStore, is_store


def discard_empty_collection(path: Path) -> bool:
    """Delete the files of an unsharded collection that has never had an entry, and return whether it did."""
    if not is_store(path):
        return False
    with closing(LocalStore(path)) as store, store.block_writers() as directory:
        if directory.state.next_row_id:
            return False
        for name in (CATALOG_DIRECTORY_NAME, SEGMENTS_DIRECTORY_NAME):
            shutil.rmtree(path / name, ignore_errors=True)
    return True
