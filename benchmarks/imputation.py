"""Score imputation on held-out molecules, beside neighbour smoothing and totalVI.

Every method sees 80% of the molecules. RNA and proteins are scored by the share of the Poisson deviance of the other
20% that is removed, from that of one mean profile; estimates are scaled to each cell's held-out total. ATAC is scored
by average precision in finding a masked 20% of the open entries among the closed ones.
"""

import mudata as md
import numpy as np
import pandas as pd
from common import options, read_set, report
from peers import components, counts, fit_scvi
from scipy import sparse
from scipy.special import xlogy
from sklearn.metrics import average_precision_score
from sklearn.neighbors import NearestNeighbors

import mufacet as mf

NEIGHBORS = (15, 50, 150)
# Peaks are scored in this many cells, which bounds the memory of the ranking.
ATAC_CELLS = 300


def thin(mdata: md.MuData, seed: int) -> dict[str, sparse.csr_matrix]:
    """Take a fifth of the molecules, or of the open peaks, out of the data and give them."""
    rng, held = np.random.default_rng(seed), {}
    for name, adata in mdata.mod.items():
        matrix = sparse.csr_matrix(adata.X)
        held[name] = matrix.copy()
        taken = (
            matrix.data * (rng.random(matrix.nnz) < 0.2)
            if name == "atac"
            else rng.binomial(matrix.data.astype(int), 0.2)
        )
        held[name].data = taken.astype(np.float32)
        adata.X = matrix - held[name]
    return held


def deviance(held: np.ndarray, estimate: np.ndarray) -> float:
    """Give half the Poisson deviance of estimates that are scaled to the held-out totals."""
    expected = estimate / estimate.sum(1, keepdims=True) * held.sum(1, keepdims=True)
    return float(xlogy(held, held / np.maximum(expected, 1e-12)).sum(dtype=np.float64))


def score(name: str, seen: sparse.csr_matrix, held: sparse.csr_matrix, estimate: np.ndarray) -> float:
    """Score an estimate of the first cells of a modality."""
    if name == "atac":
        closed = seen[:ATAC_CELLS].toarray() == 0
        return average_precision_score(held[:ATAC_CELLS].toarray()[closed] > 0, estimate[:ATAC_CELLS][closed])
    dense = held.toarray()
    return 1 - deviance(dense, estimate + 1e-9) / deviance(dense, np.broadcast_to(seen.mean(0).A + 1e-9, dense.shape))


def smoothed(name: str, seen: sparse.csr_matrix, neighbors: np.ndarray) -> np.ndarray:
    """Pool each cell with its neighbours and one average cell, which spares the peer infinite deviance."""
    if name == "atac":
        neighbors, seen = neighbors[:ATAC_CELLS], (seen > 0).astype(np.float32)
    rows = np.arange(0, neighbors.size + 1, neighbors.shape[1])
    pool = sparse.csr_matrix(
        (np.ones(neighbors.size, np.float32), neighbors.ravel(), rows), (len(neighbors), seen.shape[0])
    )
    pooled = (pool @ seen).toarray() + seen.mean(0).A
    return pooled / pooled.sum(1, keepdims=True) * seen[: len(pooled)].sum(1).A


def estimates(mdata: md.MuData, methods: list[str], seed: int, accelerator: str):
    """Give each method's name, a modality and its estimate."""
    for method in ("scmcs", "scmnmf"):
        if method in methods:
            model = getattr(mf.tl, method)(mdata, random_state=seed, accelerator=accelerator, progress_bar=False)
            for name in mdata.mod:
                cells = mdata[:ATAC_CELLS].copy() if name == "atac" else mdata
                yield method, name, model.get_imputed(name, mdata=cells).to_numpy()
    if "smoothing" in methods:
        spaces = {name: components(adata, name, seed) for name, adata in counts(mdata).items()}
        spaces["joined"] = np.hstack([space / np.sqrt(space.var(0).sum()) for space in spaces.values()])
        for space, points in spaces.items():
            nearest = NearestNeighbors().fit(points).kneighbors(points, max(NEIGHBORS), return_distance=False)
            for k in NEIGHBORS:
                for name in mdata.mod.keys() & {space} | (set(mdata.mod) if space in ("rna", "joined") else set()):
                    yield f"smoothing: {k} in {space}", name, smoothed(name, mdata[name].X, nearest[:, :k])
    if "totalvi" in methods and set(mdata.mod) == {"rna", "adt"} and seed == 0:
        model = fit_scvi(mdata, seed, accelerator)
        values = model.get_normalized_expression(n_samples=25, return_mean=True, include_protein_background=True)
        for name, table in zip(("rna", "adt"), values):
            yield "totalvi", name, table.reindex(columns=mdata[name].var_names, fill_value=0).to_numpy()


def main() -> None:
    """Print the mean scores; of the smoothings, the best for each modality."""
    parser = options(__doc__)
    parser.add_argument("--sets", nargs="+", default=["pbmc_10x10k", "snare_adbrain", "pbmc_facs_zheng"])
    parser.add_argument("--methods", nargs="+", default=["scmcs", "scmnmf", "smoothing", "totalvi"])
    args, rows = parser.parse_args(), []
    for data in args.sets:
        for seed in range(args.seeds):
            mdata = read_set(args.folder, data)
            held = thin(mdata, seed)
            for method, name, estimate in estimates(mdata, args.methods, seed, args.accelerator):
                rows.append((data, name, method, score(name, mdata[name].X, held[name], estimate)))
    table = pd.DataFrame(rows, columns=["set", "modality", "method", "score"])
    table = table.pivot_table("score", ["set", "modality"], "method")
    smoothings = table.filter(like="smoothing")
    if len(smoothings.columns):
        table = table.drop(columns=smoothings.columns).assign(
            smoothing=smoothings.max(axis=1), best=smoothings.idxmax(axis=1)
        )
    report(table, args.output, "imputation", title="Deviance removed; for ATAC, average precision", digits=4)


if __name__ == "__main__":
    main()
