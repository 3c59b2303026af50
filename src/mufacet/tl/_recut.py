from collections.abc import Sequence

import numpy as np
import pandas as pd

from mufacet import _keys
from mufacet._checks import check_count
from mufacet._cluster.stored import StoredTree, stored_tree
from mufacet._cluster.tree import KINDS
from mufacet._data.lookup import Data
from mufacet._results.records import Field
from mufacet._results.writer import Writer
from mufacet._runtime.log import listing, logger


def recut(
    mdata: Data,
    n_clusters: int,
    *,
    key: str = _keys.SCMCS,
    within: str | int | Sequence[str | int] | None = None,
    key_added: str | None = None,
) -> None:
    """Cut the stored tree of clusters at another number, coarser or finer. Nothing is fitted.

    Cuts are nested, and a subset or a mapped query gets the clusters and names of the cells that the tree was grown on.

    Parameters
    ----------
    mdata
        Cells on which :func:`~mufacet.tl.scmcs` or :func:`~mufacet.tl.scmnmf` was run.
    n_clusters
        The number of clusters or, with ``within``, the number into which those are divided.
    key
        The key of that result, or of an earlier cut.
    within
        Clusters of ``obs[key]`` to divide. The others keep their names, and the parts of ``"3"`` are named ``"3,0"``,
        ``"3,1"`` and so on.
    key_added
        The name of the result: by default ``"scmcs_12"`` for 12 clusters of ``"scmcs"``.

    Returns
    -------
    Nothing. It writes:

    ``obs[key_added]``
        Each cell's cluster, ``"0"`` the largest.
    ``uns[key_added]``
        ``params``, ``n_clusters``, and ``n_gradient_splits``, the number of splits that cut through a gradient.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200, n_peaks=0, n_states=1)
    >>> model = mf.tl.scmnmf(mdata, n_clusters=4, n_factors=5, progress_bar=False)
    >>> mf.tl.recut(mdata, 2, key="scmnmf")
    >>> list(mdata.obs["scmnmf_2"].cat.categories)
    ['0', '1']
    >>> mf.tl.recut(mdata, 2, key="scmnmf", within="0", key_added="finer")
    >>> list(mdata.obs["finer"].cat.categories)
    ['0,0', '0,1', '1', '2', '3']
    """
    check_count("n_clusters", n_clusters)
    key_added = f"{key}_{n_clusters}" if key_added is None else key_added
    # This checks the object, and the key under which the result goes.
    Writer(mdata, "tl.recut", key_added)
    stored = stored_tree(mdata, key)
    writer = Writer(mdata, "tl.recut", key_added, uses=[Field("obs", _keys.leaf(stored.key))])
    writer.claim(Field("obs", key_added))
    chosen = None if within is None else [str(name) for name in np.atleast_1d(np.asarray(within, dtype=object))]
    among = True if chosen is None else _leaves_of(stored, chosen, key)
    splits = stored.tree.splits(among)
    if n_clusters > len(splits) + 1:
        raise ValueError(
            f"n_clusters={n_clusters} is more than the {len(splits) + 1} leaves that the tree has"
            f"{'' if chosen is None else ' in these clusters'}. Ask for fewer, or run the model again with a larger "
            "n_clusters or on the cells to divide."
        )
    with writer:
        cluster_of, names = stored.tree.cut(n_clusters, among), [str(number) for number in range(n_clusters)]
        if chosen is not None:
            cluster_of, names = _with_the_rest(stored, np.where(among, cluster_of, -1))
        codes = np.where(stored.leaves >= 0, cluster_of[stored.leaves], -1)
        writer.labels(key_added, pd.Categorical.from_codes(codes, pd.Index(names, dtype=object)))
        n_gradient = int(np.sum(stored.tree.kinds[splits[: n_clusters - 1]] == KINDS.index("gradient")))
        if n_gradient:
            logger.info("%d of the splits cut through a gradient. mufacet.pl.tree shows which.", n_gradient)
        writer.result(
            {"n_clusters": n_clusters, "key": key, "within": chosen},
            n_clusters=len(names),
            n_gradient_splits=n_gradient,
            tree_key=stored.key,
            cluster_of=cluster_of,
            names=names,
        )


def _leaves_of(stored: StoredTree, chosen: list[str], key: str) -> np.ndarray:
    """Mark the leaves of the named clusters."""
    if not chosen or not set(chosen) <= set(stored.names):
        raise ValueError(f"within={chosen} must name clusters of {key!r}, which are {listing(stored.names)}.")
    return np.isin(stored.names, chosen)[stored.cluster_of]


def _with_the_rest(stored: StoredTree, parts: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Give each leaf's cluster and the clusters' names, from the ``parts`` of some leaves and -1 for the others."""
    old = np.array(stored.names, dtype=object)[stored.cluster_of]
    new, is_used = old.copy(), stored.tree.sizes > 0
    # A part is named after the clusters that it has cells of, and numbered by size among the parts of the same.
    stems = ["+".join(pd.unique(old[(parts == part) & is_used])) for part in range(parts.max() + 1)]
    taken = set(old[parts < 0])
    for part, stem in enumerate(stems):
        numbered = (f"{stem},{number}" for number in range(len(old) + 1))
        name = stem if stems.count(stem) == 1 and stem not in taken else next(n for n in numbered if n not in taken)
        new[parts == part] = name
        taken.add(name)
    names = pd.Index(pd.unique(new[np.lexsort((parts, stored.cluster_of, ~is_used))]))
    return names.get_indexer(new), list(names)
