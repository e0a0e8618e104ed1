"""Sources, queries, metadata files and copies at URLs, on an S3-compatible server."""

import io
import sys
import tarfile
import uuid
from pathlib import Path
from zipfile import ZipFile

import fsspec
import pytest
import s3fs
from support.images import encode_image, make_test_image
from support.servers import require_program, serve_in_thread
from typer.testing import CliRunner

from qbli_faiss import Collection, CollectionError, Item, SourceError, compare_images
from qbli_faiss.cli import app
from qbli_faiss.client import Client
from qbli_faiss.service import create_app
from qbli_faiss.sources import object_storage
from tools.benchmarks.local_s3 import SECRET_KEY, run_s3_server


@pytest.fixture(scope="module")
def s3_config(tmp_path_factory):
    require_program("rclone")
    with run_s3_server(tmp_path_factory.mktemp("s3")) as config:
        yield config


@pytest.fixture
def s3(s3_config, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3_config)
    monkeypatch.setattr(object_storage, "LIST_PAGE_SIZE", 2)
    return fsspec.filesystem("s3")


@pytest.fixture
def bucket(s3):
    """A bucket with the images scans/0.png to scans/3.png."""
    s3.mkdir(url := f"s3://b{uuid.uuid4().hex}")
    s3.pipe({f"{url}/scans/{seed}.png": encode_image(make_test_image(seed)) for seed in range(4)})
    return url


@pytest.fixture
def s3_calls(monkeypatch):
    """Record the name and key of each request."""
    calls, call_s3 = [], s3fs.S3FileSystem._call_s3

    async def record_call(self, method, *args, **kwargs):
        calls.append((method, kwargs.get("Key")))
        return await call_s3(self, method, *args, **kwargs)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", record_call)
    s3fs.S3FileSystem.clear_instance_cache()
    yield calls
    s3fs.S3FileSystem.clear_instance_cache()


def list_downloads(calls):
    return sorted(key for method, key in calls if method == "get_object")


def test_only_changed_objects_are_downloaded_again(collection, s3, bucket, s3_calls):
    s3.pipe(
        {f"{bucket}/scans/notes.txt": b"notes", f"{bucket}/scans/é #/plain": encode_image(make_test_image(4))}
    )
    s3.pipe(f"{bucket}/objects.csv", b"path,id,title\nscans/1.png,C.1,Vase\n")
    options = {"metadata_file": f"{bucket}/objects.csv"}

    report = collection.add_many(f"{bucket}/scans/", **options)

    assert (report.added, report.passed_over, report.failures) == (5, 1, ())
    entry = collection.get("C.1")
    assert (entry.source, entry.metadata) == (f"{bucket}/scans/1.png", {"title": "Vase"})
    assert entry.version == s3.info(entry.source)["ETag"].strip('"')
    s3.pipe(f"{bucket}/scans/2.png", encode_image(make_test_image(9)))
    s3_calls.clear()
    report = collection.add_many(Path(f"{bucket}/scans"))
    assert (report.updated, report.unchanged, list_downloads(s3_calls)) == (1, 4, ["scans/2.png"])
    assert collection.search(f"{bucket}/scans/2.png")[0].id == f"{bucket}/scans/2.png"
    assert not any(SECRET_KEY.encode() in path.read_bytes() for path in collection.path.rglob("*.*"))


def test_items_and_clients_take_urls(collection, bucket, s3_calls):
    with serve_in_thread(create_app(collection, writable=True)) as url, Client(url) as client:
        for backend in (collection, client):
            items = [Item(f"{type(backend)}{seed}", f"{bucket}/scans/{seed}.png") for seed in (0, 1, 7)]
            (failure,) = backend.add_many(items).failures
            assert str(failure.error) == f"{bucket}/scans/7.png: no such file"
            s3_calls.clear()
            assert backend.add_many(items).unchanged == 2 and not list_downloads(s3_calls)
        assert client.add_many(bucket).added == 4 and client.search(f"{bucket}/scans/3.png")[0].match
    assert compare_images(f"{bucket}/scans/0.png", make_test_image(0)).match


