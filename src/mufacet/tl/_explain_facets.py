"""What each facet means."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from mufacet import _keys, metrics
from mufacet._biology.specificity import most_specific
from mufacet._data.counts import Layer
from mufacet._data.lookup import Data, as_list, get_embedding, modalities_of, obs_column
from mufacet._data.sources import Modalities, choose_sources
from mufacet._facets.association import association
from mufacet._facets.stored import explanation_key, own_columns, stored_facets
from mufacet._results.records import Field
from mufacet._results.writer import Writer
from mufacet.tl._markers import markers

_MIN_LOG2_FOLD_CHANGE = 0.25
_ASSOCIATION_CELLS = 50_000
_QUALITY_CELLS = 5_000


def explain_facets(
    mdata: MuData | AnnData,
    *,
    facet_key: str = _keys.FACET,
    obs_keys: str | Sequence[str] | None = None,
    n_top: int = 25,
    modalities: Modalities = None,
    layer: Layer = None,
    key_added: str | None = None,
    random_state: int = 0,
) -> dict[str, pd.DataFrame]:
    """Describe each facet by its markers, the modality that carries it, and the annotations that it goes with.

    Parameters
    ----------
    mdata
        Raw counts, with the results of :func:`~mufacet.tl.alternative_clusterings`.
    facet_key
        The ``key_added`` of that call.
    obs_keys
        The annotations to compare the facets with. By default every column of ``obs``, the modalities' too, that
        mufacet did not write.
    n_top
        The most markers to list for a cluster in a modality.
    modalities, layer
        The modalities to test and where their counts are, if that is not evident.
    key_added
        Where the tables are stored; by default ``f"{facet_key}_explanation"``.
    random_state
        Seed for the samples of cells on which large data is scored.

    Returns
    -------
    These tables, which are also stored in ``uns[key_added]`` beside the ``"params"``:

    ``"markers"``
        The table of :func:`~mufacet.tl.markers` for each ``facet``, with the other facets and any given labels
        held fixed. Markers are ranked by ``specificity``: how much of their level the other cells lack, times how
        much more often they are seen in the cluster.
    ``"modalities"``
        Each modality's ``share`` of a facet's signal: the squared t statistics of the features that differ.
    ``"associations"``
        Each ``column``'s ``association`` with a facet, strongest first. Its ``measure`` is the adjusted mutual
        information for labels and epsilon squared of the ranks for numbers; both run from about 0 to 1.
    ``"quality"``
        Each facet's ``silhouette`` and ``dunn`` index in its own subspace, the same in the shared embedding, and
        the ``modality`` with the largest share.
    ``"diversity"``
        ``one_minus_nmi`` and ``one_minus_jaccard`` for each pair of facets.

    Examples
    --------
    >>> import mufacet as mf
    >>> import scanpy as sc
    >>> mdata = mf.datasets.simulate(600, n_peaks=0, n_types=3, state_modalities=["rna"], state_effect=1.5)
    >>> mdata.obsm["X_pca"] = sc.pp.pca(np.log1p(mdata["rna"].X.toarray()), n_comps=10)
    >>> mf.tl.alternative_clusterings(mdata, n_clusters=[3, 2], use_rep="X_pca")
    >>> tables = mf.tl.explain_facets(mdata)
    >>> tables["associations"].groupby("facet")["column"].first().to_dict()
    {'facet_1': 'cell_type', 'facet_2': 'state'}
    >>> tables["quality"].loc["facet_2", "modality"]
    'rna'
    """
    key_added = explanation_key(facet_key) if key_added is None else key_added
    writer = Writer(mdata, "tl.explain_facets", key_added, uses=[Field("uns", facet_key)])
    if n_top < 1:
        raise ValueError(f"n_top must be at least 1, not {n_top}.")
    result, facets = stored_facets(mdata, facet_key)
    columns = _annotations(mdata, facets) if obs_keys is None else as_list(obs_keys)
    kinds = {source.name: source.kind for source in choose_sources(mdata, modalities, any_kind=False)}
    names = list(kinds)

    with writer:
        tables = {
            "associations": _associations(mdata, facets, columns, random_state),
            "quality": _quality(mdata, facets, result["params"]["use_rep"], random_state),
            "diversity": _diversity(mdata, facets),
        }
        tops, shares = [], []
        for facet in facets:
            fixed = [*as_list(result["params"].get("given")), *(other for other in facets if other != facet)]
            table = markers(
                mdata,
                facet,
                within=fixed,
                modalities=modalities,
                layer=layer,
                min_log2_fold_change=None,
                key_added=None,
            )
            table.insert(0, "facet", facet)
            rising = table[(table["score"] > 0) & (table["log2_fold_change"] >= _MIN_LOG2_FOLD_CHANGE)]
            tops.append(most_specific(rising, kinds).query(f"rank <= {n_top}"))
            signal = (table["score"] ** 2).groupby(table["modality"]).sum().reindex(names, fill_value=0.0)
            share = (signal / signal.sum()).to_numpy()
            shares.append(pd.DataFrame({"facet": facet, "modality": names, "share": share}))
            tables["quality"].loc[facet, "modality"] = signal.idxmax() if signal.any() else ""
        tables["markers"] = pd.concat(tops, ignore_index=True)
        tables["modalities"] = pd.concat(shares, ignore_index=True)
        params = {
            "facet_key": facet_key,
            "obs_keys": obs_keys,
            "n_top": n_top,
            "modalities": modalities,
            "layer": layer,
            "random_state": random_state,
        }
        writer.result(params, **tables)
    return tables


def _annotations(data: Data, facets: list[str]) -> list[str]:
    """List the columns of obs, and those that only a modality has, but for mufacet's own."""
    inner = [
        f"{name}:{column}"
        for name, adata in modalities_of(data).items()
        for column in adata.obs.columns
        if column not in data.obs.columns
    ]
    own = {*facets, *own_columns(data)}
    return [column for column in dict.fromkeys([*data.obs.columns, *inner]) if column not in own]


