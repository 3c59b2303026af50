"""Batches, species, and modalities that are missing or poor: python benchmarks/integration.py FOLDER."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import peers
from common import MODELS, options, read_set, report
from mapping import blood
from scipy import sparse
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsClassifier

import mufacet as mf

MAX_CELLS = 8_000
BATCH_SETS = {
    **dict.fromkeys(("adt_13studies", "pancreas_2tech", "mixology_rnamix", "covid_cite_liu"), "batch"),
    "kang_8donors": "condition",
}
STUDIES = ("pbmc_10x10k_4000g", "pbmc_facs_zheng", "pbmc_teaseq_rna_adt", "kang_8donors")
# The mouse spleen's types that human blood has too, by the end of their names. This table is model-labelled.
MOUSE = {
    "B": (" B cells",),
    "CD4 T": ("CD4 T cells", "Tregs"),
    "CD8 T": ("CD8 T cells",),
    "NK": ("NK cells",),
    "CD14 monocyte": ("Ly6-high monocytes",),
    "CD16 monocyte": ("Ly6-low monocytes",),
    "DC": ("cDC1s", "cDC2s"),
}

Study = tuple[str, md.MuData]


def labelled(counts: dict[str, ad.AnnData], types: pd.Series, batch: object) -> md.MuData:
    """Give bare counts with the columns ``cell_type`` and ``batch``, which follow ``types``."""
    mdata = md.MuData({name: ad.AnnData(a.X, obs=a.obs[[]], var=a.var[[]]) for name, a in counts.items()})
    columns = pd.DataFrame({"cell_type": types.astype(str), "batch": np.asarray(batch).astype(str)})
    mdata.obs = columns.loc[mdata.obs_names]
    return mdata


def sampled(folder: Path, name: str, n_cells: int = MAX_CELLS) -> md.MuData:
    """Read at most ``n_cells`` cells of a set."""
    mdata = read_set(folder, name)
    return mdata[np.sort(np.random.default_rng(0).permutation(mdata.n_obs)[:n_cells])].copy()


def joined(studies: dict[str, ad.AnnData]) -> md.MuData:
    """Join studies on the genes that they share."""
    rna = ad.concat(studies, label="batch", index_unique="_")
    return labelled({"rna": rna}, rna.obs["cell_type"], rna.obs["batch"])


def batches(folder: Path, rng: np.random.Generator) -> Iterator[Study]:
    """Give real batches: studies, protocols, runs and a treatment."""
    yield "4 blood studies", joined({name: blood(folder, name, 2_000) for name in STUDIES})
    for name, column in BATCH_SETS.items():
        mdata = sampled(folder, name)
        yield name, labelled(mdata.mod, mdata.obs["cell_type"], mdata.obs[column])


def species(folder: Path, rng: np.random.Generator) -> Iterator[Study]:
    """Give mouse spleen with human blood, and sets in which part of the cells had their genes disturbed."""
    spleen = sampled(folder, "sln111_d2_rna", 3_000)
    mouse, names = spleen["rna"], spleen.obs["cell_type"].astype(str)
    mouse.var_names = mouse.var_names.str.upper()
    mouse.obs["cell_type"] = np.select([names.str.endswith(ends) for ends in MOUSE.values()], list(MOUSE), "")
    mouse = mouse[mouse.obs["cell_type"] != "", ~mouse.var_names.duplicated()]
    yield "mouse and human", joined({"mouse": mouse, "human": blood(folder, STUDIES[0], 2_500)})

    for name in ("pbmc_10x10k_4000g", "pancreas_2tech", "snare_adbrain"):
        mdata = sampled(folder, name, 4_000)
        if "batch" in mdata.obs:
            mdata = mdata[mdata.obs["batch"] == mdata.obs["batch"].mode()[0]].copy()
        counts, types = mdata["rna"].X.toarray(), pd.factorize(mdata.obs["cell_type"])[0]
        # Each type has its own share in the second species, whose genes get gains, and half of them other names.
        other = rng.random(len(types)) < rng.uniform(0.15, 0.65, types.max() + 1)[types]
        order = np.arange(counts.shape[1])
        swapped = rng.permutation(order)[: len(order) // 2]
        order[swapped] = rng.permutation(swapped)
        gains = rng.normal(-0.5, 1, len(order)) + rng.normal(0, 0.3, (types.max() + 1, len(order)))
        changed = counts[other][:, order] * np.exp(gains[types[other]])
        counts[other] = np.floor(changed + rng.random(changed.shape))
        mdata["rna"].X = sparse.csr_matrix(counts)
        yield f"{name}, disturbed", labelled({"rna": mdata["rna"]}, mdata.obs["cell_type"], other)


def modalities(folder: Path, rng: np.random.Generator) -> Iterator[Study]:
    """Give sets in which half the cells, named as a batch, lack the second modality or have a failed staining."""
    for name, second in {"pbmc_10x10k": "adt", "pbmc_specter": "adt", "cellmix_snare": "atac"}.items():
        mdata = sampled(folder, name)
        half = rng.random(mdata.n_obs) < 0.5
        yield (
            f"{name}, lacking",
            labelled({"rna": mdata["rna"], second: mdata[second][~half]}, mdata.obs["cell_type"], half),
        )
    mdata = sampled(folder, "pbmc_10x10k")
    half, counts = rng.random(mdata.n_obs) < 0.5, mdata["adt"].to_df().to_numpy(copy=True)
    counts[half] = rng.poisson(counts.sum(0) / counts.sum() * rng.lognormal(6, 0.4, (half.sum(), 1)))
    mdata["adt"].X = sparse.csr_matrix(counts)
    yield "pbmc_10x10k, failed", labelled(mdata.mod, mdata.obs["cell_type"], half)


def across_batches(points: np.ndarray, types: np.ndarray, batch: np.ndarray) -> float:
    """Type each cell by its ten nearest cells of other batches, and give the mean F1 of types of ten or more cells."""
    voted = np.empty_like(types)
    for level in set(batch):
        own = batch == level
        voted[own] = KNeighborsClassifier(10).fit(points[~own], types[~own]).predict(points[own])
    table = pd.crosstab(types, batch)
    shared = table.index[(table > 0).sum(axis=1) > 1]
    rows, scored = np.isin(types, shared), shared[table.loc[shared].sum(axis=1) >= 10]
    return f1_score(types[rows], voted[rows], average="macro", labels=scored)


def ours(key: str, mdata: md.MuData, seed: int, accelerator: str) -> np.ndarray:
    """Embed with one of the models."""
    getattr(mf.tl, key)(mdata, batch_key="batch", random_state=seed, accelerator=accelerator, progress_bar=False)
    return mdata.obsm[f"X_{key}"]


def harmony(mdata: md.MuData, seed: int, accelerator: str) -> np.ndarray:
    """Correct the joined principal components with harmonypy at its defaults."""
    import harmonypy

    components = peers.joined_pca(mdata, seed, accelerator)
    result = harmonypy.run_harmony(components, mdata.obs[["batch"]], "batch", random_state=seed, verbose=False).Z_corr
    # Its releases differ in which way round they give the result.
    return result if len(result) == mdata.n_obs else result.T


TASKS = {task.__name__: task for task in (batches, species, modalities)}
METHODS: dict[str, Callable] = {**{key: partial(ours, key) for key in MODELS}, "harmony": harmony}


def main() -> None:
    """Run the benchmark."""
    parser = options(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for task in args.tasks:
        rows = []
        # Harmony needs every modality in every cell.
        methods = [method for method in args.methods if (task, method) != ("modalities", "harmony")]
        for seed in range(args.seeds):
            for name, mdata in TASKS[task](args.folder, np.random.default_rng(seed)):
                types, batch = (mdata.obs[column].to_numpy(dtype=str) for column in ("cell_type", "batch"))
                row = {"set": name}
                for method in methods:
                    points = METHODS[method](mdata, seed, args.accelerator)
                    row[f"{method} F1"] = across_batches(points, types, batch)
                    row[f"{method} mixing"] = min(1, mf.metrics.batch_mixing(points, batch, types))
                rows.append(row)
        table = pd.DataFrame(rows).groupby("set", sort=False).mean()
        table.loc["mean"] = table.mean()
        report(table, args.output, f"integration_{task}", title=f"{task.capitalize()}, mean of {args.seeds} seeds")


if __name__ == "__main__":
    main()
