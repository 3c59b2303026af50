"""Time from call to result, and the rate of training: python benchmarks/training.py FOLDER.

The calls run on snare_adbrain in a fresh process, after the imports; the first includes starting the device. The rate
is that of scMCs on 10,309 simulated cells with 5,000 genes and 52,818 peaks. It counts all of Lightning's loop, with
the tiling of the counts and the recording of the step, and not the components before it or the clusters after it.
A step decodes at most 512 genes and 1,024 peaks, so the rate is not comparable with that of a model that decodes all.
"""

import time
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from common import isolated, measured, options, read_set, report
from lightning.pytorch import Callback

import mufacet as mf


class Stopwatch(Callback):
    """Times the training loop, up to the end of the device's work."""

    def on_train_start(self, *_: object) -> None:
        """Start."""
        self.seconds = -time.perf_counter()

    def on_train_end(self, *_: object) -> None:
        """Stop."""
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self.seconds += time.perf_counter()


def call_times(folder: Path, seeds: int, accelerator: str) -> pd.DataFrame:
    """Make each call once with each seed."""
    mdata = read_set(folder, "snare_adbrain")
    training = {"n_clusters": mdata.obs["cell_type"].nunique(), "progress_bar": False}
    calls = {
        "tl.scmcs": partial(mf.tl.scmcs, **training),
        "tl.scmnmf": partial(mf.tl.scmnmf, **training),
        "tl.alternative_clusterings": mf.tl.alternative_clusterings,
    }
    rows = {}
    for name, call in calls.items():
        seconds = []
        for seed in range(1 + seeds):
            with measured() as cost:
                call(mdata, accelerator=accelerator, random_state=seed)
            seconds.append(cost.seconds)
        rows[name] = {"first, s": seconds[0], "later, s": pd.Series(seconds[1:]).median()}
    return pd.DataFrame(rows).T.rename_axis("call")


def training_rates(runs: list[dict], accelerator: str) -> pd.DataFrame:
    """Train once to warm up, and then with each set of options."""
    mdata, rows = mf.datasets.simulate(10_309, n_genes=5_000, n_peaks=52_818, n_proteins=0, n_types=20), []
    for run in [{"max_epochs": 1}, *runs]:
        loop = Stopwatch()
        with measured() as cost:
            model = mf.tl.scmcs(mdata, accelerator=accelerator, callbacks=[loop], **run)
        params = model.train_params_
        row = {"options": run or "defaults", "batch": params["batch_size"], "epochs": params["n_epochs"]}
        rate = round(params["n_epochs"] * mdata.n_obs / loop.seconds)
        rows.append(row | {"call, s": cost.seconds, "training, s": loop.seconds, "cells/s": rate})
    return pd.DataFrame(rows[1:]).astype({"options": str}).set_index("options")


def main() -> None:
    """Run the benchmark."""
    parser = options(__doc__)
    parser.add_argument("--epochs", nargs="*", type=int, default=[], help="also train for this many epochs")
    parser.add_argument("--batch-sizes", nargs="*", type=int, default=[], help="also train with these batches")
    args = parser.parse_args()
    status, result = isolated(call_times, args.folder, args.seeds, args.accelerator)
    if status != "ok":
        parser.exit(1, f"The calls {status}: {result}\n")
    report(result, args.output, "call_to_result", title="snare_adbrain", digits=2)
    runs = [{}, *({"max_epochs": n} for n in args.epochs), *({"batch_size": n} for n in args.batch_sizes)]
    report(training_rates(runs, args.accelerator), args.output, "training_rate", title="Training", digits=2)


if __name__ == "__main__":
    main()
