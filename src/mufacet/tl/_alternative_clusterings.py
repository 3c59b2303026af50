"""Several clusterings of the same cells."""

import warnings
from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch
from anndata import AnnData
from mudata import MuData

from mufacet import _keys
from mufacet._data.lookup import as_list, get_embedding
from mufacet._facets.fitting import FacetOptions, find_facets
from mufacet._facets.inputs import MIN_CELLS, batch_codes, checked_numbers, depth_measures, given_codes, shuffled_rows
from mufacet._facets.report import doubts, summary
from mufacet._results.records import Field
from mufacet._results.writer import Writer
from mufacet._runtime.devices import resolve_device
from mufacet._runtime.log import logger

_MAX_SEARCH_CELLS = 20_000


def alternative_clusterings(
    mdata: MuData | AnnData,
    *,
    n_clusters: int | Sequence[int] | None = None,
    given: str | Sequence[str] | None = None,
    use_rep: str = "X_scmcs",
    n_starts: int = 32,
    n_search_cells: int = 3000,
    n_steps: int = 30,
    redundancy_weight: float = 1.0,
    clustering_weight: float = 0.1,
    accelerator: str = "auto",
    key_added: str = _keys.FACET,
    random_state: int = 0,
) -> None:
    """Find facets: clusterings of the same cells that are independent of one another, such as type and treatment.

    A search from many starts looks for splits that leave a gap and have the same kinds of cell on both sides. The
    tree of clusters of what remains is the main facet. The attention heads and losses of scMCs then refine them all.
    If the embedding was made with a ``batch_key``, a facet may act in its own way in each batch or donor.

    Parameters
    ----------
    mdata
        Cells with an embedding. Their counts, if present, serve only to recognise a split by sequencing depth.
    n_clusters
        One number of clusters for each facet; the facets are returned in this order, the stronger of equal
        numbers first. ``None`` chooses the numbers and how many facets there are, and orders them by strength.
    given
        Columns of ``obs`` with labels that are already known, such as cell type and batch. Only other facets are
        returned, and none if there is none. Labels may be missing.
    use_rep
        The embedding in ``obsm``.
    n_starts
        The number of small clusters, at least 8, whose offsets from their neighbours start each search for a split.
    n_search_cells
        The search sees at most this many cells, up to 20,000. Raise it for very small clusters or faint facets.
    n_steps
        Gradient steps on the paper's losses; 0 leaves the heads as the search set them.
    redundancy_weight, clustering_weight
        The weights of the dependence between heads and of the clustering loss (the paper's two betas).
    accelerator
        ``"auto"``, ``"cpu"``, ``"gpu"``, ``"cuda"`` or ``"mps"``.
    key_added
        The start of the names of the results. An earlier run under this key is replaced.
    random_state
        Seed.

    Returns
    -------
    ``obs[f"{key_added}_1"]``, ``obs[f"{key_added}_2"]``, ...
        The clusterings, as string categoricals with ``"0"`` the largest cluster. A barcode that is no cell has none.
    ``obs[f"{key_added}_1_confidence"]``, ...
        The probability of each cell's cluster.
    ``obsm[f"X_{key_added}_1"]``, ...
        Each facet's subspace.
    ``uns[key_added]``
        The ``"params"``; a ``"summary"`` in words; the ``"evidence"`` for each facet (strength, stability, gap,
        p-value against one hump, consistency, independence, share explained by depth); the same, with a reason, for
        splits that were ``"set_aside"``; and the ``"history"`` of the losses.

    Warns
    -----
    UserWarning
        If a returned facet has no gap between its clusters, follows depth, repeats another or has fewer real clusters
        than were asked for, and if no facet is returned.

    Examples
    --------
    >>> import mufacet as mf
    >>> import scanpy as sc
    >>> mdata = mf.datasets.simulate(600, n_peaks=0, n_proteins=0, n_types=3, state_effect=1.5)
    >>> mdata.obsm["X_pca"] = sc.pp.pca(np.log1p(mdata["rna"].X.toarray()), n_comps=10)
    >>> mf.tl.alternative_clusterings(mdata, given="cell_type", use_rep="X_pca")
    >>> mdata.uns["facet"]["summary"].split(". ")[0]
    'Found 1 facet, of 2 clusters, besides the given labels'
    >>> mf.metrics.ari(mdata.obs["state"], mdata.obs["facet_1"]) > 0.9
    True
    """
    writer = Writer(mdata, "tl.alternative_clusterings", key_added, uses=[Field("obsm", use_rep)])
    writer.claim_facets()
    _check_options(n_starts, n_search_cells, n_steps, redundancy_weight, clustering_weight)
    device = resolve_device(accelerator)
    points = get_embedding(mdata, use_rep)
    columns = as_list(given)
    writer.protect(*(Field("obs", column) for column in columns))
    rows = shuffled_rows(mdata.obs_names, points, random_state)
    codes = [given_codes(mdata, column, rows) for column in columns]
    searched = rows[:n_search_cells]
    numbers = checked_numbers(n_clusters, len(searched))
    if len(np.unique(points[searched], axis=0)) < max(numbers or [2]):
        raise ValueError(f"obsm[{use_rep!r}] has fewer distinct points than clusters to find. Use another embedding.")

    with writer:
        result = find_facets(
            torch.as_tensor(points[rows]),
            [torch.as_tensor(labels) for labels in codes],
            torch.as_tensor(batch_codes(mdata, use_rep)[rows]),
            torch.as_tensor(depth_measures(mdata, searched)),
            FacetOptions(numbers, n_starts, n_steps, (redundancy_weight, clustering_weight), device, random_state),
        )
        names = [_keys.facet(key_added, number + 1) for number in range(len(result.facets))]
        evidence = result.evidence.set_axis(names)
        verdict = summary(evidence, result.set_aside, len(searched), chosen=numbers is None, guided=bool(columns))
        logger.info(verdict)
        for doubt in doubts(evidence, [facet.n_halvings for facet in result.facets]) if names else [verdict]:
            warnings.warn(doubt, UserWarning, stacklevel=2)

        # Barcodes that are no cell take a last row, which has no label.
        back = np.full(len(points), -1)
        back[rows] = np.arange(len(rows))
        for name, facet in zip(names, result.facets, strict=True):
            writer.labels(name, np.append(facet.labels, -1)[back], np.pad(facet.confidence, (0, 1))[back])
            writer.embedding(_keys.embedding(name), np.pad(facet.subspace, ((0, 1), (0, 0)))[back])
        params = {
            "n_clusters": numbers,
            "given": columns or None,
            "use_rep": use_rep,
            "n_starts": n_starts,
            "n_search_cells": n_search_cells,
            "n_steps": n_steps,
            "redundancy_weight": redundancy_weight,
            "clustering_weight": clustering_weight,
            "accelerator": accelerator,
            "random_state": random_state,
        }
        tables = {"evidence": evidence, "set_aside": result.set_aside, "history": result.history}
        writer.result(params, summary=verdict, **tables)


def _check_options(n_starts: int, n_search_cells: int, n_steps: int, *weights: float) -> None:
    ranges = {
        "n_starts": (n_starts, 8, 256),
        "n_search_cells": (n_search_cells, MIN_CELLS, _MAX_SEARCH_CELLS),
        "n_steps": (n_steps, 0, 100_000),
    }
    for name, (value, low, high) in ranges.items():
        if not isinstance(value, Integral) or not low <= value <= high:
            raise ValueError(f"{name}={value!r} must be a whole number from {low} to {high:,}.")
    if not all(0 <= weight < np.inf for weight in weights):
        raise ValueError(f"redundancy_weight and clustering_weight must be finite and not negative, got {weights}.")
