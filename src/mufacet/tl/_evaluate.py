from collections.abc import Sequence

import numpy as np
import pandas as pd

from mufacet import _keys, metrics
from mufacet._biology.selection import categories, clustering_keys
from mufacet._data.lookup import Data, as_list, get_embedding

_AGREEMENT = ("accuracy", "ari", "nmi", "ami", "jaccard")
_SEPARATION = ("silhouette", "dunn")


def evaluate(
    data: Data,
    *,
    clusterings: str | Sequence[str] | None = None,
    labels: str | Sequence[str] | None = None,
    use_rep: str | None = None,
    batch_key: str | None = None,
    max_cells: int | None = 10_000,
    random_state: int = 0,
) -> pd.DataFrame:
    """Score clusterings against labels or one another, and by how well they separate in their embedding.

    Parameters
    ----------
    data
        The cells.
    clusterings
        Any ``obs`` columns. By default every clustering that mufacet has stored.
    labels
        The ``obs`` columns to compare each with. By default the other clusterings, which shows how far facets overlap.
    use_rep
        The embedding in which to measure distances. By default each clustering's own, ``obsm["X_" + name]``; the
        scores that need distances are missing for one that has none.
    batch_key
        An ``obs`` column of batches, to add their mixing within the types that the labels, or else the clusters, give.
    max_cells
        Scores that need distances use a random sample of this many cells; ``None`` uses all.
    random_state
        Seed of that sample.

    Returns
    -------
    One row for each ``clustering`` and ``label``, with ``n_clusters`` and a column for each function of
    :mod:`mufacet.metrics` that applies. Nothing is written to ``data``.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(300)
    >>> mf.tl.evaluate(mdata, clusterings="state", labels="state")[["clustering", "n_clusters", "ari"]]
      clustering  n_clusters  ari
    0      state           2  1.0
    """
    keys, references = clustering_keys(data, clusterings), as_list(labels)
    columns = {key: categories(data, key, data.n_obs) for key in [*keys, *references, *as_list(batch_key)]}
    sampling = {"max_cells": max_cells, "random_state": random_state}
    rows = []
    for key in keys:
        rep = use_rep or _keys.embedding(key)
        points = get_embedding(data, rep) if use_rep or rep in data.obsm else None
        n_clusters = len(columns[key].remove_unused_categories().categories)
        separation = {
            name: getattr(metrics, name)(points, columns[key], **sampling) if n_clusters > 1 else np.nan
            for name in (_SEPARATION if points is not None else ())
        }
        for label in references or [other for other in keys if other != key] or [""]:
            row = {"clustering": key, "label": label, "n_clusters": n_clusters}
            if label:
                row |= {name: getattr(metrics, name)(columns[label], columns[key]) for name in _AGREEMENT}
            row |= separation
            if batch_key is not None and points is not None:
                types = columns[label if references else key]
                row["batch_mixing"] = metrics.batch_mixing(
                    points, columns[batch_key], types, max_cells=max_cells, random_state=random_state
                )
            rows.append(row)
    table = pd.DataFrame(rows)
    if batch_key is not None and "batch_mixing" not in table:
        raise ValueError("Batch mixing needs an embedding, and these clusterings have none. Name one with `use_rep=`.")
    return table
