"""Version 1 thumbnails are counted as outdated, coexist with version 2, and are recomputed by a refresh."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from format_1_fixtures import assert_entries_match, assert_searches_match, extract_fixture
from PIL import Image
from support.images import make_test_image
from typer.testing import CliRunner

from qbli_faiss import Collection
from qbli_faiss.cli import app
from qbli_faiss.imaging import raster

IMAGE_ENTRY_COUNT = 11  # The twelfth entry has only signatures.
KILLED_REFRESH_SCRIPT = """
import os, signal, sys
from qbli_faiss import Collection
from qbli_faiss.maintenance import refresh

def kill_after_four_entries(completed_count, total_count):
    if completed_count == 4:
        os.kill(os.getpid(), signal.SIGKILL)

refresh.CHECKPOINT_INTERVAL_SECONDS = 0
Collection.open(sys.argv[1]).rebuild(refresh=True, relative_to=sys.argv[2], progress=kill_after_four_entries)
"""


@pytest.fixture(params=["plain", "sharded"])
def fixture(request, tmp_path):
    return extract_fixture(request.param, tmp_path)


@pytest.fixture
def collection(fixture):
    with Collection.open(fixture.collection_path) as collection:
        yield collection


def get_status(collection):
    info = collection.info()
    return info.outdated, info.format_version


def run_refresh(collection, fixture, **options):
    """Return the report, and the ids of the originals that were loaded."""
    loaded_ids = []

    def load_original(entry):
        loaded_ids.append(entry.original_id)
        return (fixture.originals / entry.source).read_bytes()

    return collection.rebuild(refresh=True, load=load_original, **options), sorted(loaded_ids)


def test_writes_without_a_new_thumbnail_keep_the_entries_outdated(fixture, collection):
    assert get_status(collection) == (IMAGE_ENTRY_COUNT, 1)
    shutil.rmtree(fixture.originals)

    collection.remove_many(["00.jpg", "09.jpg", "signature-only"])
    collection.add_signatures(["01.jpg"], np.ones((1, *collection.settings.shape)), replace=True)
    collection.rebuild(metric="l2")
    report, _ = run_refresh(collection, fixture, drop_methods=["keypoints"])

    assert (report.refreshed, len(report.skipped)) == (0, IMAGE_ENTRY_COUNT - 3)
    assert get_status(collection) == (IMAGE_ENTRY_COUNT - 3, 2)


def test_outdated_count_follows_writes_to_a_mixed_collection(fixture, collection):
    collection.add(fixture.originals / "03.jpg", "new")
    assert get_status(collection) == (IMAGE_ENTRY_COUNT, 2)

    collection.add(fixture.queries / "embedded.jpg", "05.jpg", replace=True)
    collection.remove_many(["00.jpg", "09.jpg", "signature-only"])
    collection.update("02.jpg", {"title": "Changed"})
    assert get_status(collection) == (IMAGE_ENTRY_COUNT - 3, 2)

    collection.rebuild(metric="l2")
    assert get_status(collection) == (IMAGE_ENTRY_COUNT - 3, 2)
    for query, expected_id in [("deleted.jpg", "new"), ("resized.jpg", "01.jpg")]:
        assert [hit.id for hit in collection.search(fixture.queries / query) if hit.match] == [expected_id]
    assert collection.check().ok


def test_export_and_import_keep_the_outdated_entries(fixture, collection, tmp_path):
    with Collection.import_from(fixture.export_path, tmp_path / "old") as imported:
        assert get_status(imported) == (IMAGE_ENTRY_COUNT, 2)
    collection.add(fixture.originals / "03.jpg", "new")  # upgrades only one shard

    collection.export(tmp_path / "export")

    assert json.loads((tmp_path / "export/collection.json").read_text())["version"] == 2
    with Collection.import_from(tmp_path / "export", tmp_path / "mixed", shards=3) as imported:
        assert get_status(imported) == (IMAGE_ENTRY_COUNT, 2)
        assert "new" not in run_refresh(imported, fixture, drop_methods=["keypoints"])[1]
        assert get_status(imported) == (0, 2)


def test_refresh_loads_each_outdated_original_once(fixture, collection):
    report, loaded_ids = run_refresh(collection, fixture)

    assert report.to_json() == {"count": 12, "dropped": [], "refreshed": IMAGE_ENTRY_COUNT, "skipped": []}
    assert loaded_ids == sorted({entry.original_id for entry in collection if entry.source})
    assert get_status(collection) == (0, 2)
    assert (collection.info().pending, collection.info().deleted) == (0, 0)
    assert_entries_match(collection, fixture)
    assert_searches_match(collection, fixture)
    assert collection.check().ok
    assert run_refresh(collection, fixture)[1] == []


def test_refresh_keeps_and_reports_entries_with_unavailable_originals(fixture, collection, tmp_path):
    (fixture.originals / "01.jpg").rename(tmp_path / "01.jpg")
    shutil.copy(fixture.originals / "00.jpg", fixture.originals / "08.jpg")

    report, _ = run_refresh(collection, fixture)

    errors = {failure.name: str(failure.error) for failure in report.skipped}
    assert (report.refreshed, sorted(errors)) == (IMAGE_ENTRY_COUNT - 2, ["01.jpg", "08.jpg"])
    assert "has changed" in errors["08.jpg"]
    assert collection.info().outdated == 2
    assert_entries_match(collection, fixture)
    assert_searches_match(collection, fixture)

    (tmp_path / "01.jpg").rename(fixture.originals / "01.jpg")
    report, loaded_ids = run_refresh(collection, fixture, drop_missing=True)

    assert loaded_ids == ["01.jpg", "08.jpg"]
    assert ([failure.name for failure in report.dropped], report.skipped) == (["08.jpg"], ())
    assert (report.count, collection.info().outdated) == (11, 0)
    assert collection.check().ok


def test_refresh_resumes_after_a_kill(tmp_path):
    fixture = extract_fixture("plain", tmp_path)
    command = [sys.executable, "-c", KILLED_REFRESH_SCRIPT, fixture.collection_path, fixture.originals]

    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL

    with Collection.open(fixture.collection_path) as collection:
        assert get_status(collection) == (IMAGE_ENTRY_COUNT - 4, 2)
        assert collection.check().ok
        _, loaded_ids = run_refresh(collection, fixture)
        assert loaded_ids == ["05.jpg", "06.jpg", "07.jpg", "08.jpg", "09.jpg", "document.tif"]
        assert_entries_match(collection, fixture)


@pytest.mark.parametrize("method", ["keypoints", "regions"])
def test_refresh_adds_a_column_despite_a_missing_original(tmp_path, method):
    fixture = extract_fixture("plain", tmp_path)
    with Collection.open(fixture.collection_path) as collection:
        run_refresh(collection, fixture, drop_methods=["keypoints"])
        (fixture.originals / "02.jpg").rename(tmp_path / "02.jpg")

        report, _ = run_refresh(collection, fixture, methods=[method])

        assert [failure.name for failure in report.skipped] == ["02.jpg"]
        assert collection.search(fixture.originals / "01.jpg", method=method)[0].id == "01.jpg"
        assert collection.search(tmp_path / "02.jpg")[0].id == "02.jpg"
        assert collection.check().ok
        collection.export(tmp_path / "export")

    (tmp_path / "02.jpg").rename(fixture.originals / "02.jpg")
    with Collection.import_from(tmp_path / "export", tmp_path / "imported") as imported:
        assert run_refresh(imported, fixture)[1] == ["02.jpg"]
        assert imported.search(fixture.originals / "02.jpg", method=method)[0].id == "02.jpg"


def test_refresh_adds_keypoints_and_a_miss_recommends_it(tmp_path, caplog):
    fixture = extract_fixture("plain", tmp_path)
    with Collection.open(fixture.collection_path) as collection:
        assert collection.info().to_json()["missing_methods"] == ("keypoints",)
        collection.rebuild()
        collection.search(make_test_image(99))
        assert f"qbli rebuild {fixture.collection_path} --refresh" in caplog.text
        (fixture.originals / "02.jpg").unlink()

        report, _ = run_refresh(collection, fixture)

        assert [failure.name for failure in report.skipped] == ["02.jpg"]
        assert (collection.settings.methods, collection.settings.missing_methods) == (("keypoints",), ())
        assert collection.search(fixture.originals / "01.jpg", method="keypoints")[0].id == "01.jpg"


def test_repair_and_full_reextraction_update_the_outdated_count(tmp_path):
    fixture = extract_fixture("plain", tmp_path)
    next(fixture.collection_path.rglob("thumbnails.offsets.npy")).unlink()
    with Collection.open(fixture.collection_path) as collection:
        assert get_status(collection) == (IMAGE_ENTRY_COUNT, 1)

        collection.check(repair=True, relative_to=fixture.originals, drop_missing=True)
        assert get_status(collection) == (2, 2)  # the pending entries

        collection.rebuild(methods=["regions"], relative_to=fixture.originals)
        assert get_status(collection) == (0, 2)


def test_recolored_copy_is_edited_only_after_a_refresh(fixture, collection):
    luma, blue, red = Image.open(fixture.originals / "01.jpg").convert("YCbCr").split()
    # Saturated colors would clip in RGB, which changes the luma too.
    chroma = (
        red.point(lambda value: 128 + (value - 128) // 4),
        blue.point(lambda value: 128 - (value - 128) // 4),
    )
    hue_rotated_copy = Image.merge("YCbCr", (luma, *chroma)).convert("RGB")
    hit = collection.search(hue_rotated_copy)[0]
    assert (hit.id, hit.verdict) == ("01.jpg", "same")

    run_refresh(collection, fixture)

    hit = collection.search(hue_rotated_copy)[0]
    assert (hit.id, hit.verdict) == ("01.jpg", "edited")
    assert "color" in {difference.kind for difference in hit.differences}


def test_cli_reports_that_a_refresh_is_due(fixture):
    def run_command(*arguments):
        return CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)

    path = fixture.collection_path
    result = run_command("info", path)
    assert json.loads(result.stdout)["outdated"] == IMAGE_ENTRY_COUNT
    assert f"Run `qbli rebuild {path} --refresh`" in result.stderr

    (fixture.originals / "01.jpg").unlink()
    result = run_command("rebuild", path, "--refresh", "--relative-to", fixture.originals)
    assert [failure["name"] for failure in json.loads(result.stdout)["skipped"]] == ["01.jpg"]
    assert "10 refreshed, 1 still outdated" in result.stderr
    assert result.exit_code == 1

    assert run_command("rebuild", path, "--refresh", "--drop-missing").exit_code == 0
    assert run_command("info", path).stderr == ""


@pytest.mark.parametrize(
    ("refresh", "shards", "is_resumed"),
    [(True, None, False), (False, None, False), (False, 1, False), (False, None, True)],
)
def test_rebuild_corrects_the_size_of_a_misread_original(tmp_path, monkeypatch, refresh, shards, is_resumed):
    def interrupt_after_extraction(completed_count, _):
        if completed_count:
            raise KeyboardInterrupt

    make_test_image(0, (400, 200)).save(path := tmp_path / "fax.png", dpi=(200, 100))
    options = {"drop_methods": ["keypoints"], "shards": shards, "step": 10}
    with Collection.create(tmp_path / "collection", **options) as collection:
        with monkeypatch.context() as patch:
            patch.setattr(raster, "compute_square_pixel_size", lambda image: image.size)
            collection.add(path, "fax")
        assert collection.get("fax").height == 200
        if is_resumed:
            with pytest.raises(KeyboardInterrupt):
                collection.rebuild(methods=["keypoints"], progress=interrupt_after_extraction)
            path.unlink()  # Only the checkpoint can provide the size now.

        collection.rebuild(refresh=refresh, methods=["keypoints"])

        assert (collection.get("fax").width, collection.get("fax").height) == (400, 400)
        part = make_test_image(0, (400, 200)).resize((400, 400)).crop((0, 0, 260, 260))
        assert collection.search(part, method="keypoints")[0].match
