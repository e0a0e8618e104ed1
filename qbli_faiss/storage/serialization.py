"""The keys, file names and format versions that are persisted. docs/storage-format.md describes them.

Each table maps a persisted key to a Python attribute, in the order written. Renaming an attribute changes
only the value in its table: a key never changes.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from qbli_faiss.errors import CollectionError

type KeyTable = Mapping[str, str]
type ExtractorVersions = Mapping[str, int]  # by column name

FIRST_FORMAT_VERSION = 1
# Adds record checksums and extractor versions. Release 0.1.0 knows neither, and rejects this number.
CURRENT_FORMAT_VERSION = 2
SUPPORTED_FORMAT_VERSIONS = (FIRST_FORMAT_VERSION, CURRENT_FORMAT_VERSION)
DEFAULT_EXTRACTOR_VERSION = 1  # of a column that has no recorded version

STATE_KEYS: KeyTable = {
    "settings": "settings",
    "columns": "columns",
    "segments": "segments",
    "pending": "pending_row_ids",
    "roots": "roots",
    "count": "entry_count",
    "next_row": "next_row_id",
    "next_segment": "next_segment_number",
}
SEGMENT_KEYS: KeyTable = {
    "name": "name",
    "first_row": "first_row_id",
    "rows": "row_count",
    "deleted": "deleted_row_count",
}
SETTINGS_KEYS: KeyTable = {
    "metric": "metric",
    "wavelet": "wavelet",
    "levels": "levels",
    "step": "step",
    "methods": "methods",
    "colours": "colours",
    "dropped_methods": "dropped_methods",  # Omitted if empty.
}
COLUMN_KEYS_BY_KIND: Mapping[str, KeyTable] = {
    "blobs": {"name": "name", "kind": "kind"},
    "codes": {"name": "name", "record_bytes": "record_bytes", "kind": "kind"},
    "points": {"name": "name", "kind": "kind"},
    "vectors": {
        "name": "name",
        "indexes": "index_names",
        "length": "dimension",
        "metric": "metric",
        "kind": "kind",
    },
}
SHARD_MANIFEST_KEYS: KeyTable = {"shards": "shards", "key": "key"}
# An export writes these two as one object. The catalog writes only their values, as arrays.
ENTRY_KEYS: KeyTable = {
    "id": "id",
    "metadata": "metadata",
    "source": "source",
    "width": "width",
    "height": "height",
    "page": "page",
    "pages": "pages",
}
FINGERPRINT_KEYS: KeyTable = {
    "version": "version",
    "size": "size",
    "mtime_ns": "mtime_ns",
    "digest": "digest",
}
# Each key is the PART of a file COLUMN.PART.npy.
CODE_INDEX_FILE_KEYS: KeyTable = {"signs": "sign_bits", "owners": "row_positions"}
CODE_LIST_FILE_KEYS: KeyTable = {
    "centroids": "centroids",
    "starts": "list_offsets",
    "order": "record_indexes",
}


def serialize_fields(instance: object, keys: KeyTable) -> dict[str, Any]:
    """Return the attributes of `instance` by persisted key."""
    return {key: getattr(instance, attribute) for key, attribute in keys.items()}


def deserialize_fields(record: Mapping[str, Any], keys: KeyTable) -> dict[str, Any]:
    """Return the values of `record` by attribute name, or raise `ValueError` if it has an unknown key."""
    if not isinstance(record, Mapping):
        raise ValueError(f"expected a JSON object, not {record!r:.60}")
    if unknown_keys := record.keys() - keys.keys():
        raise ValueError(f"unknown keys {sorted(unknown_keys)}; expected {list(keys)}")
    return {keys[key]: value for key, value in record.items()}


def compute_staging_digest(settings: Mapping[str, object], extractor_versions: ExtractorVersions) -> str:
    """Return the directory name under which a rebuild with these inputs saves its checkpoints."""
    is_format_1 = all(version == DEFAULT_EXTRACTOR_VERSION for version in extractor_versions.values())
    inputs = settings if is_format_1 else [settings, sorted(extractor_versions.items())]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]


def check_format_version(name: str, version: object) -> None:
    """Raise `CollectionError`, naming the collection or export `name`, if `version` is unsupported."""
    if version not in SUPPORTED_FORMAT_VERSIONS:
        raise CollectionError(
            f"{name} has format version {version}, and this release reads up to version "
            f"{max(SUPPORTED_FORMAT_VERSIONS)}. Upgrade qbli-faiss."
        )
