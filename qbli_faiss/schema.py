"""The mapping from settings to storage columns, and validation against the extractor registry."""

from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, cast

import numpy as np

from qbli_faiss.errors import ArgumentError, CollectionError
from qbli_faiss.features.base import FeatureExtractor
from qbli_faiss.features.registry import (
    METHODS,
    get_all_extractors,
    get_enabled_extractors,
    get_search_methods,
)
from qbli_faiss.models.column_spec import (
    BinaryDescriptorSpec,
    BlobSpec,
    ColumnSpec,
    DenseVectorSpec,
    QuantizedVectorSpec,
)
from qbli_faiss.models.settings import (
    DEFAULT_METHODS,
    LAYOUTS,
    SIGNATURES,
    THUMBNAILS,
    Settings,
    validate_vectors,
)
from qbli_faiss.storage.columns.base import Column, Positions
from qbli_faiss.storage.columns.binary_descriptor import BinaryDescriptorColumn
from qbli_faiss.storage.columns.blob import BlobColumn
from qbli_faiss.storage.columns.dense_vector import DenseVectorColumn
from qbli_faiss.storage.columns.quantized_vector import QuantizedVectorColumn
from qbli_faiss.storage.image_rows import find_image_row_ids
from qbli_faiss.storage.protocols import SnapshotReader
from qbli_faiss.storage.segment import RowValues
from qbli_faiss.storage.serialization import SETTINGS_KEYS, deserialize_fields, serialize_fields
from qbli_faiss.storage.snapshot import Snapshot
from qbli_faiss.storage.transaction import WriteTransaction

_METHOD_LIST_KEYS = ("methods", "dropped_methods")


def validate_methods(names: Iterable[str]) -> tuple[str, ...]:
    """Return the optional methods among `names`, deduplicated and in registry order.

    Names are case-insensitive. "auto" and "signature" are always available, so they are omitted.

    Raises:
        ArgumentError: A name is not a registered method.
    """
    requested_names = {str(name).lower() for name in ([names] if isinstance(names, str) else names)}
    if unknown_names := requested_names.difference(get_search_methods()):
        raise ArgumentError(f"method must be one of {', '.join(METHODS)}, not {min(unknown_names)!r}")
    return tuple(name for name in METHODS if name in requested_names)


def change_methods(settings: Settings, added_names: Iterable[str], dropped_names: Iterable[str]) -> Settings:
    """Return `settings` with `added_names` enabled and `dropped_names` disabled, which takes precedence.

    Raises:
        ArgumentError: A name is not a registered method.
    """
    added_methods, dropped_methods = {*validate_methods(added_names)}, {*validate_methods(dropped_names)}
    methods = validate_methods({*settings.methods, *added_methods} - dropped_methods)
    disabled_methods = {*settings.dropped_methods, *dropped_methods} - {*methods}
    dropped_defaults = tuple(name for name in DEFAULT_METHODS if name in disabled_methods)
    return replace(settings, methods=methods, dropped_methods=dropped_defaults)


def build_columns(settings: Settings) -> list[Column]:
    """Return the storage columns of a collection with `settings`."""
    return [
        _build_column(extractor.name, extractor.get_column_spec(settings))
        for extractor in get_enabled_extractors(settings)
    ]


def _build_column(name: str, spec: ColumnSpec) -> Column:
    match spec:
        case BlobSpec():
            return BlobColumn(name)
        case DenseVectorSpec():
            return DenseVectorColumn(name, list(spec.index_names), spec.dimension, spec.metric)
        case QuantizedVectorSpec():
            return QuantizedVectorColumn(name, spec.record_bytes)
        case BinaryDescriptorSpec():
            return BinaryDescriptorColumn(name)


def get_extractor_versions(settings: Settings) -> dict[str, int]:
    """Return this release's extractor version for each column that `settings` enables."""
    return {extractor.name: extractor.version for extractor in get_enabled_extractors(settings)}


def _get_current_versions() -> dict[str, int]:
    return {name: extractor.version for name, extractor in get_all_extractors().items()}


def _is_readable_version(column_name: str, version: int) -> bool:
    """Return whether `version` is an earlier one whose values can be mixed with this release's."""
    extractor = get_all_extractors().get(column_name)
    return extractor is not None and version in extractor.readable_versions


def has_outdated_versions(recorded_versions: Iterable[tuple[str, int]]) -> bool:
    """Return whether a column has an earlier, readable version, which makes all image rows outdated."""
    return any(_is_readable_version(name, version) for name, version in recorded_versions)


def has_outdated_values(values: RowValues, settings: Settings) -> bool:
    """Return whether a validated row has a value of an earlier extractor version."""
    return any(
        (value := values.get(extractor.name)) and extractor.is_outdated_value(value)
        for extractor in get_enabled_extractors(settings)
    )


def find_outdated_row_ids(snapshot: Snapshot) -> Positions:
    """Return the ascending ids of the live rows that a refresh would recompute, without reading each row."""
    if has_outdated_versions(snapshot.extractor_versions):
        return find_image_row_ids(snapshot)
    return np.flatnonzero(snapshot.catalog.get_outdated_mask(snapshot.state.next_row_id))


