"""What the search needs from a MuData or AnnData besides the embedding, checked before any work."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np
import pandas as pd

from mufacet._data.barcodes import pair_cells
from mufacet._data.counts import find_counts
from mufacet._data.lookup import Data, find_obs_column, obs_column
from mufacet._data.sources import find_sources
from mufacet._facets.search import MAX_COMBINATIONS
from mufacet._runtime.log import logger

MIN_CELLS = 20
MAX_CLUSTERS = 100


def checked_numbers(n_clusters: int | Sequence[int] | None, n_cells: int) -> list[int] | None:
    """Give the numbers of clusters as a list; ``n_cells`` is how many cells are searched."""
    if n_cells < MIN_CELLS:
        raise ValueError(f"Facets need at least {MIN_CELLS} cells to search, and there are {n_cells}.")
    if n_clusters is None:
        return None
    numbers = np.atleast_1d(np.asarray(n_clusters, dtype=object)).tolist()
    if not numbers or not all(isinstance(k, Integral) and int(k) >= 2 for k in numbers):
        raise ValueError(
            f"n_clusters={n_clusters!r} must hold one whole number of at least 2 for each facet, such as [5, 2]. "
            "Use None to have them chosen."
        )
    numbers = [int(k) for k in numbers]
    if max(numbers) > n_cells // 2:
        raise ValueError(
            f"n_clusters={numbers} asks for more clusters than {n_cells} cells can fill. Use at most {n_cells // 2}."
        )
    if max(numbers) > MAX_CLUSTERS or math.prod(numbers) > MAX_COMBINATIONS:
        raise ValueError(
            f"n_clusters={numbers} is past the limit of {MAX_CLUSTERS} clusters in a facet and {MAX_COMBINATIONS} "
            "combinations of them. Ask for fewer, or pass a clustering that you already have as `given`."
        )
    return numbers


def given_codes(data: Data, column: str, rows: np.ndarray) -> np.ndarray:
    """Give the codes of some rows' labels in sorted order, with -1 where there is none."""
    values = obs_column(data, column).iloc[rows]
    labeled = values.notna().to_numpy()
    if not labeled.any():
        raise ValueError(f"obs[{column!r}] has only missing values. Label some cells, or leave it out of `given`.")
    codes, levels = pd.factorize(values)
    fractional = pd.api.types.is_float_dtype(values) and (np.asarray(levels, dtype=float) % 1 != 0).any()
    if len(levels) > max(1, labeled.sum() // 2) or (fractional and len(levels) > MAX_CLUSTERS):
        raise ValueError(
            f"obs[{column!r}] has {len(levels):,} distinct values in {labeled.sum():,} cells, but `given` takes "
            "labels that cells share. Bin a continuous column first, for example with pandas.qcut."
        )
    rank = np.argsort(np.argsort(np.asarray(levels, dtype=str), kind="stable"))
    return np.where(labeled, rank[codes], -1)


def batch_codes(data: Data, use_rep: str) -> np.ndarray:
    """Give the codes of the ``batch_key`` that a model's embedding was made with; without one, all cells share 0."""
    result = data.uns.get(use_rep.removeprefix("X_"))
    key = result.get("params", {}).get("batch_key") if isinstance(result, Mapping) else None
    values = find_obs_column(data, key) if isinstance(key, str) else None
    return np.zeros(data.n_obs, np.int64) if values is None else pd.factorize(values.astype(str), sort=True)[0]


def shuffled_rows(names: pd.Index, points: np.ndarray, seed: int) -> np.ndarray:
    """Give the rows in a random order that follows the cells' barcodes, not their places in the object.

    Rows at the origin, where a model puts barcodes that are no cell, are left out.
    """
    hashes = pd.util.hash_array(names.to_numpy(dtype=object), categorize=False)
    rows = np.lexsort((points[:, 0], hashes))
    return np.random.default_rng(seed).permutation(rows[np.count_nonzero(points, axis=1)[rows] > 0])


def depth_measures(data: Data, rows: np.ndarray) -> np.ndarray:
    """Give some cells' number of detected features in each modality, and their total where there are counts."""
    measures = []
    for source in find_sources(data).values() if data.n_vars else []:
        try:
            found = find_counts(source, None, "either")
        except ValueError as reason:
            logger.info("Facets are not checked against the depth of %r. %s", source.name, reason)
            continue
        matrix = found.reader.read(pair_cells(data.obs_names, [source])[source.name][rows])
        measures.append(np.diff(matrix.indptr))
        if found.values.are_counts:
            measures.append(np.nan_to_num(np.asarray(matrix.sum(1)).ravel()))
    return np.array(measures, dtype=np.float32).reshape(len(measures), len(rows)).T
