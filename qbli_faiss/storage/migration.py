"""The migration of a format 1 catalog, which adds a checksum to every record."""

from qbli_faiss.errors import DamageError
from qbli_faiss.storage.catalog_pages import verify_all_pages
from qbli_faiss.storage.integrity import check_catalog_indexes
from qbli_faiss.storage.snapshot import Snapshot


def migrate_catalog(snapshot: Snapshot) -> None:
    """Add the checksums in the write transaction of `snapshot`, which has not changed anything yet.

    Raises:
        DamageError: The catalog is inconsistent, so checksums would make corrupt records look valid.
    """
    verify_all_pages(snapshot.data_path)
    for issue in check_catalog_indexes(snapshot):
        raise DamageError(
            issue.problem, "Restore a backup. To accept the entries as they are, export and import them."
        )
    snapshot.catalog.add_checksums()
