"""What the benchmark scripts share: data sets, options, isolated runs, measurement and tables."""

import argparse
import multiprocessing
import os
import platform
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mudata as md
import pandas as pd
import psutil
import torch

HERE = Path(__file__).parent
SIX_SETS = ("cellmix_snare", "snare_adbrain", "scicar_kidney", "bmmc_multiome_500", "pbmc_10x10k", "pbmc_specter")
TWO_LABEL_SETS = {
    "kang_muscat": ("cell_type", "condition"),
    "mixology_3cl": ("cell_type", "batch"),
    "pbmc_stim_adt": ("cell_type", "condition"),
    "gbm_panobinostat": ("donor", "condition"),
}
MODELS = ("scmcs", "scmnmf")

warnings.simplefilter("ignore", FutureWarning)
warnings.filterwarnings("ignore", module="mudata")


def options(description: str | None, *, data: bool = True) -> argparse.ArgumentParser:
    """Start a parser with the output folder and accelerator and, for real data, its folder and the seeds."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if data:
        parser.add_argument("folder", type=Path, help="folder of .h5mu files")
        parser.add_argument("--seeds", type=int, default=3, help="number of seeds (3)")
    parser.add_argument("--output", type=Path, default=HERE / "results", help="folder for tables and figures")
    parser.add_argument("--accelerator", default="auto")
    return parser


def read_set(folder: Path, name: str) -> md.MuData:
    """Read one data set."""
    return md.read_h5mu(folder / f"{name}.h5mu")


def machine() -> str:
    """Describe what the figures were measured on."""
    memory = psutil.virtual_memory().total / 2**30
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "scvi-tools", "scanpy"))
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    host = f"{os.cpu_count()} {platform.machine()} cores, {memory:.0f} GiB"
    return f"{host}{gpu}, Python {platform.python_version()}, {packages}"


def report(table: pd.DataFrame, output: Path, name: str, *, title: str, digits: int = 3) -> None:
    """Print a table, and save it as Markdown with the machine that it was measured on."""

    def cell(value: object) -> str:
        return "" if pd.isna(value) else f"{value:.{digits}f}" if isinstance(value, float) else str(value)

    flat = table.reset_index()
    rows = [map(str, flat.columns), ["---"] * flat.shape[1], *(map(cell, row) for row in flat.itertuples(index=False))]
    text = f"{title} ({machine()})\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)
    output.mkdir(parents=True, exist_ok=True)
    (output / f"{name}.md").write_text(text, encoding="utf-8")
    print(f"\n{text}", flush=True)


@dataclass
class Cost:
    """Wall seconds, the process's peak resident memory, and how far that rose above the start, in MB."""

    seconds: float = 0.0
    peak_mb: float = 0.0
    rise_mb: float = 0.0


@contextmanager
def measured() -> Iterator[Cost]:
    """Measure the block; memory is sampled every 5 ms."""
    process, cost, done = psutil.Process(), Cost(), threading.Event()
    before = process.memory_info().rss / 1e6

    def watch() -> None:
        finished = False
        while not finished:
            finished = done.wait(0.005)
            cost.peak_mb = max(cost.peak_mb, before, process.memory_info().rss / 1e6)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    try:
        yield cost
    finally:
        cost.seconds = time.perf_counter() - start
        done.set()
        watcher.join()
        cost.rise_mb = cost.peak_mb - before


def isolated(function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> tuple[str, Any]:
    """Call a module-level function in a fresh process.

    Gives ``("ok", result)``, or one of ``"not installed"``, ``"crashed"`` and ``"timed out"`` with the cause.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(timeout) else ("timed out", f"after {timeout:.0f} s")
    except EOFError:
        process.join()
        return "crashed", f"exit code {process.exitcode}"
    finally:
        process.join(5)
        process.kill()
        process.join()


def _answer(sender: Any, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    try:
        sender.send(("ok", function(*arguments)))
    except Exception as error:
        status = "not installed" if isinstance(error, ModuleNotFoundError) else "crashed"
        sender.send((status, f"{type(error).__name__}: {error}"))
