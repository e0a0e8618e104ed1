"""A program that uses every name that the documentation of release 0.1.0 shows.

The names are a compatibility contract: if a test here fails, restore the name instead of editing the test.
"""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from support.images import encode_image, make_test_image
from typer.main import get_command
from typer.testing import CliRunner

from qbli_faiss import (
    ArgumentError,
    Collection,
    CollectionError,
    DamageError,
    Entry,
    ImageError,
    Item,
    MissingEntryError,
    PruneRefusedError,
    QbliError,
    SearchResult,
    ShardError,
    SourceError,
    UnreadPicturesError,
    query_signature,
    signatures,
)
from qbli_faiss.cli import app
from qbli_faiss.evaluation.degradations import degrade
from qbli_faiss.evaluation.measuring import evaluate
from qbli_faiss.imaging import MAX_PAGES, MAX_PIXELS, MAX_STREAM_BYTES, MAX_TOTAL_PIXELS, decode
from qbli_faiss.service import create_app


def split_names(text):
    return set(text.split())


ENTRY_FIELDS = split_names("id metadata source width height page pages version")
HIT_FIELDS = split_names(
    "id metadata source distance page picture score match corners region orientation negative"
)
PICTURE_FIELDS = split_names("page corners found")
INFO_KEYS = split_names(
    "count metric wavelet levels step methods colours dropped_methods missing_methods shards "
    "segments pending deleted outdated disk_bytes format_version"
)
ADD_REPORT_KEYS = "added updated unchanged passed_over failed failures removed finished"
SETTING_VALUES = {
    "metric": ["l1", "l2"],
    "wavelet": ["coif1", "db2", "db4", "sym4", "haar"],
    "levels": [3, 4, 5, 6],
    "step": [0.5, 1, 2, 5, 10],
    "colours": [0, 3, 4, 5, 6, 7, 8],
}
OPTIONAL_METHODS = split_names("keypoints regions histogram-median histogram-edges histogram-laplacian")
BASELINES = split_names("pixel pwt hu fourier normalised-euclidean normalised-manhattan nearest-pixel")
DEGRADATIONS = split_names(
    "fax halftone exposure jpeg tiny32 tiny64 quantised noise blur page turned crop framed photo "
    "letter screen negative nested wall marked photocopy mixed detail"
)
CLI_FLAGS = {
    "create": "--metric --wavelet --levels --step --method --drop-method --colours --shards --scheduler",
    "add": "--metadata --relative-to --replace --prune --force --dry-run --scheduler --json",
    "search": "-k --method --where --text --min-score --max-distance --max-fraction --group-by --exact "
    "--allow-partial --report --scheduler --json",
    "like": "-k --method --where --text --json",
    "duplicates": "--json",
    "info": "--json",
    "get": "--json",
    "list": "--where --text --limit --after --json",
    "update": "--metadata --merge",
    "declare": "",
    "remove": "",
    "rebuild": "--metric --wavelet --levels --step --method --drop-method --refresh --drop-missing --json",
    "check": "--repair --drop-missing --json",
    "backup": "",
    "export": "",
    "import": "--shards",
    "evaluate": "--method --classes --sample --answer-key --report --json",
    "serve": "--host --port --writable --allow-host --max-upload-mb --workers --scheduler",
    "demo": "--out --seed",
}
RANKING_OPTIONS = {
    "where": {"year": 1760},
    "text": "vase",
    "exclude": ["1.png"],
    "group_by": "year",
    "max_distance": 1e9,
    "max_fraction": 1,
    "exact": True,
    "allow_partial": True,
}


def ignore_progress(completed_count, total_count):
    pass


def read_original(entry):
    return Path("scans", entry.id).read_bytes()


def list_ids(items):
    return [item.id for item in items]


def find_missing_attributes(value, names):
    return {name for name in names if not hasattr(value, name)}


