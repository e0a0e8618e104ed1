"""What the commands tell a person: creation, changes, removals, misses and summaries."""

import pytest
from support.commands import invoke_command
from support.images import make_random_signatures, make_test_image

from qbli_faiss import ArgumentError, Collection, SourceError
from qbli_faiss.cli import search as search_command


def test_add_announces_a_new_collection_and_leaves_no_empty_one(tmp_path, image_directory):
    path, image_path = tmp_path / "indexes/musuem", image_directory / "00.png"
    assert "no collection was created" in invoke_command("add", path, tmp_path / "missing").stderr
    assert isinstance(
        invoke_command("add", path, image_path, "--metadata", tmp_path / "no.csv").exception, SourceError
    )
    assert not path.parent.exists()

    assert f"Creating a new collection in {path}" in invoke_command("add", path, image_path).stderr
    assert invoke_command("add", path, image_path).stderr == ""
    Collection.create(tmp_path / "empty").close()
    invoke_command("add", tmp_path / "empty", tmp_path / "missing")
    assert Collection.exists(tmp_path / "empty")


def test_update_count_and_remove(collection):
    collection.add_signatures(
        ["a", "b", "c"], make_random_signatures(3), [{"year": 1, "room": 2}, {"year": 5}, {}]
    )
    path, where = collection.path, ("--where", '{"year": {"$exists": true}}')

    result = invoke_command("update", path, "a", "--metadata", '{"year": 3, "title": "Vase"}')
    assert result.stderr == 'Updated a: year: 1 -> 3; room: 2 -> (removed); title: (none) -> "Vase"\n'
    assert (
        invoke_command("update", path, "a", "--metadata", '{"year": 3}', "--merge").stderr
        == "a is unchanged\n"
    )
    assert (invoke_command("count", path).stdout, invoke_command("count", path, *where).stdout) == (
        "3\n",
        "2\n",
    )
    assert invoke_command("remove", path, *where, "--dry-run").stdout == "would remove a\nwould remove b\n"
    for arguments in ((), ("a", *where), ("--where", "{}"), ("--text", " ", "--dry-run")):
        assert isinstance(invoke_command("remove", path, *arguments).exception, ArgumentError)
    assert invoke_command("remove", path, *where).stderr == "2 removed\n"
    assert [entry.id for entry in collection] == ["c"]


@pytest.mark.parametrize(("is_terminal", "expected_line_count"), [(True, 1), (False, 3)])
def test_terminal_omits_different_hits(collection, capsys, monkeypatch, is_terminal, expected_line_count):
    for seed in range(3):
        collection.add(make_test_image(seed), f"entry{seed}")
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)

    search_command._print_outcome("miss.png", collection.search(make_test_image(9)), False)
    assert (
        len(lines := capsys.readouterr().out.splitlines()) == expected_line_count and "no match" in lines[0]
    )
    search_command._print_outcome("hit.png", collection.search(make_test_image(1)), False)
    assert capsys.readouterr().out.count("entry") == expected_line_count


def test_batch_ends_with_a_summary(collection, image_directory):
    collection.add(make_test_image(0), "a")
    queries = [image_directory / name for name in ("00.png", "01.png", "missing.png")]

    result = invoke_command("search", collection.path, *queries)

    assert result.stderr.splitlines()[-1] == "3 queries: 1 found, 1 not found, 1 unreadable"


def test_info_prints_lists_without_python_syntax(collection):
    lines = invoke_command("info", collection.path).stdout.splitlines()
    assert {"methods\tkeypoints", "dropped_methods\t"} <= set(lines)
