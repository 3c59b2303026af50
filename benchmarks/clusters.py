"""The tree of clusters: its accuracy, its sensitivity to each constant, and the time of a cut."""

import time
from pathlib import Path

import mudata as md
import numpy as np
import pandas as pd
import torch
from common import MODELS, SIX_SETS, options, read_set, report

import mufacet as mf
from mufacet._cluster import constants
from mufacet._cluster.clustering import Clustering

WITHOUT_BATCHES = ("pbmc_teaseq_rna_adt", "pbmc_facs_zheng", "sln111_d2_rna", "hashed_celllines")
WITH_BATCHES = ("covid_cite_liu", "bmmc_cite_600", "adt_13studies", "pancreas_2tech", "mixology_rnamix", "myeloid_paul")
LEVELS = (3, 6, 10, 16, 25, 40)
MAX_CELLS = 8_000
VARIANTS = {
    "SIGNIFICANCE": (1.5, 3.0),
    "MARGIN": (0.3, 0.7),
    "WINDOW": (0.3, 0.5),
    "MIN_CELLS": (3, 10),
    "LEAVES_PER_ROOT": (1.5, 4.0),
    "N_NEIGHBORS": (8, 30),
    "N_GROUPS": (20, 80),
    "SHRINKAGE": (0.05, 0.5),
    "EMPHASIS": (0.0, 0.5),
}


def sample_of(folder: Path, name: str) -> md.MuData:
    """Read a seeded sample of a set."""
    mdata = read_set(folder, name)
    return mdata[np.sort(np.random.default_rng(0).permutation(mdata.n_obs)[:MAX_CELLS])].copy()


def scores(truth: pd.Series, default: np.ndarray, cuts: dict[int, np.ndarray]) -> dict[str, float]:
    """Score the default clusters, those at the true number, and each type's best cluster at any of the levels."""
    tables = [pd.crosstab(truth.to_numpy(), np.asarray(cuts[k])) for k in LEVELS]
    best = pd.concat([(2 * t / np.add.outer(t.sum(axis=1).values, t.sum().values)).max(axis=1) for t in tables], axis=1)
    return {
        "clusters": len(set(default)),
        "ARI": mf.metrics.ari(truth, default),
        "ARI, true number": mf.metrics.ari(truth, cuts[truth.nunique()]),
        "F1 by type, any level": best.max(axis=1)[tables[0].sum(axis=1) >= 10].mean(),
    }


def accuracy(folder: Path, accelerator: str) -> tuple[pd.DataFrame, list[tuple[np.ndarray, pd.Series]]]:
    """Score both models on each set, and keep the six sets' embeddings."""
    rows, embeddings = [], []
    for name in (*SIX_SETS, *WITHOUT_BATCHES, *WITH_BATCHES):
        mdata = sample_of(folder, name)
        truth, batch = mdata.obs["cell_type"].astype(str), "batch" if name in WITH_BATCHES else None
        for key, settings in (*((key, {}) for key in MODELS), ("scmnmf", {"n_factors": 2})):
            getattr(mf.tl, key)(mdata, batch_key=batch, accelerator=accelerator, progress_bar=False, **settings)
            cuts = {}
            for k in {*LEVELS, truth.nunique()}:
                mf.tl.recut(mdata, k, key=key, key_added="level")
                cuts[k] = mdata.obs["level"].to_numpy()
            row = {"model": key + (", 2 factors" if settings else ""), "sets": "six" if name in SIX_SETS else "ten"}
            rows.append(row | scores(truth, mdata.obs[key].to_numpy(), cuts))
            print(name, rows[-1], flush=True)
        if name in SIX_SETS:
            embeddings.append((mdata.obsm["X_scmcs"], truth))
    table = pd.DataFrame(rows)
    return pd.concat([table, table.assign(sets="all")]).groupby(["model", "sets"]).mean(), embeddings


def sensitivity(embeddings: list[tuple[np.ndarray, pd.Series]]) -> pd.DataFrame:
    """Cluster the embeddings again with one constant changed at a time."""

    def mean_scores(seed: int = 0) -> pd.Series:
        rows = []
        for embedding, truth in embeddings:
            rule = Clustering().fit(torch.as_tensor(embedding), None, seed)
            leaves, default, _ = rule.assign(torch.as_tensor(embedding))
            rows.append(scores(truth, default, {k: rule.tree.cut(k)[leaves] for k in (*LEVELS, truth.nunique())}))
        return pd.DataFrame(rows).mean()

    table = {f"defaults, seed {seed}": mean_scores(seed) for seed in range(3)}
    for name, values in VARIANTS.items():
        default = getattr(constants, name)
        for value in values:
            setattr(constants, name, value)
            table[f"{name} = {value}"] = mean_scores()
        setattr(constants, name, default)
    return pd.DataFrame(table).T.rename_axis("setting")


def speed() -> pd.DataFrame:
    """Time the tree on an embedding of 30 types, and a cut of what is stored."""
    rng, seconds = np.random.default_rng(0), {}
    for n_cells in (10_000, 100_000, 1_000_000):
        points = 2 * rng.normal(size=(30, 40))[rng.integers(0, 30, n_cells)] + rng.normal(size=(n_cells, 40))
        start = time.process_time()
        Clustering().fit(torch.as_tensor(points, dtype=torch.float32))
        seconds[f"tree, {n_cells:,} cells"] = time.process_time() - start
    mdata = mf.datasets.simulate(100_000, n_genes=50, n_peaks=0, n_proteins=0)
    mf.tl.scmnmf(mdata, n_factors=6, n_passes=0, progress_bar=False)
    start = time.process_time()
    mf.tl.recut(mdata, 30, key="scmnmf")
    seconds["tl.recut, 100,000 cells"] = time.process_time() - start
    return pd.DataFrame({"CPU seconds": seconds}).rename_axis("work")


def main() -> None:
    """Print and save the tables."""
    args = options(__doc__).parse_args()
    table, embeddings = accuracy(args.folder, args.accelerator)
    report(table, args.output, "clusters", title="Clusters")
    report(sensitivity(embeddings), args.output, "clusters_sensitivity", title="Sensitivity, on the six sets")
    report(speed(), args.output, "clusters_speed", title="Speed of the tree")


if __name__ == "__main__":
    main()