def run_json_command(*arguments):
    result = CliRunner().invoke(app, [*arguments, "--json"])
    return json.loads(result.stdout.splitlines()[0])


@pytest.fixture
def collection(tmp_path, monkeypatch):
    """A collection in "index" of the files scans/0.png to scans/2.png. Only the first has metadata."""
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    for seed in range(3):
        make_test_image(seed).save(f"scans/{seed}.png")
    Path("objects.csv").write_text("path,id,title,year\nscans/0.png,0.png,Vase,1760\n")
    with Collection.create("index") as collection:
        collection.add_many(inputs="scans", metadata_file="objects.csv", relative_to="scans", replace=False)
        yield collection


def test_create_and_open_names(tmp_path):
    for name, values in SETTING_VALUES.items():
        for value in values:
            with Collection.create(tmp_path / f"{name}-{value}", **{name: value}) as collection:
                assert collection.info().to_json()[name] == value
    path = tmp_path / "sharded"
    Collection.create(
        path=path, methods=OPTIONAL_METHODS, fields=["on_loan"], shards=2, scheduler=None, exist_ok=True
    ).close()
    assert (
        Collection.exists(path=path) and (path / "shards.json").is_file() and (path / "shards/001").is_dir()
    )
    with Collection.open(path=path, readonly=True, scheduler=None) as collection:
        assert set(collection.info().to_json()["methods"]) == OPTIONAL_METHODS


def test_ingest_names(collection):
    assert (
        collection.add(image="scans/1.png", id=7, metadata={}, version="1", relative_to=".", replace=True)
        == "7"
    )
    items = [Item(id="a", image=lambda: make_test_image(5), metadata={}, version="1"), Item("b", b"junk")]
    report = collection.add_many(items, workers=1, progress=ignore_progress)
    assert (report.added, report.updated, report.unchanged, report.passed_over) == (1, 0, 0, 0)
    assert [type(failure.error) for failure in report.failures] == [ImageError]
    collection.add_signatures(
        ids=["c"], vectors=[signatures(make_test_image(6))], metadata=[{}], replace=False
    )
    assert collection.add_many("scans", relative_to="scans", prune=True, force=True, dry_run=True).added == 0
    with pytest.raises(PruneRefusedError):
        collection.sync(items[:1])
    collection.sync(items[:1], force=True, dry_run=False)
    assert (len(collection), "a" in collection) == (1, True)


def test_entry_names(collection):
    entry = collection.get(id="0.png")
    assert isinstance(entry, Entry) and not find_missing_attributes(entry, ENTRY_FIELDS)
    collection.declare(["on_loan"])
    collection.update(id="0.png", metadata={"room": {"floor": 1}}, merge=True)
    comparisons = {"$eq": 1, "$ne": 0, "$gt": 0, "$gte": 1, "$lt": 2, "$lte": 1, "$in": [1], "$nin": [0]}
    where = {"$and": [{"$or": [{"room.floor": comparisons}, {"on_loan": True}]}]}
    assert list_ids(collection.list(where=where, text="vase", after="0")) == ["0.png"]
    assert collection.original(id="0.png", longest=100, load=read_original).width == 100
    assert collection.preview(id="0.png", longest=50, load=read_original).width == 50
    collection.remove(id="0.png")
    collection.remove_many(ids=["0.png", "1.png"], missing_ok=True)
    assert list_ids(collection.list()) == ["2.png"]


