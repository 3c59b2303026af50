from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from mufacet._checks import check_count, check_weight
from mufacet._cluster.clustering import Clustering
from mufacet._data.counts import Layer
from mufacet._data.lookup import Data
from mufacet._data.reading import read_dataset
from mufacet._data.sources import Modalities
from mufacet._embedding.sampling import fit_sample
from mufacet._model.weights import modality_shares
from mufacet._results.writer import Writer
from mufacet._runtime.devices import computing, resolve_device
from mufacet._runtime.log import logger
from mufacet._scmnmf.options import MAX_RESTARTS, check_rank
from mufacet._scmnmf.preparation import Preparation
from mufacet._scmnmf.rank import compare_ranks

DEFAULT_RANKS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40)


def select_rank(
    mdata: Data,
    *,
    ranks: Iterable[int] | None = None,
    n_restarts: int = 3,
    modalities: Modalities = None,
    layer: Layer = None,
    batch_key: str | None = None,
    categorical_covariate_keys: Sequence[str] | None = None,
    continuous_covariate_keys: Sequence[str] | None = None,
    exclude_features: str | Sequence[str] | None = None,
    keep_features: str | Sequence[str] | None = None,
    drop_empty: bool = True,
    modality_weights: Mapping[str, float] | None = None,
    sample_size: int = 10_000,
    max_iter: int = 50,
    tol: float = 1e-4,
    accelerator: str = "auto",
    progress_bar: bool = True,
    random_state: int = 0,
    key_added: str | None = "rank_selection",
) -> pd.DataFrame:
    """Compare numbers of scMNMF factors by held-out error and by stability across restarts.

    Each restart hides a fifth of the entries, factorises the rest from a random start with no clusters, and
    predicts what was hidden. The smallest rank within one standard error of the best is chosen, or a higher one if
    a cluster of cells, however rare, is predicted much better with more factors.

    Parameters
    ----------
    mdata
        Counts or non-negative normalised values.
    ranks
        The numbers of factors to try. By default they rise from 1 towards 40, until three in a row are no better.
    n_restarts
        The number of fits at each rank, at least 2.
    modalities, layer, batch_key, categorical_covariate_keys, continuous_covariate_keys
        How the data is read, as in :func:`~mufacet.tl.scmnmf`.
    exclude_features, keep_features, drop_empty, modality_weights
        What is factorised, as in :func:`~mufacet.tl.scmnmf`.
    sample_size
        The most cells to use.
    max_iter, tol, accelerator, progress_bar
        How each fit is run, as in :meth:`mufacet.SCMNMF.train`.
    random_state
        The seed of the sample, the hidden entries and the starts.
    key_added
        Where the result is stored; ``None`` stores nothing.

    Returns
    -------
    One row a rank, with the columns ``n_factors``, ``held_out_error`` and ``training_error`` (relative to the error
    of the feature means), ``standard_error`` (of the held-out error's distance from the least), ``stability`` (the
    mean correlation of matched loadings between restarts), ``n_underfitted`` (the clusters that a higher rank predicts
    much better) and ``chosen``.

    ``uns[key_added]["table"]``, ``uns[key_added]["n_factors"]``, ``uns[key_added]["params"]``
        That table, the chosen rank, and the parameters.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(300, n_genes=200, n_peaks=0, n_proteins=0, n_types=3, n_states=1)
    >>> table = mf.tl.select_rank(mdata, ranks=[2, 3, 6])
    >>> mdata.uns["rank_selection"]["n_factors"]
    3
    """
    writer = Writer(mdata, "tl.select_rank", key_added)
    if ranks is not None and not (isinstance(ranks, Iterable) and (ranks := list(ranks))):
        raise ValueError("`ranks` must list the numbers of factors to try, as in ranks=[5, 10, 20].")
    for rank in ranks or ():
        check_count("Each of ranks", rank)
    check_count("n_restarts", n_restarts, 2, MAX_RESTARTS)
    check_count("sample_size", sample_size, 2)
    check_count("max_iter", max_iter)
    check_count("random_state", random_state, 0)
    check_weight("tol", tol)
    device = resolve_device(accelerator)

    with writer, computing():
        inputs: dict = {
            "modalities": modalities,
            "layer": layer,
            "batch_key": batch_key,
            "categorical_covariate_keys": categorical_covariate_keys,
            "continuous_covariate_keys": continuous_covariate_keys,
            "exclude_features": exclude_features,
            "keep_features": keep_features,
            "drop_empty": drop_empty,
        }
        dataset = read_dataset(mdata, **inputs, find_controls=True, require_counts=False, copy=False)
        shares = modality_shares(modality_weights, dataset)
        cells = fit_sample(dataset, sample_size, random_state, device)
        data, points = Preparation(dataset.kinds).to(device).fit_transform(cells, int(random_state), shares)
        target = data.target
        allowed = [rank for rank in DEFAULT_RANKS if rank <= min(target.n_cells, target.n_features)]
        tried = sorted({int(rank) for rank in ranks or allowed})
        check_rank(tried[-1], target.n_cells, target.n_features)
        clusters = Clustering().fit(points, None, int(random_state)).assign(points)[1]
        fits: dict = {"tol": tol, "max_iter": max_iter, "stop_early": ranks is None, "progress_bar": progress_bar}
        table = compare_ranks(target, clusters, tried, n_restarts, random_state, **fits)
        chosen = int(table["n_factors"][table["chosen"]].item())
        if tried[0] < chosen == tried[-1] < min(target.n_cells, target.n_features):
            logger.warning("The choice is %d factors, the most that were tried, so more may be better.", chosen)
        settings = {"ranks": tried, "n_restarts": n_restarts, "modality_weights": shares, "sample_size": sample_size}
        params = inputs | settings | {"max_iter": max_iter, "tol": tol, "random_state": random_state}
        writer.result(params, table=table, n_factors=chosen)
    return table
