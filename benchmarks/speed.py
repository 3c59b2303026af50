"""Time and memory of every public function on simulated cells: python benchmarks/speed.py.

Each shape runs in a fresh process: narrow is 2,000 genes and 30 proteins, wide 2,000 genes and 100,000 peaks, and real
the deep cells of wide.py, read from disk. The smallest size runs twice, first cold (with imports and compilation), and
every later run is warm. Memory is the rise of the resident set during a call. With --repeats the whole process is run
again, and each call's best time and memory count. Growth compares the two largest sizes.
"""

import ctypes
import gc
import json
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from common import HERE, isolated, measured, options, report
from speed_cases import CASES, CELLS, REAL, SHAPES, Bench, Case

# Below these, growth ratios measure noise.
FLOORS = {"seconds": 0.05, "rise_mb": 50.0}


def selected(patterns: list[str], skipped: list[str], shape: str) -> list[Case]:
    """Give the cases that match, and those that they need, in running order."""
    possible = [case for case in CASES if shape != "narrow" or not case.wide_only]
    wanted = {CELLS}
    for case in reversed(possible):
        chosen, left_out = (any(fnmatchcase(case.name, pattern) for pattern in each) for each in (patterns, skipped))
        if case.name in wanted or (chosen and not left_out):
            wanted |= {case.name, *case.needs}
    return [case for case in possible if case.name in wanted]


def attempt(call: Callable[[], Any], row: dict, log: Path) -> Any:
    """Measure one call and log it at once, so that a later crash does not lose it."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise memory that an earlier call freed hides this one's.
    result = None
    try:
        with measured() as cost:
            result = call()
        row = row | asdict(cost)
    except Exception as error:
        row = row | {"error": f"{type(error).__name__}: {error}"}
    print(*(f"{value:.2f}" if isinstance(value, float) else value for value in row.values()), sep="\t", flush=True)
    with log.open("a") as file:
        print(json.dumps(row), file=file)
    return result


def run_shape(shape: str, args: Namespace, log: Path) -> None:
    """Run the selected cases at every size."""
    runs = [(min(args.cells), "cold")] + [(n_cells, "warm") for n_cells in sorted(args.cells)]
    for n_cells, state in runs:
        bench = Bench(n_cells, shape, args.accelerator, log.parent, args.cache)
        for case in selected(args.functions, args.skip, shape):
            row = {"shape": shape, "cells": n_cells, "state": state, "function": case.name, "peer": ""}
            bench.results[case.name] = attempt(partial(case.run, bench), row, log)
            if case.peer and shape != REAL and n_cells <= args.peer_cells:
                attempt(partial(case.peer[1], bench), row | {"peer": case.peer[0]}, log)


def summary(runs: pd.DataFrame) -> pd.DataFrame:
    """Tabulate one shape: a row a function."""
    by_call = runs.groupby(["state", "cells", "function", "peer"], sort=False, as_index=False)
    runs = by_call.agg({"seconds": "min", "rise_mb": "min", "error": "first"})
    ours, theirs = runs[runs["peer"] == ""], runs[(runs["peer"] != "") & (runs["state"] == "warm")]
    table = pd.DataFrame(index=pd.Index(ours["function"].unique(), name="function"))
    by_run = {key: rows.set_index("function") for key, rows in ours.groupby(["state", "cells"])}
    for (state, n_cells), rows in by_run.items():
        table[f"s, {n_cells:,} {state}"] = rows["seconds"]
    warm = [rows for (state, _), rows in by_run.items() if state == "warm"]
    if warm:
        table[f"MB, {ours['cells'].max():,}"] = warm[-1]["rise_mb"].round().astype("Int64")
    if len(warm) > 1:
        for name, (column, floor) in zip(("time growth", "memory growth"), FLOORS.items()):
            table[name] = warm[-1][column].clip(floor) / warm[-2][column].clip(floor)
    if len(theirs):
        largest = theirs[theirs["cells"] == theirs["cells"].max()].set_index("function")
        table["peer"], table[f"peer's s, {theirs['cells'].max():,}"] = largest["peer"], largest["seconds"]
    if len(failed := runs.dropna(subset="error")):
        table["failed"] = (failed["peer"] + " " + failed["error"].str[:60]).groupby(failed["function"]).first()
    return table


def import_seconds(statement: str) -> float:
    """Time a statement in a fresh Python: the better of two runs."""
    code = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return min(float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", code])) for _ in range(2))


def main() -> None:
    """Run the benchmark."""
    parser = options(__doc__, data=False)
    parser.add_argument("--cells", nargs="+", type=int, default=[1_000, 10_000, 100_000])
    parser.add_argument("--shapes", nargs="+", choices=[*SHAPES, REAL], default=list(SHAPES))
    parser.add_argument("--functions", nargs="+", default=["*"], help="patterns such as tl.scmcs, 'pl.*' or import")
    parser.add_argument("--skip", nargs="+", default=[], help="patterns to leave out, unless another call needs them")
    parser.add_argument("--peer-cells", type=int, default=10_000, help="the largest size at which peers run (10000)")
    parser.add_argument("--repeats", type=int, default=1, help="fresh processes for each shape (1)")
    parser.add_argument("--cache", type=Path, default=HERE / "cache", help="where the real shape's cells are kept")
    args = parser.parse_args()

    if any(fnmatchcase("import", pattern) for pattern in args.functions) and "import" not in args.skip:
        statements = ["import mufacet", "import muon", "import mufacet; mufacet.tl.scmcs; mufacet.SCMCS", "import scvi"]
        table = pd.DataFrame({"statement": statements, "seconds": map(import_seconds, statements)})
        report(table.set_index("statement"), args.output, "speed_import", title="Import time", digits=2)
    for shape in args.shapes if args.functions != ["import"] else []:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder) / "runs.jsonl"
            outcomes = [isolated(run_shape, shape, args, log) for _ in range(args.repeats)]
            runs = pd.read_json(log, lines=True)
        runs = runs.reindex(columns=runs.columns.union(["error"], sort=False))
        title = f"Speed, {shape}" + "".join(
            f"; {status} before the end: {cause}" for status, cause in outcomes if status != "ok"
        )
        report(summary(runs), args.output, f"speed_{shape}", title=title)
        runs.to_csv(args.output / f"speed_{shape}.csv", index=False, float_format="%.3f")


if __name__ == "__main__":
    main()
