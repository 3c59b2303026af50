"""The tree and each cell's leaf as they are stored beside a clustering."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mufacet import _keys
from mufacet._cluster.tree import Tree
from mufacet._data.lookup import Data, obs_column
from mufacet._results.stored import get_result


class StoredTree(NamedTuple):
    """The ``tree`` under ``key``, each cell's leaf (-1 for none), and each leaf's cluster in one cut with its name."""

    key: str
    tree: Tree
    leaves: np.ndarray
    cluster_of: np.ndarray
    names: list[str]


def stored_tree(data: Data, key: str) -> StoredTree:
    """Read the tree behind a model's clusters or a cut of them. Clusters go by the names that they now have."""
    result = get_result(data, key)
    source = str(result.get("tree_key", key))
    if "tree" not in get_result(data, source):
        raise ValueError(
            f"uns[{source!r}] has no tree of clusters. Only tl.scmcs and tl.scmnmf store one, and the results and "
            "saved models of mufacet 0.1 have none: run the model again, without `model=`."
        )
    tree = Tree.from_frame(data.uns[source]["tree"])
    if _keys.leaf(source) not in data.obs.columns:
        raise KeyError(f"obs[{_keys.leaf(source)!r}], each cell's place in the tree, is gone. Run the model again.")
    leaves = pd.Series(obs_column(data, _keys.leaf(source))).astype(float).fillna(-1).to_numpy(np.int64)
    if leaves.max(initial=-1) >= len(tree.parents):
        raise ValueError(f"obs[{_keys.leaf(source)!r}] does not belong to the tree in uns[{source!r}]. Run again.")
    cluster_of = np.asarray(result["cluster_of"]) if "cluster_of" in result else tree.cut(int(result["n_clusters"]))
    names = [str(name) for name in result.get("names", range(cluster_of.max() + 1))]
    if key in data.obs.columns:
        cells = pd.DataFrame({"cluster": cluster_of[leaves], "name": obs_column(data, key).to_numpy()})[leaves >= 0]
        for cluster, name in cells.value_counts(ascending=True).index:
            names[cluster] = str(name)
    return StoredTree(source, tree, leaves, cluster_of, names)
