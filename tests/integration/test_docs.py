"""Run the examples in the README and the docs on a small collection."""

import json
import os
import re
import shlex
import shutil
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import numpy as np
import pytest
from support.commands import invoke_command
from support.images import encode_image, make_test_image
from support.servers import serve_in_thread

from qbli_faiss import Collection, Item
from qbli_faiss.evaluation.degradations import degrade
from qbli_faiss.service import create_app

pytestmark = pytest.mark.usefixtures("disabled_fsync")

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
METADATA = {"title": "Sèvres vase", "year": 1760, "tags": ["porcelain"], "room": {"floor": 1}}


def find_examples(pattern):
    return [
        pytest.param(example, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, example in enumerate(re.findall(pattern, page.read_text()))
    ]


@pytest.fixture
def example_files(tmp_path, image_directory, monkeypatch):
    """Create the files that the examples refer to, in the working directory."""
    monkeypatch.chdir(tmp_path)
    make_test_image(20).save("vase.jpg")
    Path("inbox").mkdir()
    degrade(make_test_image(3), "page", np.random.default_rng(0)).image.save("fax.tif", dpi=(204, 98))
    shutil.copy("fax.tif", "inbox")
    Path("inbox/key.csv").write_text("query,original\nfax.tif,03.png\n")
    Path("objects.csv").write_text("path,title\nscans/04.png,Jug\n")
    with ZipFile("more.zip", "w") as archive:
        archive.writestr("jug.png", encode_image(make_test_image(21)))


def create_example_collection(path):
    collection = Collection.create(path)
    collection.add_many("scans")
    collection.add("vase.jpg", "C.12-1901", METADATA)
    return collection


@pytest.mark.parametrize("code", find_examples(r"(?s)```python\n(.*?)```"))
def test_python_example_runs(example_files, code):
    rows = [SimpleNamespace(id=str(index), url=index, fields={}, etag="1") for index in range(3)]
    namespace = {
        "rows": rows,
        "download": make_test_image,
        "partial": partial,
        "Item": Item,
        "Collection": Collection,
    }
    if "qbli_faiss.client" in code:
        app = create_app(create_example_collection("museum"), writable=True, write_token="secret")
        with serve_in_thread(app) as url:
            exec(code.replace("http://127.0.0.1:8000", url), {"token": "secret"})
        return
    if "Collection.create" not in code:
        namespace["museum"] = create_example_collection("indexes/museum")
        Collection.create("build/museum")
    exec(code, namespace)


@pytest.mark.parametrize("commands", find_examples(r"(?m)(?:^    qbli (?!serve).*\n)+"))
def test_command_example_succeeds(example_files, commands):
    if "qbli add indexes/museum" not in commands:
        create_example_collection("indexes/museum")
    for command in commands.splitlines():
        result = invoke_command(*shlex.split(command, comments=True)[1:])
        assert result.exit_code == 0, (command, result.exception, result.stderr)


def test_curl_example_returns_documented_keys(example_files):
    collection = create_example_collection("museum")
    collection.add(make_test_image(3), "fax", METADATA)
    calls = re.findall(
        r"```sh\n(curl[^`]*)```(?:\n```json\n([^`]*)```)?", (REPOSITORY_ROOT / "docs/service.md").read_text()
    )
    assert len(calls) >= 6
    with serve_in_thread(create_app(collection, writable=True, write_token="secret")) as url:
        for commands, documented_json in calls:
            script = commands.replace("http://127.0.0.1:8000", url).replace(
                "curl ", "curl -fsS --noproxy '*' "
            )
            environment = os.environ | {"QBLI_WRITE_TOKEN": "secret"}
            output = subprocess.check_output(["sh", "-ec", script], env=environment, text=True)
            assert (
                not documented_json
                or json.JSONDecoder().raw_decode(output)[0].keys() == json.loads(documented_json).keys()
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for relative_path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / relative_path if relative_path else page
        assert target.exists()
        assert not anchor or re.search(rf"(?mi)^#+ {anchor.replace('-', '.')}$", target.read_text())
