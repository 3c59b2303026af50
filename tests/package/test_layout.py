"""Imports point one way, as docs/architecture.md says."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import mufacet

ROOT = Path(mufacet.__file__).parent
LEVELS = [
    "_keys _checks _fitted _runtime",
    "_linalg",
    "_io",
    "_data",
    "_results",
    "_embedding",
    "_cluster _imputation _mapping",
    "_model _biology",
    "_scmcs _scmnmf _facets",
    "metrics datasets",
    "pp tl pl __main__",
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names.split()}
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}


def imports_of(module):
    """List the package's modules that one imports when it is run."""
    statements = ast.parse(MODULES[module].read_text(encoding="utf-8")).body
    found = set()
    for node in (node for node in statements if isinstance(node, ast.ImportFrom)):
        assert not node.level, f"{module} has a relative import"
        for name in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names)):
            found |= {name.removeprefix("mufacet.")} & MODULES.keys() if name.startswith("mufacet.") else set()
    return found


def test_imports_point_one_way_and_never_go_in_a_circle():
    graph = {module: imports_of(module) for module in MODULES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)
    for module, imported in graph.items():
        folder = module.split(".")[0]
        for other in {name.split(".")[0] for name in imported} - {folder}:
            assert LEVEL[other] < LEVEL[folder], f"{module} imports {other}"


def test_plots_import_no_model():
    reached, frontier = set(), {module for module in MODULES if module.startswith("pl.")}
    while frontier:
        reached |= frontier
        frontier = set().union(*map(imports_of, frontier)) - reached
    assert not {module for module in reached if module.startswith("_model.")}
