import gzip
import io
import os
import random
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from qbli_faiss.errors import SourceError
from qbli_faiss.sources.base import SkippedFile, SourceFile, UnreadableFile
from qbli_faiss.sources.files import SourceReader, list_files

ARCHIVE_FORMATS = ["zip", "tar", "gz", "bz2", "xz", "zst", "zip-zstd"]


def make_png_bytes(seed=0):
    return b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(20_000)


def write_archive(path, archive_format, members):
    if archive_format.startswith("zip"):
        compression = zipfile.ZIP_DEFLATED if archive_format == "zip" else zipfile.ZIP_ZSTANDARD
        with zipfile.ZipFile(path, "w", compression) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    else:
        with tarfile.open(path, "w" if archive_format == "tar" else f"w:{archive_format}") as archive:
            for name, data in members.items():
                info = tarfile.TarInfo(name)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return path


def list_file_types(source, **options):
    return [(os.path.relpath(file.path, source), type(file)) for file in list_files(source, **options)]


def test_list_files_traverses_directory_in_name_order(tmp_path):
    (tmp_path / "b").mkdir()
    for name, data in {"c.JPG": b"", "b/scan": make_png_bytes(), "a.csv": b"path", "._c.JPG": b"x"}.items():
        (tmp_path / name).write_bytes(data)
    write_archive(tmp_path / "d.tar", "tar", {"%PDF-1.4.pdf": b"%PDF-1.4"})
    os.mkfifo(tmp_path / "e.png")
    assert list_file_types(tmp_path) == [
        ("._c.JPG", SkippedFile),
        ("a.csv", SkippedFile),
        ("b/scan", SourceFile),
        ("c.JPG", SourceFile),
        ("d.tar", SkippedFile),
        ("e.png", SkippedFile),
    ]


def test_list_files_follows_symlinks_without_cycles(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/a.png").write_bytes(make_png_bytes())
    links = {
        "real/up": "..",
        "alias": "real",
        "missing.png": "nowhere",
        "missing.txt": "nowhere",
        "self": "self",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    assert list_file_types(tmp_path) == [
        ("alias/a.png", SourceFile),
        ("missing.png", UnreadableFile),
        ("missing.txt", SkippedFile),
        ("real/a.png", SourceFile),
        ("self", SkippedFile),
    ]


def test_list_files_accepts_any_explicit_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "notes.gz"
    path.write_bytes(gzip.compress(b"words"))
    assert list(list_files("notes.gz")) == [
        SourceFile(str(path), path.stat().st_size, path.stat().st_mtime_ns, None)
    ]
    assert list_file_types(
        write_archive(tmp_path / "a.zip", "zip", {"a.png": make_png_bytes()}), archives=False
    ) == [(".", SourceFile)]


def test_list_files_reports_missing_source(tmp_path):
    path = str(tmp_path / "missing")
    assert list(list_files(path)) == [UnreadableFile(path, f"{path}: No such file or directory")]
    assert [type(file) for file in list_files("")] == [UnreadableFile]


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS)
def test_list_files_detects_archive_by_content_and_streams_members(tmp_path, archive_format):
    members = {
        "./z.png": make_png_bytes(1),
        "in\\scan": make_png_bytes(2),
        "../../up.png": make_png_bytes(3),
        "/abs.png": make_png_bytes(4),
    }
    skipped_members = {"notes.txt": b"words", "__MACOSX/z.png": b"x", "in/._z.png": b"x"}
    archive = write_archive(tmp_path / "pictures.jpg", archive_format, members | skipped_members)
    contents = {file.path: file.read() for file in list_files(archive) if isinstance(file, SourceFile)}
    assert list(contents) == [f"{archive}/{name}" for name in ("z.png", "in/scan", "up.png", "abs.png")]
    assert list(contents.values()) == list(members.values())
    assert list_file_types(archive)[4:] == [(name, SkippedFile) for name in skipped_members]


@pytest.mark.parametrize(
    ("archive_format", "size"), [("tar", 30_000), ("tar", 20_992), ("tar", 21_000), ("gz", 35_000)]
)
def test_list_files_yields_members_before_tar_truncation(tmp_path, archive_format, size):
    archive = write_archive(
        tmp_path / "a", archive_format, {f"{index}.png": make_png_bytes(index) for index in range(3)}
    )
    os.truncate(archive, size)
    files = list_files(archive)
    assert next(files).read() == make_png_bytes(0)
    assert list(files)[-1].error.startswith(f"{archive}: the archive is corrupt, truncated")


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS)
def test_list_files_reports_truncated_archive_without_raising(tmp_path, archive_format):
    archive = write_archive(
        tmp_path / f"a.tar.{archive_format}",
        archive_format,
        {"a.png": make_png_bytes(1), "b": make_png_bytes(2)},
    )
    archive_bytes = archive.read_bytes()
    for size in range(600, 40_000, 3_001):
        archive.write_bytes(archive_bytes[:size])
        assert list_file_types(archive)[-1] == (".", UnreadableFile)


