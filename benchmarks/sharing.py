"""How much longer a fit takes on a machine that it shares: python benchmarks/sharing.py FOLDER.

The fits are timed alone, two at once, and beside a process that keeps one core busy, after imports and a first fit.
"""

import multiprocessing
import time
from pathlib import Path

import pandas as pd
from common import MODELS, options, read_set, report

import mufacet as mf


def notebook(folder: Path, name: str, barrier, results) -> None:
    """Fit each model when all notebooks are ready."""
    mdata = read_set(folder, name)
    for model in MODELS:
        getattr(mf.tl, model)(mdata[:300].copy(), progress_bar=False)
    for model in MODELS:
        barrier.wait()
        start = time.perf_counter()
        getattr(mf.tl, model)(mdata, progress_bar=False)
        results.put((model, time.perf_counter() - start))


def spin() -> None:
    """Keep a core busy."""
    while True:
        pass


def seconds(folder: Path, name: str, n_notebooks: int, n_busy: int) -> pd.Series:
    """Give each model's longest time."""
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(n_notebooks), context.Queue()
    processes = [context.Process(target=notebook, args=(folder, name, barrier, results)) for _ in range(n_notebooks)]
    processes += [context.Process(target=spin, daemon=True) for _ in range(n_busy)]
    for process in processes:
        process.start()
    times = pd.DataFrame([results.get(timeout=600) for _ in range(n_notebooks * len(MODELS))], columns=["call", "s"])
    for process in processes:
        process.kill()
    return times.groupby("call")["s"].max()


def main() -> None:
    """Run the benchmark."""
    parser = options(__doc__)
    parser.add_argument("--set", default="pbmc_specter")
    args = parser.parse_args()
    alone, pair, busy = (seconds(args.folder, args.set, *crowd) for crowd in ((1, 0), (2, 0), (1, 1)))
    table = pd.DataFrame({"alone, s": alone, "two at once, ratio": pair / alone, "one core busy, ratio": busy / alone})
    report(table, args.output, "sharing", title=args.set, digits=2)


if __name__ == "__main__":
    main()
