"""A missing modality, for both models: python benchmarks/studies.py FOLDER."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import mudata as md
import numpy as np
import pandas as pd
import peers
from common import MODELS, options, read_set, report
from sklearn.neighbors import KNeighborsRegressor

import mufacet as mf

Fits = dict[str, Callable]


def correlation(predicted: np.ndarray, true: np.ndarray) -> float:
    """Give the mean over proteins of Pearson's correlation across cells."""
    return float(pd.DataFrame(predicted).corrwith(pd.DataFrame(true)).mean())


def centered_logs(counts: np.ndarray) -> np.ndarray:
    """Give centred log ratios, from which a cell's depth cancels."""
    return np.log1p(counts) - np.log1p(counts).mean(axis=1, keepdims=True)


def mosaic(folder: Path, fits: Fits, seed: int) -> Iterator[dict]:
    """Remove the proteins of half the cells, and score the clusters and the predicted proteins."""
    whole = read_set(folder, "pbmc_10x10k")
    types, hidden = whole.obs["cell_type"], np.random.default_rng(seed).permutation(whole.n_obs) % 2 == 0
    partial_data = md.MuData({"rna": whole["rna"].copy(), "adt": whole["adt"][~hidden].copy()})
    proteins = whole["adt"].to_df().to_numpy(dtype=float)
    scales = {"counts": np.asarray, "log counts": np.log1p, "centred log ratios": centered_logs}
    for key, fit in fits.items():
        fit(whole, n_clusters=types.nunique())
        model = fit(partial_data, n_clusters=types.nunique())
        predicted = model.get_imputed("adt").loc[whole.obs_names[hidden]].to_numpy()
        yield {
            "method": key,
            "ARI, complete": mf.metrics.ari(types, whole.obs[key]),
            "ARI, half without ADT": mf.metrics.ari(types, partial_data.obs[key].loc[types.index]),
            **{f"r, {name}": correlation(scale(predicted), scale(proteins[hidden])) for name, scale in scales.items()},
        }
    components = peers.components(peers.counts(whole)["rna"], "rna", seed)
    row: dict = {"method": "30-NN regression"}
    for name, scale in scales.items():
        # The regression is fitted on the scale on which it is scored, which favours it.
        predicted = (
            KNeighborsRegressor(30).fit(components[~hidden], scale(proteins[~hidden])).predict(components[hidden])
        )
        row[f"r, {name}"] = correlation(predicted, scale(proteins[hidden]))
    yield row


TASKS = {task.__name__: task for task in (mosaic,)}


def main() -> None:
    """Run the benchmark."""
    parser = options(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    args = parser.parse_args()
    for task in args.tasks:
        rows = []
        for seed in range(args.seeds):
            settings = {"accelerator": args.accelerator, "progress_bar": False, "random_state": seed}
            fits = {key: partial(getattr(mf.tl, key), **settings) for key in args.models}
            rows += TASKS[task](args.folder, fits, seed)
        table = pd.DataFrame(rows).groupby("method", sort=False).mean()
        report(table, args.output, task, title=f"{task.capitalize()}, mean of {args.seeds} seeds")


if __name__ == "__main__":
    main()
