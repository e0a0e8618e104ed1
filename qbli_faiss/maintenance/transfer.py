"""Directories at fsspec URLs, which are written and read through a local temporary directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from qbli_faiss.errors import CollectionError, SourceError
from qbli_faiss.maintenance.import_export import MANIFEST_FILE_NAME
from qbli_faiss.models.entry import PathLike
from qbli_faiss.models.paths import is_url, make_absolute
from qbli_faiss.sources.object_storage import connect_url
from qbli_faiss.storage.environment import DATA_FILE_NAME
from qbli_faiss.storage.local_store import SHARD_MANIFEST_FILE_NAME

# An object store has no atomic rename. Without these files, an incomplete copy cannot be opened.
LAST_FILE_NAMES = (DATA_FILE_NAME, SHARD_MANIFEST_FILE_NAME, MANIFEST_FILE_NAME)


@contextmanager
def stage_output_directory(path: PathLike) -> Iterator[Path]:
    """Yield the local directory to create. For a URL, upload it if the block succeeds.

    Raises:
        CollectionError: The URL exists.
        SourceError: The upload failed.
    """
    if not is_url(path):
        yield Path(path).absolute()
        return
    _require_absent(url := make_absolute(path))
    with TemporaryDirectory(prefix="qbli-") as parent:
        yield (directory := Path(parent, "output"))
        _require_absent(url)
        _upload_directory(directory, url)


@contextmanager
def stage_input_directory(path: PathLike) -> Iterator[Path]:
    """Yield a local directory with the files at the top level of `path`, or raise `SourceError`."""
    if not is_url(path):
        yield Path(path).absolute()
        return
    with TemporaryDirectory(prefix="qbli-") as directory:
        with connect_url(make_absolute(path)) as (file_system, root):
            file_system.invalidate_cache()
            file_system.info(f"{root}/{MANIFEST_FILE_NAME}")  # Fails early for a directory of anything else.
            for info in file_system.ls(root, detail=True):
                if info["type"] == "file" and not info["name"].endswith("/"):
                    file_system.get_file(info["name"], str(Path(directory, Path(info["name"]).name)))
        yield Path(directory)


def _require_absent(url: str) -> None:
    with connect_url(url) as (file_system, root), suppress(FileNotFoundError):
        file_system.invalidate_cache()
        if file_system.ls(root):
            raise CollectionError(f"{url} exists, and is never overwritten. Choose a new URL, or delete it.")


def _upload_directory(directory: Path, url: str) -> None:
    paths = sorted(filter(Path.is_file, directory.rglob("*")), key=lambda path: path.name in LAST_FILE_NAMES)
    targets = {str(path): path.relative_to(directory).as_posix() for path in paths}
    last_count = sum(path.name in LAST_FILE_NAMES for path in paths)
    try:
        with connect_url(url) as (file_system, root):
            for sources in (list(targets)[:-last_count], list(targets)[-last_count:]):
                file_system.put(sources, [f"{root}/{targets[source]}" for source in sources])
    except BaseException:
        with suppress(SourceError), connect_url(url) as (file_system, root):
            for target in reversed(targets.values()):
                with suppress(FileNotFoundError):
                    file_system.rm_file(f"{root}/{target}")
        raise
