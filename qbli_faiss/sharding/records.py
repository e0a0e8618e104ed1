"""Small JSON files that are replaced atomically and durably."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

from qbli_faiss.errors import CollectionError, DamageError
from qbli_faiss.storage.filesystem import sync_path
from qbli_faiss.storage.segment_files import SegmentFiles


def get_temporary_path(path: Path) -> Path:
    """Return the file that an interrupted `save_record(path, ...)` can leave."""
    return path.with_name(f".{path.name}.new")


def save_record(path: Path, record: Mapping[str, object]) -> None:
    """Create or replace `path`. The caller excludes other writers."""
    temporary_path = get_temporary_path(path)
    temporary_path.unlink(missing_ok=True)
    SegmentFiles(path.parent, {}).write_file(temporary_path.name, [json.dumps(record).encode()])
    temporary_path.rename(path)
    sync_path(path.parent)


def load_record[Record](path: Path, record_type: Callable[..., Record]) -> Record | None:
    """Return the JSON object in `path` as a `record_type`, or None if the file does not exist."""
    try:
        return record_type(**json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CollectionError(f"{path}: {error.strerror}") from error
    except ValueError, TypeError:
        raise DamageError(f"{path} is damaged", "Restore a backup.") from None
