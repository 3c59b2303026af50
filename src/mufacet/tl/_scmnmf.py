from collections.abc import Mapping, Sequence
from typing import Any

from mufacet import _keys
from mufacet._data.counts import Layer
from mufacet._data.lookup import Data
from mufacet._data.sources import Modalities
from mufacet._model.base import check_model
from mufacet._model.options import check_applicable, defaults_of
from mufacet._model.results import summary_line, write_model_results
from mufacet._model.seed import DEFAULT_SEED
from mufacet._results.features import write_by_feature
from mufacet._results.records import model_fields
from mufacet._results.writer import Writer
from mufacet._runtime.progress import progress, report
from mufacet._scmnmf.model import SCMNMF


def scmnmf(
    mdata: Data,
    *,
    n_clusters: int | None = None,
    n_factors: int | None = None,
    model: SCMNMF | None = None,
    modalities: Modalities = None,
    layer: Layer = None,
    batch_key: str | None = None,
    categorical_covariate_keys: Sequence[str] | None = None,
    continuous_covariate_keys: Sequence[str] | None = None,
    exclude_features: str | Sequence[str] | None = None,
    keep_features: str | Sequence[str] | None = None,
    drop_empty: bool = True,
    modality_weights: Mapping[str, float] | None = None,
    loading_sparsity: float | Mapping[str, float] = 0.1,
    score_sparsity: float = 0.1,
    cluster_weight: float = 0.5,
    graph_weight: float = 0.5,
    n_neighbors: int = 15,
    max_iter: int = 500,
    tol: float = 1e-5,
    n_restarts: int = 1,
    sample_size: int | None = None,
    n_passes: int = 1,
    accelerator: str = "auto",
    distributed: bool = False,
    progress_bar: bool = True,
    random_state: int = DEFAULT_SEED,
    key_added: str = _keys.SCMNMF,
) -> SCMNMF:
    """Find non-negative factors and clusters that all modalities share (scMNMF; Qiu et al., 2024).

    Parameters
    ----------
    mdata
        A MuData or AnnData of counts or non-negative normalised values, in any number of modalities.
    n_clusters
        The number of clusters. By default as many as the real splits of the tree give; :func:`recut` gives others.
    n_factors
        The number of factors: by default 25, fewer for few features, and more for very many cell types.
        :func:`~mufacet.tl.select_rank` helps to choose it.
    model
        A trained model, onto whose fixed loadings these cells are projected. Nothing is trained, so a setting
        of the objective or of training that differs from both its default and the model's value is an error.
    modalities, layer, batch_key, categorical_covariate_keys, continuous_covariate_keys
        What to factorise and which effects to remove, as in :meth:`mufacet.SCMNMF.setup_mudata`.
    exclude_features, keep_features, drop_empty
        Which features and barcodes are set aside, as in :meth:`mufacet.SCMNMF.setup_mudata`.
    modality_weights, loading_sparsity, score_sparsity, cluster_weight, graph_weight, n_neighbors
        The weights of the objective, as in :class:`mufacet.SCMNMF`. Each penalty can be zero.
    max_iter, tol, n_restarts, sample_size, n_passes, accelerator, distributed, progress_bar
        How to train, as in :meth:`mufacet.SCMNMF.train`. ``n_restarts`` above 1 asks for a consensus.
    random_state
        The seed of the first clustering, the sample and any restarts.
        It is ``scvi.settings.seed`` if that is set and this is not given.
    key_added
        The name of the results, which replace earlier ones whole. Nothing else is ever replaced.

    Returns
    -------
    The model. With the default key it writes:

    ``obsm["X_scmnmf"]``
        W, cells by factors, with the factors in order of variance explained.
    ``obsm["scmnmf_membership"]``
        B, cells by clusters; each row sums to one.
    ``obs["scmnmf"]``, ``obs["scmnmf_confidence"]``
        The cluster of each cell's largest membership, and that membership.
    ``obs["scmnmf_leaf"]``
        Each cell's leaf in the tree of clusters, which :func:`recut` reads.
    ``mdata[modality].varm["scmnmf"]``
        H transposed, features by factors; zero for features that were not selected.
    ``uns["scmnmf"]``
        ``params``, ``n_clusters``, ``set_aside``, ``history``, ``modality_weights``, ``variance_explained``,
        ``cluster_profiles`` (F) and ``cluster_sizes`` (in the training data); where they apply,
        ``tree``, ``factor_stability``, ``pass_history`` and a query's ``coverage``.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=200)
    >>> model = mf.tl.scmnmf(mdata, n_clusters=4, n_factors=6, progress_bar=False)
    >>> mdata.obsm["X_scmnmf"].shape, mdata["rna"].varm["scmnmf"].shape
    ((200, 6), (100, 6))
    """
    writer = Writer(mdata, "tl.scmnmf", key_added)
    writer.claim_clustering(key_added)
    writer.claim(*model_fields(mdata, key_added))
    setup: dict[str, Any] = {
        "categorical_covariate_keys": categorical_covariate_keys,
        "continuous_covariate_keys": continuous_covariate_keys,
        "exclude_features": exclude_features,
        "keep_features": keep_features,
        "drop_empty": drop_empty,
    }
    objective: dict[str, Any] = {
        "n_clusters": n_clusters,
        "n_factors": n_factors,
        "modality_weights": modality_weights,
        "loading_sparsity": loading_sparsity,
        "score_sparsity": score_sparsity,
        "cluster_weight": cluster_weight,
        "graph_weight": graph_weight,
        "n_neighbors": n_neighbors,
        "random_state": random_state,
    }
    schedule: dict[str, Any] = {
        "max_iter": max_iter,
        "tol": tol,
        "n_restarts": n_restarts,
        "sample_size": sample_size,
        "n_passes": n_passes,
        "distributed": distributed,
    }
    mapped = model is not None
    with writer, progress("scMNMF", progress_bar):
        report("reading")
        if model is None:
            SCMNMF.setup_mudata(mdata, modalities=modalities, layer=layer, batch_key=batch_key, **setup)
            model = SCMNMF(mdata, **objective)
            model.train(accelerator=accelerator, progress_bar=progress_bar, keep_on_interrupt=False, **schedule)
            dataset = model.dataset
        else:
            check_model(model, SCMNMF)
            check_applicable(model, setup | objective | schedule, defaults_of(scmnmf))
            dataset = model.read(mdata, modalities=modalities, layer=layer, batch_key=batch_key)

        stability = model.factor_stability
        extra: dict[str, Any] = {
            "variance_explained": model.variance_explained,
            "cluster_profiles": model.cluster_profiles,
            "cluster_sizes": model.module.cluster_sizes.numpy(force=True),
            "factor_stability": None if stability is None else stability.to_numpy(),
            "pass_history": model.pass_history_,
        }
        projection = model.project(dataset)
        write_model_results(writer, model, projection, mapped=mapped, **extra)
        writer.embedding(_keys.membership(key_added), projection.memberships())
        for name in dataset.present:
            write_by_feature(writer, dataset, name, model.get_loadings(name).to_numpy())
    if progress_bar:
        print(summary_line(mdata, key_added))
    return model