def test_rebuild_and_previews_reread_objects_and_archives(collection, s3, bucket):
    content = encode_image(make_test_image(5))
    with ZipFile(zip_buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a/jug.png", content)
    with tarfile.open(fileobj=(tar_buffer := io.BytesIO()), mode="w:gz") as archive:
        (info := tarfile.TarInfo("jug.png")).size = len(content)
        archive.addfile(info, io.BytesIO(content))
    s3.pipe({f"{bucket}/more.zip": zip_buffer.getvalue(), f"{bucket}/more.tgz": tar_buffer.getvalue()})
    sources = [f"{bucket}/{name}" for name in ("scans", "more.zip", "more.tgz")]

    assert collection.add_many(sources, relative_to=bucket).added == 6
    assert collection.rebuild(wavelet="haar").count == 6
    assert collection.original("more.zip/a/jug.png", 400).size == (300, 220)


def test_failed_listing_prunes_nothing(collection, s3, bucket, s3_config, monkeypatch):
    collection.add_many(f"{bucket}/scans")
    s3.rm_file(f"{bucket}/scans/0.png")
    call_s3 = s3fs.S3FileSystem.call_s3

    def fail_after_first_page(self, method, **kwargs):
        if "ContinuationToken" in kwargs:
            raise ConnectionError("connection reset")
        return call_s3(self, method, **kwargs)

    for is_denied in (True, False):
        with monkeypatch.context() as patch:
            if is_denied:
                patch.setitem(fsspec.config.conf, "s3", s3_config | {"secret": "wrong"})
            else:
                patch.setattr(s3fs.S3FileSystem, "call_s3", fail_after_first_page)
            s3fs.S3FileSystem.clear_instance_cache()
            report = collection.sync(f"{bucket}/scans", force=True)
        assert (report.removed, report.failed, report.unchanged) == ((), 1, 0 if is_denied else 2)
    s3fs.S3FileSystem.clear_instance_cache()
    assert collection.add_many(f"{bucket}/scans", prune=True, force=True).removed == (
        f"{bucket}/scans/0.png",
    )


def test_backup_and_export_to_urls(collection, s3, bucket, tmp_path):
    collection.add(make_test_image(0), "a")
    for arguments in (
        ["backup", collection.path, f"{bucket}/backup"],
        ["export", collection.path, f"{bucket}/export"],
        ["import", f"{bucket}/export", tmp_path / "imported"],
        ["search", tmp_path / "imported", f"{bucket}/scans", "--report", tmp_path / "report.html"],
    ):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.exception
    assert (tmp_path / "report.html").read_text().count('alt="Page 1 of the query"') == 4
    s3.get(f"{bucket}/backup", str(tmp_path / "restored"), recursive=True)
    with Collection.open(tmp_path / "restored") as restored:
        restored.add(make_test_image(1), "b")
        assert restored.rebuild().count == 2 and restored.check()
    with pytest.raises(CollectionError, match="never overwritten"):
        collection.backup(f"{bucket}/scans")


def test_other_file_systems(collection, image_directory, tmp_path):
    (image_directory / "README").write_text("not an image")
    with ZipFile(tmp_path / "more.zip", "w") as archive:
        archive.writestr("a/jug.png", encode_image(make_test_image(20)))
        archive.writestr("a/README", "not an image")

    report = collection.add_many([image_directory.as_uri(), f"zip://::{tmp_path}/more.zip"])

    assert (report.added, report.passed_over, report.failures) == (13, 2, ())
    assert collection.original(f"zip://a/jug.png::{tmp_path}/more.zip", 100).width == 100
    assert collection.add_many(image_directory.as_uri()).unchanged == 12


@pytest.mark.parametrize(
    "url", ["memory://user:hunter2@host/a.png", "memory://host/a.png?X-Amz-Signature=hunter2"]
)
def test_credentials_in_a_url_are_refused_and_not_printed(collection, url):
    failures = collection.add_many([url, Item("a", url), Item(None, url, version=1)]).failures
    with pytest.raises(SourceError) as error:
        collection.search(url)

    messages = [str(error.value), *(str(failure.to_json()) for failure in failures)]
    assert len(messages) == 4 and all("credentials" in text and "hunter2" not in text for text in messages)


@pytest.mark.parametrize(
    ("module", "url", "extra"), [("s3fs", "s3://b/a", "s3"), ("fsspec", "memory://a", "remote")]
)
def test_missing_extra_is_named(collection, monkeypatch, module, url, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"qbli-faiss[{extra}]" in str(collection.add_many(url).failures[0].error)
