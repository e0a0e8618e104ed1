"""Keypoints are enabled by default, and an explicit drop persists."""

import json

import pytest
from support.images import make_test_image

from qbli_faiss import ArgumentError, Collection


def get_method_lists(collection):
    settings = collection.settings
    return settings.methods, settings.dropped_methods, settings.missing_methods


def test_methods_extend_the_default(collection, tmp_path):
    assert get_method_lists(collection) == (("keypoints",), (), ())
    with Collection.create(tmp_path / "regions", methods=["regions"]) as extended_collection:
        assert extended_collection.settings.methods == ("regions", "keypoints")
    with pytest.raises(ArgumentError, match="not 'sift'"):
        Collection.create(tmp_path / "invalid", drop_methods=["sift"])


@pytest.mark.parametrize("shards", [None, 2])
def test_dropped_keypoints_stay_dropped_until_added(tmp_path, shards):
    make_test_image(0).save(tmp_path / "0.png")
    with Collection.create(tmp_path / "c", step=10, drop_methods=["keypoints"], shards=shards) as collection:
        collection.add(tmp_path / "0.png", "0")
        collection.backup(tmp_path / "backup")
        collection.export(tmp_path / "export")
    Collection.import_from(tmp_path / "export", tmp_path / "imported", shards=3).close()

    for name in ("c", "backup", "imported"):
        with Collection.open(tmp_path / name) as collection:
            assert collection.rebuild(refresh=True).refreshed == 0
            assert get_method_lists(collection) == ((), ("keypoints",), ())
            collection.rebuild(methods=["keypoints"])
            assert get_method_lists(collection) == (("keypoints",), (), ())
            collection.rebuild(drop_methods=["keypoints"], refresh=True)
            assert get_method_lists(collection) == ((), ("keypoints",), ())


@pytest.mark.parametrize(("drop_methods", "expected_count"), [([], 0), (["keypoints"], 1)])
def test_miss_without_keypoints_logs_one_warning(tmp_path, caplog, drop_methods, expected_count):
    with Collection.create(tmp_path / "c", drop_methods=drop_methods) as collection:
        collection.add(make_test_image(0), "0")
        collection.search(make_test_image(0))
        assert "keypoint index" not in caplog.text
        list(collection.search_many([make_test_image(1), make_test_image(2)]))
        collection.search(make_test_image(3))
    assert caplog.text.count("--method keypoints") == expected_count


def test_cli_create_drops_keypoints(qbli):
    qbli("create", "c", "--drop-method", "keypoints")
    process = qbli("info", "c", "--json")
    info = json.loads(process.stdout)
    assert (info["methods"], info["dropped_methods"], process.stderr) == ([], ["keypoints"], "")
