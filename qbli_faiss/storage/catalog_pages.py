"""Verification of the pages of an LMDB data file, without the LMDB engine.

The engine follows the offsets in a page without checking them all, so a corrupt page can end the process
with SIGBUS, SIGSEGV or SIGABRT. The structures here are those of the 64-bit LMDB 0.9 file format.
"""

import os
import struct
from bisect import bisect_right
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

lazy from lmdb import verify

from qbli_faiss.errors import DamageError

_PAGE_HEADER = struct.Struct("=Q2xHHH")  # page number, flags, end of the node offsets, start of the nodes
_NODE_HEADER = struct.Struct("=IHH")  # value size and flags, or a child's page number; key size
_META_PAGE = struct.Struct("=16xI20xI36xQ4xH34xQQQ")  # the fields of `_MetaPage`
_MAGIC_NUMBER = 0xBEEFC0DE
_PAGE_SIZES = frozenset(1 << bits for bits in range(9, 16))
_BRANCH_PAGE_FLAG, _LEAF_PAGE_FLAG = 1, 2
_OVERFLOW_NODE_FLAG = 1
_PAGE_NUMBER_BYTES = 8
_NO_ROOT = (1 << 64) - 1
_MAX_TREE_DEPTH = 32
# A commit can end in free pages that are not written yet. Beyond this, LMDB could fail to map the file.
_MAX_UNWRITTEN_BYTES = 1 << 36


class _MetaPage(NamedTuple):
    """The root of one commit. A file has two: those of the last two commits."""

    magic_number: int
    page_bytes: int
    free_list_root: int
    record_tree_flags: int
    record_tree_root: int
    last_page_number: int
    transaction_id: int


class _PageReader:
    """Reads pages with bounds checks. Every method raises `ValueError` or `struct.error` on corruption."""

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        first_meta_page = self._read_meta_page(0)
        self._page_bytes = first_meta_page.page_bytes
        self.meta_pages = first_meta_page, self._read_meta_page(self._page_bytes)
        self._file_bytes = os.fstat(self._descriptor).st_size
        if self.meta_pages[1].page_bytes != self._page_bytes:
            raise ValueError("the meta pages have different page sizes")
        for page in self.meta_pages:
            self._check_extent(page.last_page_number, -_MAX_UNWRITTEN_BYTES)

    def read_leaf_keys(self, root: int, key: bytes | None) -> list[bytes]:
        """Return the keys of the leaf where `key` belongs, or of the last leaf if it is None."""
        page_number = root
        for _ in range(_MAX_TREE_DEPTH):
            keys, child_page_numbers = self._read_tree_page(page_number)
            if not child_page_numbers:
                return keys
            page_number = child_page_numbers[-1 if key is None else bisect_right(keys, key, lo=1) - 1]
        raise ValueError(f"the tree at page {root} has a cycle")

    def check_tree(self, root: int) -> None:
        """Read every page of a tree that has no cycle, which checks the extents of its overflow values."""
        page_numbers = [] if root == _NO_ROOT else [root]
        while page_numbers:
            page_numbers += self._read_tree_page(page_numbers.pop())[1]

    def _read_meta_page(self, offset: int) -> _MetaPage:
        page = _MetaPage(*_META_PAGE.unpack(os.pread(self._descriptor, _META_PAGE.size, offset)))
        if page.magic_number != _MAGIC_NUMBER or page.page_bytes not in _PAGE_SIZES or page.record_tree_flags:
            raise ValueError(f"the meta page at offset {offset} is invalid")
        return page

    def _read_tree_page(self, page_number: int) -> tuple[list[bytes], list[int]]:
        """Return the keys of a page, and its children's page numbers, which a leaf does not have."""
        self._check_extent(page_number, self._page_bytes)
        page = os.pread(self._descriptor, self._page_bytes, page_number * self._page_bytes)
        stored_number, flags, offsets_end, nodes_start = _PAGE_HEADER.unpack_from(page)
        node_count = (offsets_end - _PAGE_HEADER.size) // 2
        min_node_count = {_LEAF_PAGE_FLAG: 1, _BRANCH_PAGE_FLAG: 2}.get(flags)
        if stored_number != page_number or not min_node_count or node_count < min_node_count:
            raise ValueError(f"page {page_number} has an invalid header")
        keys, child_page_numbers = [], []
        for offset in struct.unpack_from(f"={node_count}H", page, _PAGE_HEADER.size):
            value_bytes, node_flags, key_bytes = _NODE_HEADER.unpack_from(page, offset)
            node_end = offset + _NODE_HEADER.size + key_bytes
            keys.append(page[offset + _NODE_HEADER.size : node_end])
            if flags == _BRANCH_PAGE_FLAG:
                child_page_numbers.append(value_bytes | node_flags << 32)
            elif node_flags == _OVERFLOW_NODE_FLAG:
                [overflow_page_number] = struct.unpack_from("=Q", page, node_end)
                self._check_extent(overflow_page_number, _PAGE_HEADER.size + value_bytes)
                node_end += _PAGE_NUMBER_BYTES
            elif node_flags:
                raise ValueError(f"page {page_number} has a node with flags {node_flags}")
            else:
                node_end += value_bytes
            if not offsets_end <= nodes_start <= offset < node_end <= len(page):
                raise ValueError(f"page {page_number} has a node that is out of bounds")
        return keys, child_page_numbers

    def _check_extent(self, page_number: int, byte_count: int) -> None:
        if page_number * self._page_bytes + byte_count > self._file_bytes:
            raise ValueError(f"page {page_number} is beyond the end of the file, which may be truncated")


