"""`evaluate` and its HTML report."""

import json
import re

import pytest
from support.commands import invoke_command
from support.images import make_test_image

from qbli_faiss import Collection, SourceError
from qbli_faiss.cli.evaluate import _print_metrics
from qbli_faiss.evaluation.baselines import BASELINES
from qbli_faiss.evaluation.measuring import evaluate
from qbli_faiss.evaluation.metrics import compute_average_precision
from qbli_faiss.evaluation.report import TABLE_HEADER, render_evaluation_report


@pytest.fixture
def query_directory(collection, image_directory, tmp_path):
    collection.add_many(image_directory)
    (directory := tmp_path / "query_directory").mkdir()
    for name, seed in (("correct", 0), ("mislabeled", 1), ("unindexed", 77), ("false_match", 3)):
        make_test_image(seed).save(directory / f"{name}.jpg")
    return directory


def test_evaluate_computes_expected_metrics_for_answer_key(collection, query_directory, image_directory):
    (query_directory / "key.csv").write_text(
        f"Query;Original\ncorrect.jpg;00.png\nmislabeled.jpg;{image_directory.name}\\02.PNG\nunindexed.jpg;\nfalse_match.jpg;\nmissing.jpg;\n"
    )
    evaluation = evaluate(collection, methods=["auto"], answer_key=query_directory / "key.csv")
    (row,) = evaluation.figures
    # Three queries have a match, one of them correct. Two still match with their originals excluded.
    assert (row.queries, row.top_1, row.precision, row.recall, row.false_matches) == (4, 50, 33.33, 50, 50)
    assert 0.5 <= row.mean_reciprocal_rank <= 0.75
    assert [failure.name for failure in evaluation.failures] == ["missing.jpg"]
    assert [miss.query.name for miss in evaluation.misses] == ["mislabeled.jpg", "false_match.jpg"]


def test_match_beside_the_original_is_wrong(collection, query_directory):
    collection.add(make_test_image(0).resize((200, 147)), "near_duplicate")
    (query_directory / "key.csv").write_text("query,original\ncorrect.jpg,00.png\nfalse_match.jpg,03.png\n")

    evaluation = evaluate(collection, methods=["auto"], answer_key=query_directory / "key.csv")

    (row,) = evaluation.figures
    assert (row.recall, row.exact_count, row.wrong_matches, row.false_matches) == (100, 1, 50, 50)
    assert (row.exact_low, row.exact_high) == (9.45, 90.55)
    assert [miss.wrong_hit.id for miss in evaluation.misses] == ["near_duplicate"]


def test_average_precision_ranks_all_queries_together():
    predictions = [(0.9, True), (0.8, False), (0.7, True), (0.1, True), (0.1, False)]
    assert compute_average_precision(predictions, 4) == pytest.approx((1 + 2 / 3 + 3 / 5) / 4)


def test_family_class_tells_a_verifying_method_from_a_ranking_one(collection, query_directory):
    evaluation = evaluate(collection, methods=["auto", "signature"], classes=["family"], sample=2)

    rows = {(row.method, row.kind): row for row in evaluation.figures}
    assert list(rows) == [(m, kind) for m in ("auto", "signature") for kind in ("family", "family_absent")]
    assert rows["auto", "family"].exact > rows["signature", "family"].exact and len(collection) == 12


def test_evaluate_rejects_unknown_original(collection, query_directory):
    (query_directory / "key.csv").write_text("query,original\ncorrect.jpg,99.png\n")
    with pytest.raises(SourceError, match=r"line 2: '99\.png' is not in"):
        evaluate(collection, answer_key=query_directory / "key.csv")


def test_evaluate_is_deterministic_for_every_baseline(collection, query_directory):
    first, second = (
        evaluate(collection, methods=BASELINES, classes=["exposure"], sample=6) for _ in range(2)
    )
    assert [row.mean_reciprocal_rank for row in first.figures] == [
        row.mean_reciprocal_rank for row in second.figures
    ]
    assert [row.method for row in first.figures] == list(BASELINES) and first.figures[0].top_1 == 100


def test_render_evaluation_report_scales_bars_and_escapes_class_names(collection, query_directory):
    (query_directory / "key.csv").write_text(
        "query,original,class\ncorrect.jpg,00.png,<i>\nmislabeled.jpg,02.png,<i>\n"
    )
    evaluation = evaluate(collection, methods=["auto"], answer_key=query_directory / "key.csv")
    html = render_evaluation_report(evaluation, collection)
    assert re.findall(r'<rect [^>]*width="([\d.]+)"', html) == ["190.0", "380.0"]  # 50% top-1; maximum time.
    assert "<i>" not in html and html.count("&lt;i&gt;") == 4  # Two charts, the table and the miss.


def test_missing_original_is_a_failure_and_the_rest_is_measured(collection, query_directory, image_directory):
    (image_directory / "05.png").unlink()
    evaluation = evaluate(collection, methods=["signature"], classes=["tiny32"])
    assert [failure.name for failure in evaluation.failures] == [str(image_directory / "05.png")]
    assert evaluation.figures[0].queries == 11


def test_false_matches_are_measured_with_the_same_method(collection, query_directory, monkeypatch):
    methods, search = [], Collection.search
    monkeypatch.setattr(
        Collection,
        "search",
        lambda *args, **options: methods.append(options.get("method")) or search(*args, **options),
    )
    evaluate(collection, methods=["keypoints"], classes=["jpeg"], sample=1)
    assert methods == ["keypoints"] * 2


def test_terminal_tables_fit_80_columns(collection, query_directory, capsys, monkeypatch):
    evaluation = evaluate(collection, methods=["keypoints"], classes=["recompressed"], sample=1)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    _print_metrics(evaluation.figures)
    output = capsys.readouterr().out
    assert all(label in output for label in TABLE_HEADER) and output.count("recompressed") == 3


def test_evaluate_command_writes_json_and_html_for_image_directory(image_directory, tmp_path):
    options = ["--method=auto", "--method=regions", "--classes=jpeg,page", "--sample=4", "--json"]
    result = invoke_command("evaluate", image_directory, *options, "--report", tmp_path / "out.html")
    assert result.exit_code == 0
    top_1 = {(row["method"], row["class"]): row["top_1"] for row in json.loads(result.stdout)["figures"]}
    assert len(top_1) == 6 and top_1["auto", "all"] == 100 > top_1["regions", "page"]
    html = (tmp_path / "out.html").read_text()
    assert (
        "<svg" in html
        and "Misses of regions" in html
        and "Simulated" in html
        and "http" not in html[:3000].replace("http-equiv", "")
    )
