"""Time and memory at a real multiome's width: python benchmarks/wide.py [--parts peers memory].

The cells have 20,000 genes and 100,000 peaks, about 6,800 non-zero counts each, and ten types. They are simulated once,
into 55 kB of disk a cell. Each call runs in a fresh process, and its time leaves out the imports.
"""

import resource
import warnings
from pathlib import Path

import anndata as ad
import h5py
import mudata as md
import numpy as np
import pandas as pd
from common import HERE, isolated, measured, options, report
from scipy.sparse import csr_matrix

import mufacet as mf

N_TYPES = 10
# Features, and molecules a cell.
MODALITIES = {"rna": (20_000, 2_500), "atac": (100_000, 5_500)}
N_QUANTILES = 2**20
CHROMOSOME, PEAK_SPACING = 125_000_000, 25_000


def write_cells(file: Path, n_cells: int) -> None:
    """Draw each cell's molecules from its type's rates, a thousand cells at a time."""
    rng, unfinished = np.random.default_rng(1), file.with_suffix(".part.h5mu")
    types = rng.integers(N_TYPES, size=n_cells)
    places = PEAK_SPACING * np.arange(MODALITIES["atac"][0])
    names = {
        "rna": [f"gene_{number}" for number in range(MODALITIES["rna"][0])],
        "atac": [f"chr{1 + at // CHROMOSOME}:{at % CHROMOSOME}-{at % CHROMOSOME + 500}" for at in places],
    }
    obs = pd.DataFrame(index=[f"cell_{number}" for number in range(n_cells)])
    mdata = md.MuData({name: ad.AnnData(obs=obs, var=pd.DataFrame(index=own)) for name, own in names.items()})
    mdata.obs["cell_type"] = pd.Categorical(types.astype(str))
    file.parent.mkdir(parents=True, exist_ok=True)
    mdata.write(unfinished)
    with h5py.File(unfinished, "a") as root:
        for name, (n_features, depth) in MODALITIES.items():
            rates = rng.lognormal(0, 1.2, n_features) * np.where(rng.random((N_TYPES, n_features)) < 0.05, 4.5, 1)
            levels = (np.arange(N_QUANTILES) + 0.5) / N_QUANTILES
            quantiles = np.stack([np.searchsorted(own.cumsum() / own.sum(), levels) for own in rates]).astype(np.int32)
            group = root["mod"][name]
            group.pop("X", None)
            for own in np.array_split(types, -(-n_cells // 1000)):
                draws = np.sort(rng.integers(N_QUANTILES, size=(len(own), depth), dtype=np.int32))
                entries = np.ones(draws.size, np.float32), quantiles[own[:, None], draws].ravel()
                block = csr_matrix((*entries, np.arange(len(own) + 1) * depth), shape=(len(own), n_features))
                block.sum_duplicates()
                if "X" in group:
                    ad.io.sparse_dataset(group["X"]).append(block)
                else:
                    ad.io.write_elem(group, "X", block)
    unfinished.rename(file)


def cells(cache: Path, n_cells: int) -> Path:
    """Give the file of so many cells, which is written at its first use."""
    if not (file := cache / f"wide_{n_cells}.h5mu").exists():
        isolated(write_cells, file, n_cells)
    return file


def muon_steps(mdata: md.MuData) -> pd.Series:
    """Run muon's tutorial: PCA of 3,000 variable genes, LSI of the 50,000 most open peaks, and Leiden on both."""
    import muon
    import scanpy as sc

    rna, atac = mdata["rna"], mdata["atac"]
    sc.pp.normalize_total(rna)
    sc.pp.log1p(rna)
    sc.pp.highly_variable_genes(rna, n_top_genes=3_000)
    sc.pp.pca(rna, n_comps=40)
    atac = atac[:, atac.X.getnnz(axis=0).argsort()[-50_000:]].copy()
    muon.atac.pp.tfidf(atac)
    muon.atac.tl.lsi(atac, n_comps=25)
    parts = rna.obsm["X_pca"], atac.obsm["X_lsi"][:, 1:]
    return leiden(np.hstack([part / np.linalg.norm(part.std(axis=0)) for part in parts]))


def snapatac2_steps(mdata: md.MuData) -> pd.Series:
    """Run SnapATAC2's tutorial: ``multi_spectral`` of as many genes and peaks, and Leiden."""
    import scanpy as sc
    import snapatac2 as snap

    rna, atac = mdata["rna"], mdata["atac"]
    sc.pp.normalize_total(rna)
    sc.pp.log1p(rna)
    sc.pp.highly_variable_genes(rna, n_top_genes=3_000, subset=True)
    atac = atac[:, np.sort(atac.X.getnnz(axis=0).argsort()[-50_000:])].copy()
    return leiden(snap.tl.multi_spectral([rna, atac], features=None)[1])


def leiden(points: np.ndarray) -> pd.Series:
    """Cluster with scanpy's defaults."""
    import scanpy as sc

    adata = ad.AnnData(points)
    sc.pp.neighbors(adata, use_rep="X")
    sc.tl.leiden(adata, flavor="igraph", n_iterations=2)
    return adata.obs["leiden"]


def run(file: Path, call: str, backed: bool) -> dict[str, float]:
    """Measure one peer or model."""
    warnings.simplefilter("ignore")
    import muon  # noqa: F401

    mf.SCMCS, mf.SCMNMF  # noqa: B018
    mdata = mf.read_backed(file) if backed else md.read_h5mu(file)
    with measured() as cost:
        result = PEERS[call](mdata) if call in PEERS else getattr(mf.tl, call)(mdata, progress_bar=False)
    found, peak = result if call in PEERS else mdata.obs.get(call), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    ari = np.nan if found is None else mf.metrics.ari(mdata.obs["cell_type"], found.to_numpy())
    row = {"seconds": cost.seconds, "peak GB": peak * 1024 / 1e9, "rise GB": cost.rise_mb / 1e3, "ARI": ari}
    if backed:
        row["estimate GB"] = result.dataset.fit_bytes(result.dataset.sample_size()) / 1e9
    return row


PEERS = {"muon": muon_steps, "SnapATAC2": snapatac2_steps}


def main() -> None:
    """Run the benchmark."""
    parser = options(__doc__, data=False)
    parser.add_argument("--parts", nargs="+", choices=["peers", "rank", "memory"], default=["peers", "memory"])
    parser.add_argument("--cells", nargs="+", type=int, default=[20_000, 50_000, 200_000], help="for memory")
    parser.add_argument("--cache", type=Path, default=HERE / "cache", help="where the cells are kept")
    args = parser.parse_args()

    def table(runs: list[tuple[str, int]], backed: bool) -> pd.DataFrame:
        rows = {}
        for call, n_cells in runs:
            status, result = isolated(run, cells(args.cache, n_cells), call, backed)
            rows[call, n_cells] = result if status == "ok" else {"failed": f"{status}: {result}"}
            print(call, n_cells, rows[call, n_cells], flush=True)
        return pd.DataFrame(rows).T.rename_axis(["call", "cells"])

    if "peers" in args.parts:
        runs = [(call, 10_000) for call in ("scmcs", "scmnmf", *PEERS)]
        report(table(runs, backed=False), args.output, "wide_peers", title="In memory", digits=2)
    if "rank" in args.parts:
        runs = [(call, 5_000) for call in ("scmnmf", "select_rank")]
        report(table(runs, backed=False), args.output, "wide_rank", title="Choosing the rank", digits=2)
    if "memory" in args.parts:
        runs = [(call, n_cells) for n_cells in args.cells for call in ("scmcs", "scmnmf")]
        report(table(runs, backed=True), args.output, "wide_memory", title="From disk", digits=2)


if __name__ == "__main__":
    main()
