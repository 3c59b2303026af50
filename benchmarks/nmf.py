"""SCMNMF with and without its graph term, and its speed beside scikit-learn's NMF and SnapATAC2."""

import time
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import peers
from common import SIX_SETS, options, read_set, report
from scipy.sparse import csr_matrix, hstack
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning

import mufacet as mf
from mufacet._linalg.sparse import place
from mufacet._runtime.devices import resolve_device
from mufacet._scmnmf.coverage import Block
from mufacet._scmnmf.objective import Factors, Penalties
from mufacet._scmnmf.solver import descend
from mufacet._scmnmf.start import sketch, start_factors
from mufacet._scmnmf.target import Completed, Target

N_FACTORS = 25
LOSS_MARGIN = 5e-4
N_REPEATS = 3


def graph_comparison(folder: Path, n_seeds: int, accelerator: str) -> pd.DataFrame:
    """Score the clusters at their true number, with the default graph weight and with none."""
    rows = []
    for name in (*SIX_SETS, "sim1_scmnmf"):
        mdata = read_set(folder, name)
        labels = mdata.obs["cell_type"]
        settings = {"n_clusters": labels.nunique(), "accelerator": accelerator, "progress_bar": False}
        for seed in range(n_seeds):
            row = {"set": name, "seed": seed}
            for suffix, weight in (("", {}), (", no graph", {"graph_weight": 0})):
                mf.tl.scmnmf(mdata, random_state=seed, **settings, **weight)
                row[f"ARI{suffix}"] = mf.metrics.ari(labels, mdata.obs["scmnmf"])
                row[f"AMI{suffix}"] = mf.metrics.ami(labels, mdata.obs["scmnmf"])
            rows.append(row)
    scores = pd.DataFrame(rows)
    six = scores[scores["set"].isin(SIX_SETS)].groupby("seed", as_index=False).mean(numeric_only=True)
    by_set = pd.concat([scores, six.assign(set="mean of the six")]).drop(columns="seed").groupby("set", sort=False)
    return by_set.mean().assign(**{"ARI range over seeds": by_set["ARI"].agg(np.ptp)})


def loss(matrix: csr_matrix, w: np.ndarray, h: np.ndarray) -> float:
    """Give the squared error in float64, apart from either solver's own bookkeeping."""
    matrix, w, h = matrix.astype(np.float64), w.astype(np.float64), h.astype(np.float64)
    return float(matrix.data @ matrix.data - 2 * np.sum(w * (matrix @ h.T)) + np.sum((w.T @ w) * (h @ h.T)))


def factorize_until(matrix: csr_matrix, goal: float, accelerator: str) -> tuple[np.ndarray, np.ndarray]:
    """Factorise with no penalties, from the matrix on the host, until the loss is at most ``goal`` or stops falling."""
    target = Target([Block.complete(place(matrix, resolve_device(accelerator)))])
    start = Factors.unclustered(*start_factors(sketch(Completed.with_means(target), N_FACTORS), N_FACTORS))
    for factors, terms in descend(target, start, Penalties(), tol=1e-7):  # noqa: B007
        if terms["objective"] <= goal:
            break
    return factors.scores.T.numpy(force=True), factors.loadings.numpy(force=True)


def fastest(work: Callable[[], object], n_repeats: int = N_REPEATS) -> tuple[float, object]:
    """Give the least wall time of a few runs, and the last result."""
    times = []
    for _ in range(n_repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def speed_comparison(folder: Path, accelerator: str) -> pd.DataFrame:
    """Time everything on snare_adbrain. Both plain factorisations get the same log-normalised matrix."""
    mdata = read_set(folder, "snare_adbrain")
    blocks = [peers.normalized(adata, "rna").X for adata in peers.counts(mdata).values()]
    matrix = csr_matrix(hstack(blocks), dtype=np.float32)
    peer = NMF(N_FACTORS, random_state=0)
    peer_seconds, w = fastest(lambda: peer.fit_transform(matrix))
    peer_loss = loss(matrix, w, peer.components_)
    alone_seconds, alone = fastest(lambda: factorize_until(matrix, peer_loss * (1 + LOSS_MARGIN), accelerator))
    settings = {"n_clusters": mdata.obs["cell_type"].nunique(), "accelerator": accelerator, "progress_bar": False}
    seconds = {
        "scikit-learn NMF(25)": peer_seconds,
        "factorisation alone": alone_seconds,
        "tl.scmnmf": fastest(lambda: mf.tl.scmnmf(mdata, **settings))[0],
        "tl.scmnmf, n_clusters=None": fastest(lambda: mf.tl.scmnmf(mdata, **settings | {"n_clusters": None}))[0],
    }
    if find_spec("snapatac2"):
        seconds["SnapATAC2 multi_spectral"] = fastest(lambda: peers.snapatac2(mdata, 0, accelerator), 2)[0]
    else:
        print("SnapATAC2 is not installed, so it is left out.")
    table = pd.DataFrame({"seconds": seconds}).rename_axis("work")
    table["times as fast as NMF(25)"] = peer_seconds / table["seconds"]
    table["times as fast as SnapATAC2"] = seconds.get("SnapATAC2 multi_spectral", np.nan) / table["seconds"]
    table.loc["factorisation alone", "loss above NMF(25), %"] = 100 * (loss(matrix, *alone) / peer_loss - 1)
    return table


def main() -> None:
    """Print and save the tables."""
    parser = options(__doc__)
    parser.add_argument("--only", choices=["graph", "speed"], help="make one of the two tables")
    args = parser.parse_args()
    # scikit-learn stops at its default of 200 iterations, which is what its users get.
    warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn")
    if args.only != "speed":
        table = graph_comparison(args.folder, args.seeds, args.accelerator)
        report(table, args.output, "nmf_graph", title=f"SCMNMF with and without the graph term, {args.seeds} seeds")
    if args.only != "graph":
        report(
            speed_comparison(args.folder, args.accelerator), args.output, "nmf_speed", title="Speed on snare_adbrain"
        )


if __name__ == "__main__":
    main()
