"""Validation of the search options, and the interfaces that derive from their declaration."""

import json
import math
import subprocess
import sys

import pytest

from qbli_faiss import ArgumentError
from qbli_faiss.models.search_options import SearchOptions
from qbli_faiss.search.scope import create_scope

# Declares an option before the CLI and the service are imported, and prints what they derive from it.
NEW_OPTION_SCRIPT = """
import importlib.util, json, sys
module_spec = importlib.util.find_spec("qbli_faiss.models.search_options")
module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
declaration = '    interval: Annotated[float | None, OptionSpec("Seconds.", default=2.5)]\\n'
source = module_spec.loader.get_source(module_spec.name)
exec(source.replace("    exact: Annotated", declaration + "    exact: Annotated"), vars(module))

from typer.main import get_command
from qbli_faiss.cli import app
from qbli_faiss.service import schemas
commands = get_command(app).commands
flags = [*commands["search"].params, *commands["like"].params]
models = [schemas.SearchForm, schemas.SignatureQuery, schemas.LikeQuery]
print(json.dumps([
    module.SearchOptions(1).interval,
    *(flag.default for flag in flags if "--interval" in flag.opts),
    *(model.model_fields["interval"].default for model in models),
]))
"""


def test_new_option_reaches_library_cli_and_service():
    defaults = json.loads(subprocess.check_output([sys.executable, "-c", NEW_OPTION_SCRIPT]))
    assert defaults == [2.5] * 6


def test_search_options_apply_defaults():
    options = SearchOptions(3, exact=True)
    assert (options.k, options.method, options.min_score, options.exact) == (3, "auto", None, True)


@pytest.mark.parametrize(
    ("exclude", "expected_ids"), [("ab", ["ab"]), (7, ["7"]), (iter(["a", 7]), ["a", "7"])]
)
def test_search_options_convert_exclude_to_id_list(exclude, expected_ids):
    assert SearchOptions(1, exclude=exclude).exclude == expected_ids


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("k", 0),
        ("k", 1.5),
        ("min_score", 1.1),
        ("min_score", "1"),
        ("max_distance", math.nan),
        ("max_fraction", -0.1),
        ("group_by", 1),
        ("timeout", -1),
    ],
)
def test_search_options_reject_invalid_value(name, value):
    with pytest.raises(ArgumentError, match=f"^{name} must be .*, not {value!r}$"):
        SearchOptions(**{"k": 1, name: value})


def test_search_options_reject_unknown_name():
    with pytest.raises(TypeError, match="wher"):
        SearchOptions(1, wher={})


@pytest.mark.parametrize(
    ("method", "name"), [("auto", "max_distance"), ("keypoints", "max_fraction"), ("signature", "min_score")]
)
def test_create_scope_rejects_inapplicable_option(method, name):
    with pytest.raises(ArgumentError, match=f"{name} does not apply to the method {method}"):
        create_scope(SearchOptions(1, method=method, **{name: 0}))