def test_list_files_isolates_corrupt_zip_member(tmp_path):
    archive = write_archive(
        tmp_path / "a.zip", "zip", {"a.png": make_png_bytes(1), "b.png": make_png_bytes(2)}
    )
    data = bytearray(archive.read_bytes())
    data[5_000] ^= 1
    archive.write_bytes(data)
    files = list_files(archive)
    with pytest.raises(SourceError, match=r"a\.png: the archive is corrupt"):
        next(files).read()
    assert next(files).read() == make_png_bytes(2)


def test_list_files_rejects_encrypted_oversized_and_duplicate_members(tmp_path, monkeypatch):
    monkeypatch.setattr("qbli_faiss.sources.archive.MAX_MEMBER_BYTES", 100)
    members = {"locked.png": b"x", "big.png": make_png_bytes(), "a.png": b"x", "./a.png": b"y"}
    archive = write_archive(tmp_path / "a.zip", "zip", members)
    data = bytearray(archive.read_bytes())
    data[data.index(b"PK\x01\x02") + 8] |= 1
    archive.write_bytes(data)
    encrypted, oversized, _, duplicate = list_files(archive)
    assert "encrypted" in encrypted.error
    assert "member limit of 100" in oversized.error
    assert "duplicate archive member" in duplicate.error


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS)
def test_read_file_supports_any_order_and_threads(tmp_path, archive_format):
    (tmp_path / "plain.png").write_bytes(make_png_bytes())
    expected = {str(tmp_path / "plain.png"): make_png_bytes()}
    for name in "ab":
        members = {f"in/{index}.png": make_png_bytes(f"{name}{index}") for index in range(4)}
        write_archive(tmp_path / name, archive_format, members)
        expected |= {f"{tmp_path}/{name}/{member}": data for member, data in members.items()}
    paths = [*expected, *reversed(expected)]
    with SourceReader() as reader, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reader.read_file, paths)) == [expected[path] for path in paths]
        for missing_path in ("missing.png", "a/missing.png", "plain.png/a.png"):
            with pytest.raises(SourceError, match=missing_path):
                reader.read_file(f"{tmp_path}/{missing_path}")


def test_read_file_reads_compressed_tar_in_one_pass(tmp_path, monkeypatch):
    archive = write_archive(
        tmp_path / "a", "gz", {f"scan{index}": make_png_bytes(index) for index in range(20)}
    )
    rewinds = []
    rewind = gzip._GzipReader._rewind
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda self: rewinds.append(rewind(self)))
    with SourceReader() as reader:
        assert all(file.read() == reader.read_file(file.path) for file in list_files(archive))
    assert not rewinds


@pytest.mark.parametrize("archive_format", ["zst", "zip-zstd"])
@pytest.mark.parametrize("name", ["a.png", "a"])
def test_list_files_reports_corrupt_zstd_frame(tmp_path, archive_format, name):
    archive = write_archive(tmp_path / "a.tar.zst", archive_format, {name: make_png_bytes()})
    data = bytearray(archive.read_bytes())
    data[data.index(b"\x28\xb5\x2f\xfd") + 4] |= 8  # A reserved bit of the frame header.
    archive.write_bytes(data)
    with pytest.raises(SourceError, match=r"a\.tar\.zst.*: the archive is corrupt"):
        for file in list_files(archive):
            if isinstance(file, UnreadableFile):
                raise SourceError(file.error)
            file.read()


def test_list_files_reads_tar_after_skippable_zstd_frame(tmp_path):
    archive = write_archive(tmp_path / "a", "zst", {"a.png": make_png_bytes()})
    archive.write_bytes(b"\x50\x2a\x4d\x18\4\0\0\0size" + archive.read_bytes())
    assert [file.read() for file in list_files(archive)] == [make_png_bytes()]


def test_list_files_decodes_zip_names_with_and_without_utf8_flag(tmp_path):
    archive = write_archive(
        tmp_path / "a.zip", "zip", dict.fromkeys(["cafXX.png", "thY.png", "├⌐.png"], b"x")
    )
    data = archive.read_bytes().replace(b"cafXX", "café".encode()).replace(b"thY", "thé".encode("cp437"))
    archive.write_bytes(data)
    assert [name for name, _ in list_file_types(archive)] == ["café.png", "thé.png", "├⌐.png"]