def _labeled(data: Data, facets: Sequence[str]) -> np.ndarray:
    """Give the rows that have a label in each facet; barcodes that are no cell have none."""
    return np.flatnonzero(np.all([obs_column(data, facet).notna() for facet in facets], axis=0))


def _associations(data: Data, facets: list[str], columns: list[str], seed: int) -> pd.DataFrame:
    cells = np.random.default_rng(seed).permutation(_labeled(data, facets[:1]))[:_ASSOCIATION_CELLS]
    codes = {facet: pd.factorize(obs_column(data, facet).iloc[cells])[0] for facet in facets}
    values = {column: obs_column(data, column).iloc[cells] for column in columns}
    rows = []
    for facet in facets:
        found = [(facet, column, *pair) for column in columns if (pair := association(codes[facet], values[column]))]
        rows += sorted(found, key=lambda row: -row[3])
    return pd.DataFrame(rows, columns=["facet", "column", "measure", "association"]).astype({"association": float})


def _quality(data: Data, facets: list[str], use_rep: str, seed: int) -> pd.DataFrame:
    shared = get_embedding(data, use_rep)
    rows = []
    for facet in facets:
        cells = _labeled(data, [facet])
        spaces = {"": get_embedding(data, _keys.embedding(facet))[cells], "_shared": shared[cells]}
        labels = obs_column(data, facet).to_numpy()[cells]
        if obs_column(data, facet).nunique() < 2:
            raise ValueError(f"These cells hold only one cluster of {facet!r}. Explain the facets before subsetting.")
        rows.append(
            {
                score.__name__ + suffix: score(points, labels, max_cells=_QUALITY_CELLS, random_state=seed)
                for suffix, points in spaces.items()
                for score in (metrics.silhouette, metrics.dunn)
            }
        )
    return pd.DataFrame(rows, index=facets).assign(modality="")


def _diversity(data: Data, facets: list[str]) -> pd.DataFrame:
    rows = []
    for pair in combinations(facets, 2):
        labels = [obs_column(data, facet).iloc[_labeled(data, pair)] for facet in pair]
        rows.append((*pair, 1 - metrics.nmi(*labels), 1 - metrics.jaccard(*labels)))
    scores = ["one_minus_nmi", "one_minus_jaccard"]
    return pd.DataFrame(rows, columns=["facet", "other", *scores]).astype(dict.fromkeys(scores, float))
