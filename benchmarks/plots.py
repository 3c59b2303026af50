"""Seconds to draw and save each plot that reads every cell or feature: ``python benchmarks/plots.py [large|wide]``.

The models are fitted to 2,000 simulated cells, which are then repeated, since a plot reads only stored results.
"""

import io
import sys
import time

import matplotlib.pyplot as plt
import numpy as np

import mufacet as mf

# Cells, genes, peaks and proteins.
SHAPES = {"large": (1_000_000, 200, 0, 20), "wide": (20_000, 20_000, 100_000, 0)}
N_FITTED = 2_000


def results(n_cells, n_genes, n_peaks, n_proteins):
    """Give this many cells with every result that the plots need."""
    mdata = mf.datasets.simulate(N_FITTED, n_genes=n_genes, n_peaks=n_peaks, n_proteins=n_proteins, n_types=12)
    model = mf.tl.scmnmf(mdata, progress_bar=False)
    mf.tl.impute(mdata, model, modalities=["rna"])
    mf.tl.alternative_clusterings(mdata, n_clusters=[12, 2], use_rep="X_scmnmf")
    mf.tl.explain_facets(mdata)
    mf.tl.markers(mdata, "cell_type")
    rng = np.random.default_rng(0)
    rows = rng.integers(N_FITTED, size=n_cells)
    names = np.arange(n_cells).astype(str)
    parts = {name: adata[rows].copy() for name, adata in mdata.mod.items()}
    for adata in parts.values():
        adata.obs_names = names
    large = type(mdata)(parts, uns=mdata.uns)
    for column, values in mdata.obs.items():
        large.obs[column] = values.array[rows]
    for key in ("X_scmnmf", "X_facet_1", "X_facet_2"):
        points = mdata.obsm[key][rows]
        large.obsm[key] = points + points.std() / 5 * rng.standard_normal(points.shape, dtype=np.float32)
    large.obs["hundred"] = (rows % 100).astype(str)
    return large


def main(shape):
    """Time each plot, from the call to the saved PNG."""
    mdata = results(*SHAPES[shape])
    genes = list(mdata["rna"].var_names[:3])
    calls = {
        "clusterings, first call": ("clusterings", {}),
        "clusterings, 100 clusters": ("clusterings", {"keys": "hundred"}),
        "clusterings, 3 genes": ("clusterings", {"keys": genes}),
        "clusterings, 3 imputed genes": ("clusterings", {"keys": genes, "layer": "imputed"}),
        "imputation": ("imputation", {"features": genes}),
        "sankey": ("sankey", {"keys": ["cell_type", "hundred"]}),
        "factors": ("factors", {"groupby": ["cell_type", "hundred"]}),
        "loadings": ("loadings", {}),
        "markers": ("markers", {}),
        "facets": ("facets", {}),
        "tree": ("tree", {"key": "scmnmf", "groupby": "cell_type", "n_clusters": 100}),
    }
    for title, (name, options) in calls.items():
        start = time.process_time()
        getattr(mf.pl, name)(mdata, show=False, **options)
        plt.savefig(io.BytesIO())
        plt.close()
        print(f"{shape:6} {title:30} {time.process_time() - start:5.1f} s of CPU", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or SHAPES:
        main(name)
