"""scMNMF's factors beside those of cNMF and MOFA+: how well each cell type is picked out by its best factor."""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import mudata as md
import numpy as np
import pandas as pd
import peers
from clusters import sample_of
from common import isolated, options, report
from sklearn.metrics import average_precision_score

import mufacet as mf

SETS = ("pbmc_10x10k_4000g", "pbmc_specter", "snare_adbrain", "sln111_d2_rna", "pbmc_facs_zheng", "kang_8donors")
N_FACTORS = 25
N_RESTARTS = 10


def scmnmf(mdata: md.MuData, **settings: object) -> np.ndarray:
    """Factorise with no pull towards the clusters, which would lend the factors their accuracy."""
    mf.tl.scmnmf(mdata, n_factors=N_FACTORS, cluster_weight=0, progress_bar=False, **settings)
    return mdata.obsm["X_scmnmf"]


def cnmf(mdata: md.MuData) -> np.ndarray:
    """Run cNMF on the RNA, which is all that it takes."""
    from cnmf import cNMF

    rna = peers.counts(mdata)["rna"]
    rna = rna[:, np.asarray(rna.X.sum(0)).ravel() > 0].copy()
    with tempfile.TemporaryDirectory() as folder:
        rna.write(f"{folder}/counts.h5ad")
        run = cNMF(output_dir=folder, name="run")
        run.prepare(f"{folder}/counts.h5ad", [N_FACTORS], N_RESTARTS, seed=0, num_highvar_genes=min(2000, rna.n_vars))
        run.factorize()
        run.combine()
        run.consensus(N_FACTORS, density_threshold=2.0, show_clustering=False, build_ref=False)
        return run.load_results(N_FACTORS, density_threshold=2.0, norm_usage=True)[0].to_numpy()


def mofa(mdata: md.MuData) -> np.ndarray:
    """Run MOFA+. Its factors have no natural sign, so each counts both ways."""
    factors = peers.mofa(mdata, 0, "cpu", N_FACTORS)
    return np.hstack([factors, -factors])


METHODS = {
    "scMNMF": scmnmf,
    "scMNMF, RNA alone": lambda mdata: scmnmf(mdata, modalities=["rna"]),
    "scMNMF, consensus": lambda mdata: scmnmf(mdata, n_restarts=N_RESTARTS),
    "cNMF": cnmf,
    "MOFA+": mofa,
}


def score(folder: Path, name: str, method: str) -> tuple[float, float]:
    """Give the mean, over types of ten cells or more, of the best factor's average precision, and the CPU seconds."""
    mdata, start = sample_of(folder, name), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        factors = METHODS[method](mdata)
    seconds, truth = time.process_time() - start, mdata.obs["cell_type"]
    types = truth.value_counts().loc[lambda sizes: sizes >= 10].index
    return float(np.mean([max(average_precision_score(truth == t, f) for f in factors.T) for t in types])), seconds


def main() -> None:
    """Print and save the table."""
    parser = options(__doc__)
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--timeout", type=float, default=900, help="seconds that a peer gets for a set (900)")
    args = parser.parse_args()
    table = pd.DataFrame(index=pd.Index(args.sets, name="set"), columns=list(METHODS))
    for name in args.sets:
        for method in METHODS:
            if method.startswith("scMNMF"):
                status, result = "ok", score(args.folder, name, method)
            else:
                status, result = isolated(score, args.folder, name, method, timeout=args.timeout)
            table.loc[name, method] = "{:.3f} ({:.1f} s)".format(*result) if status == "ok" else status
            print(name, method, status, result, flush=True)
    report(table, args.output, "factors", title="Average precision of each type's best factor, with CPU seconds")


if __name__ == "__main__":
    main()