def upgrade_extractor_versions(
    transaction: WriteTransaction, replaced_segment_names: Container[str] = ()
) -> None:
    """Record this release's version for each column with a readable one, and mark the rows as outdated.

    A transaction that writes extracted features calls this before it changes any row.

    Args:
        transaction: The transaction.
        replaced_segment_names: The segments that it re-extracts, which are not read.
    """
    versions = transaction.state.extractor_versions
    if has_outdated_versions(versions.items()):
        snapshot, current_versions = transaction.get_initial_snapshot(), _get_current_versions()
        transaction.mark_outdated_rows(find_image_row_ids(snapshot, replaced_segment_names))
        transaction.state.extractor_versions = {
            name: current_versions[name] if _is_readable_version(name, version) else version
            for name, version in versions.items()
        }


def find_version_mismatches(
    recorded_versions: Iterable[tuple[str, int]], column_names: Container[str] | None = None
) -> dict[str, int]:
    """Return the recorded versions that this release cannot read, among `column_names` or all columns."""
    current_versions = _get_current_versions()
    return {
        name: version
        for name, version in recorded_versions
        if version != current_versions.get(name)
        and not _is_readable_version(name, version)
        and (column_names is None or name in column_names)
    }


def require_current_extractors(
    name: str,
    recorded_versions: Iterable[tuple[str, int]],
    column_names: Container[str] | None = None,
    *,
    remedy: str = "Run `qbli rebuild` to recompute the descriptors from the original images",
) -> None:
    """Raise `CollectionError` if the collection or export `name` has a version mismatch."""
    if mismatches := find_version_mismatches(recorded_versions, column_names):
        current_versions = _get_current_versions()
        details = "; ".join(
            f"column {column!r} has extractor version {version}, "
            f"and this release has version {current_versions.get(column)}"
            for column, version in mismatches.items()
        )
        if any(version > current_versions.get(column, 0) for column, version in mismatches.items()):
            remedy = "Upgrade qbli-faiss"
        raise CollectionError(f"{name}: {details}. {remedy}.")


def validate_column_values(values: RowValues, settings: Settings) -> None:
    """Validate an imported row, because the kernels that read it do not check bounds.

    Every column except the signatures may be empty, as it is after `add_signatures`.

    Raises:
        ArgumentError: A value is malformed, or only one of the thumbnail and the layouts is present.
    """
    for extractor in get_enabled_extractors(settings):
        name, value = extractor.name, values.get(extractor.name, b"")
        if not value and name != SIGNATURES:
            continue
        spec = _get_column_spec(cast(Hashable, extractor), settings)
        if isinstance(spec, DenseVectorSpec):
            validate_vectors(
                np.frombuffer(value, np.float32), (len(spec.index_names) * spec.dimension,), name
            )
        if not (_has_valid_size(value, spec) and extractor.is_valid_value(value)):
            raise ArgumentError(f"the value of column {name!r} ({len(value)} bytes) is not valid")
    if bool(values[THUMBNAILS]) != bool(values[LAYOUTS]):
        raise ArgumentError(f"columns {THUMBNAILS!r} and {LAYOUTS!r} must be both present or both empty")


@cache
def _get_column_spec(extractor: FeatureExtractor, settings: Settings) -> ColumnSpec:
    """Cached, because the spec of the signatures takes longer to build than a row to validate."""
    return extractor.get_column_spec(settings)


def _has_valid_size(value: bytes, spec: ColumnSpec) -> bool:
    match spec:
        case QuantizedVectorSpec():
            return len(value) % spec.record_bytes == 0
        case BinaryDescriptorSpec():
            return BinaryDescriptorColumn.is_valid_value(value)
        case _:
            return True


def serialize_settings(settings: Settings) -> dict[str, Any]:
    """Return the persisted record of `settings`."""
    record = serialize_fields(settings, SETTINGS_KEYS)
    if not settings.dropped_methods:
        del record["dropped_methods"]  # Release 0.1.0 rejects the key.
    return record


def deserialize_settings(record: Mapping[str, Any]) -> Settings:
    """Return the settings in a persisted record.

    Raises:
        ArgumentError: The record has an invalid value or an unregistered method.
    """
    fields = deserialize_fields(record, SETTINGS_KEYS)
    fields |= {name: validate_methods(fields.get(name, ())) for name in _METHOD_LIST_KEYS}
    return Settings(**fields)


def load_settings(snapshot: SnapshotReader) -> Settings:
    """Return the settings of `snapshot`. Deserialization is cached, because every search calls this."""
    record = snapshot.settings
    method_lists = {key: tuple(record.get(key, ())) for key in _METHOD_LIST_KEYS}
    return _deserialize_settings_cached(**{**record, **method_lists})


@cache
def _deserialize_settings_cached(**record: Any) -> Settings:
    return deserialize_settings(record)