def test_search_names(collection):
    image = make_test_image(0)
    result = collection.search(image=image, k=1, method="auto", min_score=0.5)
    assert isinstance(result, SearchResult) and result[0].match and not result.missing_shards
    assert not find_missing_attributes(result[0], HIT_FIELDS)
    assert not find_missing_attributes(result.pictures[0], PICTURE_FIELDS)
    [result] = collection.search_many(images=[image], k=1, workers=1, method="signature", **RANKING_OPTIONS)
    assert list_ids(result) == ["0.png"]
    settings = {"wavelet": "coif1", "levels": 6, "step": 1}
    assert signatures(image=image, **settings).shape == (99, 19)
    vector, percent = query_signature(image=image, **settings)
    assert list_ids(collection.search_signature(vector=vector, percent=percent, k=1, **RANKING_OPTIONS)) == [
        "0.png"
    ]
    assert list_ids(collection.search_like(id="2.png", k=1, method="signature", **RANKING_OPTIONS)) == [
        "0.png"
    ]
    collection.add(image, "copy")
    groups = collection.duplicates(workers=1, progress=ignore_progress)
    assert [sorted(list_ids(group)) for group in groups] == [["0.png", "copy"]]


def test_maintenance_names(collection):
    options = {"relative_to": "scans", "drop_missing": True, "workers": 1, "progress": ignore_progress}
    collection.rebuild(
        metric="l2", wavelet="db2", levels=5, step=10, colours=3, methods=["regions"], **options
    )
    report = collection.check(repair=True, load=read_original, **options)
    assert report.ok and not report.damage
    collection.backup("backup", progress=ignore_progress)
    assert Collection.exists("backup")
    collection.export("export", progress=ignore_progress)
    array_names = split_names("signatures regions thumbnails thumbnails.offsets layouts layouts.offsets")
    assert array_names <= {path.stem for path in Path("export").glob("*.npy")}
    manifest = json.loads(Path("export/collection.json").read_text())
    assert split_names("version count settings fields roots") <= manifest.keys()
    record = json.loads(Path("export/entries.jsonl").read_text().splitlines()[0])
    assert ENTRY_FIELDS | split_names("size mtime_ns digest") <= record.keys()
    with Collection.import_from("export", path="imported", progress=ignore_progress) as imported_collection:
        assert len(imported_collection) == 3
    collection.rebuild(drop_methods=["regions"], load=read_original)
    Path("scans/0.png").unlink()
    with pytest.raises(UnreadPicturesError) as error_info:
        collection.rebuild(step=5)
    assert len(error_info.value.failures) == 1


def test_error_names():
    for error_type in (ArgumentError, ImageError, SourceError, MissingEntryError, CollectionError):
        assert issubclass(error_type, QbliError)
    for error_type in (DamageError, UnreadPicturesError, PruneRefusedError, ShardError):
        assert issubclass(error_type, CollectionError)


def test_imaging_names():
    [picture] = decode(make_test_image(0), colour=True, side=256)
    assert (picture.page, picture.size, picture.grey(8, 8).shape) == (1, (300, 220), (8, 8))
    assert picture.scaled(100).mode == "RGB"
    assert (MAX_PIXELS, MAX_PAGES, MAX_TOTAL_PIXELS, MAX_STREAM_BYTES) == (10**9, 1000, 10**10, 2**31)


def test_evaluation_names(collection):
    for kind in DEGRADATIONS:
        assert degrade(image=make_test_image(0), kind=kind, rng=np.random.default_rng(0)), kind
    options = {"seed": 1, "load": read_original, "workers": 1, "progress": ignore_progress}
    figures = evaluate(collection, methods=sorted(BASELINES), classes=["fax"], sample=1, **options).figures
    assert {row.method for row in figures if row.kind == "fax"} == BASELINES
    Path("key.csv").write_text("query,original,class\nscans/0.png,0.png,scan\n")
    figures = evaluate(collection, methods=["auto"], answer_key="key.csv").figures
    assert [row.top_1 for row in figures if row.kind == "scan"] == [100]


@pytest.mark.parametrize("command_name", CLI_FLAGS)
def test_cli_flag_names(command_name):
    parameters = get_command(app).commands[command_name].params
    assert split_names(CLI_FLAGS[command_name]) <= {
        flag for parameter in parameters for flag in parameter.opts
    }


