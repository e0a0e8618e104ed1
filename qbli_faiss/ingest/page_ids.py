"""Checks that keep the page ids of one original and the id of another apart.

`ID` and `ID#page=N` are always on the same shard, so one transaction sees both.
"""

from qbli_faiss.errors import ArgumentError
from qbli_faiss.models.entry import Entry, make_page_id
from qbli_faiss.storage.transaction import WriteTransaction


def require_original_id(stored_entry: Entry | None) -> None:
    """Raise `ArgumentError` if the entry that a write would replace is a later page of another original."""
    if stored_entry and stored_entry.page > 1:
        raise ArgumentError(
            f"id {stored_entry.id!r} belongs to page {stored_entry.page} of {stored_entry.original_id!r}; "
            "use another id, or remove that page first"
        )


def require_free_page_ids(transaction: WriteTransaction, id: str, page_count: int) -> None:
    """Raise `ArgumentError` if another original has the id of one of the `page_count` pages of `id`."""
    for page_number in range(2, page_count + 1):
        entry = transaction.catalog.find_entry(make_page_id(id, page_number))
        if entry and entry.page == 1:
            raise ArgumentError(
                f"{id}: page {page_number} needs the id {entry.id!r}, which belongs to another entry; "
                "use another id, or remove that entry first"
            )
