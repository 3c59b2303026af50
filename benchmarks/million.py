"""A million cells from a backed file, through both models and the facets: python benchmarks/million.py.

The cells (2,000 genes, 20,000 peaks, 4 types, 2 states, 3 batches) are simulated once, into 10 GB on disk.
"""

from pathlib import Path

import mudata as md
import pandas as pd
from common import HERE, isolated, measured, options, report

import mufacet as mf


def write_cells(file: Path, n_cells: int) -> None:
    """Simulate the cells; the file gets its name only once it is whole."""
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = file.with_suffix(".part.h5mu")
    mf.datasets.simulate(
        n_cells, n_genes=2_000, n_peaks=20_000, n_proteins=0, n_batches=3, path=unfinished
    ).file.close()
    unfinished.rename(file)


def main() -> None:
    """Run the benchmark."""
    parser = options(__doc__, data=False)
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--file", type=Path, help="where the cells are kept; by default in benchmarks/cache")
    args = parser.parse_args()
    file = args.file or HERE / "cache" / f"simulated_{args.cells}.h5mu"
    if not file.exists():
        status, cause = isolated(write_cells, file, args.cells)
        if status != "ok":
            parser.exit(1, f"Simulation {status}: {cause}\n")

    mdata, rows = md.read_h5mu(file, backed=True), []
    n_types, n_states, n_batches = mdata.obs[["cell_type", "state", "batch"]].nunique().tolist()
    training = {"batch_key": "batch" if n_batches > 1 else None, "progress_bar": False}
    steps = [
        (mf.tl.scmcs, {"n_clusters": n_types, **training}, ["scmcs"]),
        (mf.tl.alternative_clusterings, {"n_clusters": [n_types, n_states]}, ["facet_1", "facet_2"]),
        (mf.tl.scmnmf, {"n_clusters": n_types, **training}, ["scmnmf"]),
    ]
    for function, settings, keys in steps:
        with measured() as cost:
            function(mdata, accelerator=args.accelerator, **settings)
        row = {"call": f"tl.{function.__name__}", "seconds": cost.seconds, "process peak, GB": cost.peak_mb / 1000}
        for key, label in zip(keys, ["cell_type", "state"]):
            row[f"ARI, {label}"] = mf.metrics.ari(mdata.obs[label], mdata.obs[key])
        rows.append(row)
        print(row, flush=True)
    title = f"{mdata.n_obs:,} cells in a backed file of {file.stat().st_size / 1e9:.1f} GB"
    report(pd.DataFrame(rows).set_index("call"), args.output, f"backed_{mdata.n_obs}", title=title, digits=2)


if __name__ == "__main__":
    main()
