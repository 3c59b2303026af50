"""Every public function is held to the same conventions."""

import inspect
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest

import mufacet as mf

FUNCTIONS = [
    f"{package}.{name}"
    for package in ("pp", "tl", "pl", "metrics", "datasets")
    for name in getattr(mf, package).__all__
]


def section(function, title):
    found = re.search(rf"^{title}\n-+\n(.*?)(?=^\w[\w ]*\n---|\Z)", inspect.getdoc(function), re.DOTALL | re.MULTILINE)
    return found[1] if found else ""


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature(name):
    signature = inspect.signature(attrgetter(name)(mf))
    parameters = signature.parameters
    assert signature.return_annotation is not signature.empty
    assert all(parameter.annotation is not parameter.empty for parameter in parameters.values())
    positional = [parameter for parameter in parameters.values() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    assert len(positional) <= 3, "options are keyword-only"
    if name.startswith(("pp.", "tl.")):
        assert positional[0].name in {"data", "mdata"}
        assert all(parameter.default is parameter.empty for parameter in positional), "options are keyword-only"
    assert "seed" not in parameters
    if "random_state" in parameters:
        assert parameters["random_state"].default == 0
    if name.startswith("pl."):
        assert {"ax", "show"} <= parameters.keys()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring(name):
    function = attrgetter(name)(mf)
    parameters = inspect.signature(function).parameters
    documented = re.findall(r"\w+", " ".join(re.findall(r"^\S[^:\n]*", section(function, "Parameters"), re.MULTILINE)))
    assert sorted(documented) == sorted(parameters)
    assert f"mf.{name}(" in section(function, "Examples")
    assert section(function, "Returns")
    if name.startswith("tl.") and "key_added" in parameters:
        assert re.search(r"\b(uns|obs|obsm|layers|varm|var)\[", section(function, "Returns"))


def test_the_manual_lists_everything_public():
    page = Path(__file__).parents[2] / "docs" / "api.md"
    listed = re.findall(r"^   ([\w.]+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted([*FUNCTIONS, "SCMCS", "SCMNMF"])


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, mufacet; print([name for name in ('torch', 'scvi', 'scanpy') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
