"""The `qbli` command: its output, exit statuses and imports."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from support.commands import invoke_command
from support.images import make_test_image
from typer.main import get_command

from qbli_faiss import __version__
from qbli_faiss.cli import app

REPOSITORY_ROOT = Path(__file__).parents[2]
COMMANDS = get_command(app).commands


def test_commands_add_search_get_list_and_remove_entries(tmp_path, image_directory):
    def run_command(name, *arguments):
        result = invoke_command(name, tmp_path / "c", *arguments)
        assert result.exit_code == 0, result.exception
        return result.stdout

    report = json.loads(run_command("add", image_directory, "--relative-to", image_directory, "--json"))
    assert (report["added"], report["failures"], report["finished"]) == (12, [], True)
    query = str(image_directory / "04.png")
    result = json.loads(run_command("search", query, "-k", 3, "--json"))
    assert (result["query"], result["hits"][0]["id"], len(result["hits"])) == (query, "04.png", 3)
    assert json.loads(run_command("get", "04.png", "--json"))["width"] == 300
    run_command("remove", "04.png")
    run_command("rebuild")
    assert run_command("list", "--after", "02.png", "--limit", 2) == "03.png\t{}\n05.png\t{}\n"
    assert json.loads(run_command("info", "--json"))["count"] == 11


def test_commands_report_unreadable_files_with_status_1(qbli, image_directory):
    (image_directory / "empty.jpg").touch()
    process = qbli("add", "c", image_directory, status=1)
    assert "12 added" in process.stdout and "empty.jpg" in process.stderr
    lines = qbli(
        "search", "c", image_directory / "empty.jpg", image_directory / "01.png", "--json", status=1
    ).stdout.splitlines()
    assert ["error" in json.loads(line) for line in lines] == [True, False]


def test_main_exits_with_2_on_usage_error_and_1_on_failure(qbli, image_directory):
    qbli("create", "c", "--wavelet", "db9", status=2)
    qbli("search", "c", image_directory, "-k", 0, status=2)
    assert "does not exist" in qbli("info", "c", status=1).stderr
    assert "other files" in qbli("add", image_directory, image_directory, status=1).stderr


def test_list_escapes_ids_in_terminal_table(collection):
    collection.add(make_test_image(0), id="[red]a\x1b[2J", metadata={"year": 1760})
    master_descriptor, terminal_descriptor = pty.openpty()
    subprocess.run(
        [sys.executable, "-m", "qbli_faiss", "list", collection.path], stdout=terminal_descriptor, check=True
    )
    output = os.read(master_descriptor, 10_000).decode()
    assert "metadata" in output and r"[red]a\x1b[2J" in output


@pytest.mark.parametrize("name", COMMANDS)
def test_command_has_example_and_documentation(name):
    assert f"qbli {name}" in COMMANDS[name].epilog
    assert f"qbli {name}" in (REPOSITORY_ROOT / "docs/cli.md").read_text()


def test_help_and_info_import_neither_numba_nor_opencv(collection):
    collection.add(make_test_image(0), id="a")
    for args in (["--help"], ["info", collection.path]):
        command = [sys.executable, "-X", "importtime", "-m", "qbli_faiss", *args]
        imported_modules = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
        assert "typer" in imported_modules and not {"numba", "cv2"} & set(imported_modules)


def test_version_option_prints_version_in_changelog(qbli):
    assert qbli("--version").stdout == f"qbli {__version__}\n"
    assert f"\n## {__version__} " in (REPOSITORY_ROOT / "CHANGELOG.md").read_text()


def test_demo_finds_original_and_writes_image(qbli, tmp_path):
    assert "Found" in qbli("demo", "--out", "out.png").stdout
    assert Image.open(tmp_path / "out.png").width > 1000