def test_cli_json_keys(collection):
    collection.add("scans/0.png", "copy")
    expected_keys = {
        "search index scans/0.png --report report.csv": "query hits pictures",
        "search index missing.png": "query error",
        "like index 0.png": "query hits pictures",
        "add index scans --relative-to scans": ADD_REPORT_KEYS,
        "check index": "ok damage repaired dropped",
        "rebuild index": "count dropped refreshed skipped",
        "duplicates index": "ids",
    }
    for command, keys in expected_keys.items():
        assert split_names(keys) <= run_json_command(*command.split()).keys(), command
    assert run_json_command("list", "index").keys() >= ENTRY_FIELDS
    assert run_json_command("get", "index", "0.png").keys() >= ENTRY_FIELDS
    assert run_json_command("info", "index").keys() >= INFO_KEYS
    header = next(csv.reader(Path("report.csv").read_text("utf-8-sig").splitlines()))
    assert split_names("query status page picture id score error") <= set(header)


def test_service_names(collection):
    service = create_app(
        collection,
        read_token="read",
        writable=True,
        write_token="write",
        allowed_hosts=["museum.example"],
        load=read_original,
        workers=1,
        max_upload_bytes=10**6,
    )
    client = TestClient(service, headers={"Authorization": "Bearer write"})

    def request_json(method, path, **options):
        return client.request(method, path, **options).raise_for_status().json()

    files = {"image": ("fax.png", encode_image(make_test_image(0)))}
    result = request_json("POST", "/search", files=files, data={"k": 1, "min_score": 0.5, "pages": True})
    assert split_names("query hits pictures pages") <= result.keys()
    assert result["hits"][0].keys() >= HIT_FIELDS and result["pictures"][0].keys() >= PICTURE_FIELDS
    form = RANKING_OPTIONS | {"method": "signature", "where": json.dumps(RANKING_OPTIONS["where"])}
    for path, options in {
        "/search": {"files": files, "data": form},
        "/search/signature": {"json": RANKING_OPTIONS | {"vector": [0] * 19, "percent": 50, "k": 1}},
        "/search/like": {"json": RANKING_OPTIONS | {"id": "2.png", "method": "signature", "k": 1}},
    }.items():
        assert [hit["id"] for hit in request_json("POST", path, **options)["hits"]] == ["0.png"], path
    assert (
        request_json("PUT", "/entries/a", files=files, data={"metadata": "{}", "version": "1"})["version"]
        == "1"
    )
    assert request_json("GET", "/entries/a").keys() >= ENTRY_FIELDS
    assert client.delete("/entries/a").status_code == 204
    assert "error" in client.get("/entries/a").json()
    listing = request_json("GET", "/entries", params={"limit": 1, "after": "0.png"})
    assert (listing["entries"][0]["id"], listing["next"]) == ("1.png", "1.png")
    for filter_parameters in ({"where": '{"year": 1760}'}, {"text": "vase"}):
        assert len(request_json("GET", "/entries", params=filter_parameters)["entries"]) == 1
    assert [client.get("/previews/0.png", params={"side": side}).status_code for side in (512, 2049)] == [
        200,
        422,
    ]
    assert request_json("GET", "/info").keys() >= INFO_KEYS
    assert request_json("GET", "/health") == {"status": "ok"}
    assert "/search" in request_json("GET", "/openapi.json")["paths"]
    metrics = client.get("/metrics").text
    for name in ("qbli_request_seconds", "qbli_requests_admitted", "qbli_entries"):
        assert f"# TYPE {name} " in metrics


@pytest.mark.parametrize("name", ["QBLI_SCHEDULER", "QBLI_SHARD_DIR", "QBLI_READ_TOKEN", "QBLI_WRITE_TOKEN"])
def test_environment_variable_names(name):
    """Their effects require a cluster or a server, and the integration tests cover them."""
    source_paths = (Path(__file__).parents[2] / "qbli_faiss").rglob("*.py")
    assert any(f'"{name}"' in path.read_text() for path in source_paths)