def verify_lookup_paths(data_path: Path, keys: Iterable[bytes]) -> None:
    """Raise `DamageError` unless LMDB can safely look up `keys`. The caller keeps the last commit valid."""
    try:
        with data_path.open("rb", buffering=0) as file:
            reader = _PageReader(file)
            latest_meta_page = max(reader.meta_pages, key=lambda page: page.transaction_id)
            for key in keys:
                reader.read_leaf_keys(latest_meta_page.record_tree_root, key)
    except (ValueError, struct.error) as error:
        raise _make_damage_error(data_path, error) from None


def verify_all_pages(data_path: Path) -> None:
    """Raise `DamageError` unless every page in use is structurally valid. The caller blocks writers."""
    try:
        with data_path.open("rb", buffering=0) as file:
            _verify_transaction_ids(_PageReader(file))
        if problems := verify.verify(str(data_path.parent)):  # type: ignore[no-untyped-call]
            raise ValueError(problems[0])
    except (ValueError, struct.error, verify.VerifyError) as error:
        raise _make_damage_error(data_path, error) from None


def verify_short_file(data_path: Path) -> None:
    """Raise `DamageError` unless the file lacks only free pages. The caller blocks writers."""
    verify_all_pages(data_path)  # Finds cycles, but reads only the first page of an overflow value.
    try:
        with data_path.open("rb", buffering=0) as file:
            reader = _PageReader(file)
            latest_meta_page = max(reader.meta_pages, key=lambda page: page.transaction_id)
            reader.check_tree(latest_meta_page.free_list_root)
            reader.check_tree(latest_meta_page.record_tree_root)
    except (ValueError, struct.error) as error:
        raise _make_damage_error(data_path, error) from None


def _verify_transaction_ids(reader: _PageReader) -> None:
    """Detect a corrupt transaction id, with which LMDB silently opens the commit before the last.

    Every commit but the first frees pages, and records them in the free list under its own id.
    """
    for page in reader.meta_pages:
        if page.free_list_root == _NO_ROOT:
            is_valid = page.transaction_id <= 1
        else:
            last_key = reader.read_leaf_keys(page.free_list_root, None)[-1]
            is_valid = last_key == struct.pack("=Q", page.transaction_id)
        if not is_valid:
            raise ValueError(f"transaction id {page.transaction_id} does not match its free list")


def _make_damage_error(data_path: Path, cause: Exception) -> DamageError:
    return DamageError(f"{data_path} is corrupt: {cause}", "Copy the collection again, or restore a backup.")
