"""An interrupted create, import or backup can be repeated, and no collection is at a URL."""

import os
import re
import shutil
from pathlib import Path

import pytest
from support.images import make_random_signatures
from typer.testing import CliRunner

from qbli_faiss import ArgumentError, Collection, CollectionError
from qbli_faiss.cli import app


def list_paths(directory):
    return sorted(directory.rglob("*"))


@pytest.mark.parametrize("shard_count", [None, 2])
@pytest.mark.parametrize("operation", ["create", "import", "backup"])
def test_interrupted_operation_can_be_repeated(tmp_path, monkeypatch, operation, shard_count):
    source = Collection.create(tmp_path / "source", shards=shard_count, step=10)
    source.add_signatures(["a"], make_random_signatures(1, shape=(9, 19)))
    source.export(tmp_path / "export")
    run_operation = {
        "create": lambda path: Collection.create(path, shards=shard_count),
        "import": lambda path: Collection.import_from(tmp_path / "export", path, shards=shard_count),
        "backup": source.backup,
    }[operation]
    parent, crash_directories, rename = tmp_path / "parent", [], os.rename

    def copy_and_rename(*args):
        crash_directories.append(shutil.copytree(parent, tmp_path / f"crash{len(crash_directories)}"))
        rename(*args)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", copy_and_rename)
        run_operation(parent / "new")
    assert crash_directories
    for directory in crash_directories:
        run_operation(directory / "new")
        assert len(Collection.open(directory / "new")) == (operation != "create")
        assert not list(directory.rglob(".*"))


@pytest.mark.parametrize("file_name", ["notes.txt", "shards/notes.txt", "shards/000/catalog/notes.txt", None])
def test_create_never_deletes_user_files_or_entries(tmp_path, file_name):
    with Collection.create(tmp_path, shards=2) as collection:
        if file_name:
            (tmp_path / file_name).write_text("text")
        else:
            collection.add_signatures(["a"], make_random_signatures(1))
    (tmp_path / "shards.json").unlink()
    expected_paths = list_paths(tmp_path)
    with pytest.raises(CollectionError, match="contains other files"):
        Collection.create(tmp_path, shards=2)
    assert list_paths(tmp_path) == expected_paths


@pytest.mark.parametrize(
    "url", ["s3://bucket/release", "file:///release", "simplecache::s3://bucket/release"]
)
def test_url_is_rejected(collection, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    collection.export("export")
    expected_paths = list_paths(tmp_path)
    for function in (
        Collection.create,
        Collection.open,
        lambda path: Collection.import_from("export", path),
    ):
        for path in (url, Path(url)):
            with pytest.raises(ArgumentError, match=f"^{re.escape(url)} is a URL"):
                function(path)
    for arguments in (
        ["create"],
        ["info"],
        ["import", "export"],
    ):
        assert str(CliRunner().invoke(app, [*arguments, url]).exception).startswith(f"{url} is a URL")
    assert list_paths(tmp_path) == expected_paths


def test_path_with_colon_is_local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("monday:12", tmp_path / "s3:/bucket"):
        assert Collection.create(path).path == tmp_path / path
