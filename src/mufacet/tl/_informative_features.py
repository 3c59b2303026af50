from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd

from mufacet import _keys
from mufacet._checks import check_count
from mufacet._data.lookup import Data, as_list
from mufacet._results.records import Field
from mufacet._results.writer import Writer
from mufacet._scmnmf.informative import RULES, best_features
from mufacet._scmnmf.results import stored_loadings, stored_result, stored_scores


def informative_features(
    mdata: Data,
    *,
    key: str = _keys.SCMNMF,
    by: str | Sequence[str] = ("factor", "cluster"),
    modalities: str | Sequence[str] | None = None,
    n_top: int | None = 20,
    key_added: str | None = "informative_features",
) -> pd.DataFrame:
    """Rank the genes, peaks and proteins that characterise each scMNMF factor and cluster.

    For a factor, the score is the feature's loading times the logarithm of its enrichment: its share of the factor
    over its share of the mean cell, both within the modality. Features that are abundant everywhere rank low. For
    a cluster, it is the level that the model fits to the cluster (its row of ``F H``) less the mean level of the
    other clusters, weighted by their sizes. Only positive scores are listed. They describe the model and test
    nothing; :func:`~mufacet.tl.markers` tests the counts.

    Parameters
    ----------
    mdata
        Cells on which :func:`~mufacet.tl.scmnmf` was run.
    key
        The key of that result.
    by
        ``"factor"``, ``"cluster"`` or both.
    modalities
        The modalities to list. By default all that were factorised.
    n_top
        The most features to list for a group in a modality; ``None`` lists all.
    key_added
        Where the result is stored; ``None`` stores nothing.

    Returns
    -------
    One row a feature, best first, with the columns ``by``, ``group`` (``"factor_1"``, ... or the cluster),
    ``modality``, ``feature``, ``rank`` and ``score``.

    ``uns[key_added]["table"]``, ``uns[key_added]["params"]``
        That table, and the parameters.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=0)
    >>> model = mf.tl.scmnmf(mdata, n_clusters=4, n_factors=5, progress_bar=False)
    >>> table = mf.tl.informative_features(mdata, by="cluster", n_top=3)
    >>> len(table), sorted(set(table["modality"]))
    (24, ['adt', 'rna'])
    """
    writer = Writer(mdata, "tl.informative_features", key_added, uses=[Field("uns", key)])
    kinds = list(dict.fromkeys(as_list(by)))
    if not kinds or not set(kinds) <= set(RULES):
        raise ValueError(f"by={by!r} is unknown. Use 'factor', 'cluster' or both.")
    if n_top is not None:
        check_count("n_top", n_top)

    with writer:
        result, loadings = stored_result(mdata, key), stored_loadings(mdata, key, modalities)
        parts = []
        for kind in kinds:
            scores = {name: stored_scores(result, table, kind) for name, table in loadings.items()}
            for group, (name, table) in product(next(iter(scores.values())), scores.items()):
                best = table[group].iloc[best_features(table[group].to_numpy(), n_top)]
                columns = {"by": kind, "group": str(group), "modality": name, "feature": best.index.to_numpy()}
                parts.append(pd.DataFrame(columns | {"rank": np.arange(1, len(best) + 1), "score": best.to_numpy()}))
        ranked = pd.concat(parts, ignore_index=True)
        params = {"key": key, "by": kinds, "modalities": list(loadings), "n_top": n_top}
        writer.result(params, table=ranked)
    return ranked
