import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from support.commands import invoke_command
from support.images import encode_multipage_tiff, make_random_signatures, make_test_image

from qbli_faiss import Collection, CollectionError, DamageError, Item, SourceError, UnreadPicturesError
from qbli_faiss.maintenance import import_export
from qbli_faiss.storage.catalog import ID_PREFIX, POSTING_PREFIX

pytestmark = pytest.mark.usefixtures("disabled_fsync")


@pytest.fixture
def populated_collection(collection, image_directory):
    """14 entries: 00.png to 11.png, and the two pages of book.tif."""
    (image_directory / "book.tif").write_bytes(
        encode_multipage_tiff(make_test_image(20), make_test_image(21))
    )
    collection.add_many(image_directory, relative_to=image_directory)
    collection.update("03.png", {"title": "Vase"})
    return collection


@pytest.fixture
def full_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))


def run_test_queries(collection):
    return [
        collection.search(make_test_image(seed), 4, method=method).to_json()
        for seed in (3, 21)
        for method in ("auto", "signature")
    ]


def flip_bit(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("settings", [{"metric": "l2"}, {"wavelet": "haar", "levels": 4, "step": 5}])
def test_rebuild_results_equal_those_of_new_collection(
    populated_collection, image_directory, tmp_path, settings
):
    reference = Collection.create(tmp_path / "reference", **settings)
    reference.add_many(image_directory, relative_to=image_directory)
    reference.update("03.png", {"title": "Vase"})
    if "metric" in settings:  # This change must not need the originals.
        shutil.rmtree(image_directory)
    assert populated_collection.rebuild(**settings).count == 14
    assert run_test_queries(populated_collection) == run_test_queries(reference)
    assert populated_collection.check().ok
    assert len(list(populated_collection.path.rglob("*.faiss"))) == len(
        populated_collection.settings.percents
    )


def test_rebuild_rejects_missing_and_modified_originals_unless_dropped(
    populated_collection, image_directory, qbli
):
    collection, expected_results = populated_collection, run_test_queries(populated_collection)
    (image_directory / "01.png").unlink()
    make_test_image(99).save(image_directory / "02.png")
    with pytest.raises(UnreadPicturesError) as exception_info:
        collection.rebuild(step=5)
    assert [failure.name for failure in exception_info.value.failures] == ["01.png", "02.png"]
    assert "02.png: has changed" in qbli("rebuild", collection.path, "--step", 5, status=1).stderr
    assert run_test_queries(collection) == expected_results
    assert collection.settings.step == 1
    report = json.loads(
        invoke_command("rebuild", collection.path, "--step", 5, "--drop-missing", "--json").stdout
    )
    assert (report["count"], len(report["dropped"]), collection.settings.step) == (12, 2, 5)
    assert collection.check().ok


def test_rebuild_reads_moved_sources_from_relative_to(populated_collection, image_directory):
    moved_directory = image_directory.rename(image_directory.with_name("moved"))
    populated_collection.rebuild(step=10, relative_to=moved_directory)
    assert populated_collection.settings.step == 10


def test_rebuild_resumes_from_checkpoint_after_interrupt(collection):
    collection.add_many(Item(str(seed), make_test_image(seed)) for seed in range(12))
    loaded_ids = []

    def load_original(entry):
        if len(loaded_ids) == 7:
            loaded_ids.append(None)
            raise KeyboardInterrupt
        loaded_ids.append(entry.id)
        return make_test_image(int(entry.id))

    with pytest.raises(KeyboardInterrupt):
        collection.rebuild(levels=4, load=load_original, workers=1)
    collection.remove("2")
    collection.add(make_test_image(12), "12")
    collection.rebuild(levels=4, load=load_original, workers=1)
    assert loaded_ids[8:] == ["7", "8", "9", "10", "11", "12"]
    assert collection.check().ok
    assert not (collection.path / "staging").exists()


@pytest.mark.parametrize("new_settings", [{"step": 5}, {"metric": "l2"}])
def test_rebuild_rejects_insufficient_disk_space(populated_collection, full_disk, new_settings):
    expected_settings = populated_collection.settings
    with pytest.raises(CollectionError, match="free_bytes=1,000"):
        populated_collection.rebuild(**new_settings)
    assert populated_collection.settings == expected_settings


def test_backup_rejects_insufficient_disk_space(populated_collection, full_disk, tmp_path):
    with pytest.raises(CollectionError, match="free_bytes=1,000"):
        populated_collection.backup(tmp_path / "backup")
    assert not (tmp_path / "backup").exists()


def test_check_reports_flipped_bit_in_any_segment_file(populated_collection):
    paths = list(populated_collection.path.glob("segments/*/*"))
    assert paths
    for path in paths:
        for offset in (0, None, -1):
            flip_bit(path, offset)
            assert populated_collection.check().damage == (f"{path} does not match its checksum",)
            flip_bit(path, offset)
    assert populated_collection.check().ok


def test_rebuild_backup_and_export_reject_corrupt_segment(populated_collection, tmp_path):
    populated_collection.add(make_test_image(30), "later")
    flip_bit(next(populated_collection.path.glob("segments/*/p07.faiss")))
    output_directory = tmp_path / "output"
    for operation in (
        populated_collection.rebuild,
        lambda: populated_collection.backup(output_directory),
        lambda: populated_collection.export(output_directory),
    ):
        with pytest.raises(DamageError, match="p07"):
            operation()
    assert not output_directory.exists()


@pytest.mark.parametrize("file_name", ["rows.npy", "p50.faiss", "thumbnails.npy", None])
def test_repair_reextracts_corrupt_segment(populated_collection, file_name):
    populated_collection.remove("05.png")
    expected_results = run_test_queries(populated_collection)
    segment_directory = next(populated_collection.path.glob("segments/*"))
    if file_name:
        flip_bit(segment_directory / file_name)
    else:
        shutil.rmtree(segment_directory)
    for options, expected_status, expected_text in (([], 1, "damaged"), (["--repair"], 0, "repaired")):
        result = invoke_command("check", populated_collection.path, *options)
        assert (result.exit_code, expected_text in result.stdout) == (expected_status, True)
    assert run_test_queries(populated_collection) == expected_results
    assert len(populated_collection) == 13


def test_repair_salvages_intact_signatures_of_entry_without_image(populated_collection):
    collection, signatures = populated_collection, make_random_signatures(1)
    collection.add_signatures(["signature-only"], signatures)
    collection.rebuild()
    flip_bit(next(collection.path.glob("segments/*/thumbnails.npy")))
    assert collection.check(repair=True).ok
    assert collection.search_signature(signatures[0, 0], 1)[0].id == "signature-only"
    flip_bit(next(collection.path.glob("segments/*/p01.faiss")))
    with pytest.raises(UnreadPicturesError, match="signature-only"):
        collection.check(repair=True)


@pytest.mark.parametrize("key_prefix", [ID_PREFIX, POSTING_PREFIX])
def test_repair_rebuilds_deleted_catalog_index(populated_collection, key_prefix):
    with populated_collection._store.begin_transaction() as transaction:
        transaction.catalog.delete_prefix(key_prefix)
    assert not populated_collection.check().ok
    assert populated_collection.check(repair=True).repaired
    assert [entry.id for entry in populated_collection.list(text="vase")] == ["03.png"]
    assert populated_collection.get("03.png").metadata == {"title": "Vase"}


def test_import_results_equal_those_of_exported_collection(populated_collection, image_directory, tmp_path):
    populated_collection.remove("00.png")
    populated_collection.add_signatures(["surrogate \udcff"], make_random_signatures(1))
    assert invoke_command("export", populated_collection.path, tmp_path / "export").exit_code == 0
    assert invoke_command("import", tmp_path / "export", tmp_path / "imported").exit_code == 0
    imported = Collection.open(tmp_path / "imported")
    assert run_test_queries(imported) == run_test_queries(populated_collection)
    assert list(imported) == list(populated_collection)
    assert np.load(tmp_path / "export/signatures.npy").shape == (14, 99, 19)
    assert imported.add_many(image_directory, relative_to=image_directory).unchanged == 12


def test_import_spans_batches_and_names_the_invalid_line(tmp_path, monkeypatch):
    monkeypatch.setattr(import_export, "IMPORT_BATCH_ROWS", 10)
    monkeypatch.setattr(import_export, "VALIDATION_BATCH_ROWS", 3)
    signatures = make_random_signatures(25, shape=(9, 19))
    with Collection.create(tmp_path / "source", step=10) as collection:
        collection.add_signatures([f"{index:02}" for index in range(25)], signatures)
        collection.export(tmp_path / "export")
    with Collection.import_from(tmp_path / "export", tmp_path / "imported") as imported:
        imported.export(tmp_path / "second-export")
    for path in (tmp_path / "export").iterdir():
        assert (tmp_path / "second-export" / path.name).read_bytes() == path.read_bytes(), path.name

    signatures[17] = np.nan
    np.save(tmp_path / "export/signatures.npy", signatures)
    with pytest.raises(SourceError, match=r"entries\.jsonl, line 18: signatures must be finite"):
        Collection.import_from(tmp_path / "export", tmp_path / "invalid")


@pytest.mark.parametrize(
    ("file_name", "corrupt_data"),
    [
        ("collection.json", lambda data: data[:20]),
        ("entries.jsonl", lambda data: data[: data.rindex(b'{"id')]),
        ("entries.jsonl", lambda data: data.replace(b"01.png", b"02.png")),
        ("entries.jsonl", lambda data: data.replace(b'"width": 300', b'"width": "wide"')),
        ("entries.jsonl", lambda data: data.replace(b'"width": 300', b'"width": -300')),
        ("signatures.npy", lambda data: data[:-4]),
        ("signatures.npy", lambda data: data[:-4] + np.float32("nan").tobytes()),
        ("layouts.npy", lambda data: data[:-1] + b"\xff"),
    ],
)
def test_import_rejects_corrupt_export(populated_collection, tmp_path, file_name, corrupt_data):
    populated_collection.export(tmp_path / "export")
    path = tmp_path / "export" / file_name
    path.write_bytes(corrupt_data(path.read_bytes()))
    with pytest.raises(SourceError, match="export/"):
        Collection.import_from(tmp_path / "export", tmp_path / "imported")
    assert not list(tmp_path.glob("*imported*"))
