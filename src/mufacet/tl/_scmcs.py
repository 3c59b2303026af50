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
from mufacet._results.records import Field
from mufacet._results.writer import Writer
from mufacet._runtime.progress import progress, report
from mufacet._scmcs.model import SCMCS
from mufacet._scmcs.trainer import check_trainer_options


def scmcs(
    mdata: Data,
    *,
    n_clusters: int | None = None,
    model: SCMCS | None = None,
    modalities: Modalities = None,
    layer: Layer = None,
    batch_key: str | None = None,
    categorical_covariate_keys: Sequence[str] | None = None,
    continuous_covariate_keys: Sequence[str] | None = None,
    exclude_features: str | Sequence[str] | None = None,
    keep_features: str | Sequence[str] | None = None,
    drop_empty: bool = True,
    modality_weights: Mapping[str, float] | None = None,
    max_epochs: int | None = None,
    accelerator: str = "auto",
    progress_bar: bool = True,
    random_state: int = DEFAULT_SEED,
    key_added: str = _keys.SCMCS,
    **options: Any,
) -> SCMCS:
    """Embed and cluster cells from all their modalities at once (scMCs; Ren et al., 2023).

    Parameters
    ----------
    mdata
        A MuData or AnnData with raw counts of one to three of RNA, ATAC and protein.
    n_clusters
        The number of clusters. By default as many as the real splits of the tree give; :func:`recut` gives others.
    model
        A trained model, which maps these cells. Nothing is trained, so a training option that differs from both its
        default and the model's value is an error.
    modalities, layer, batch_key, categorical_covariate_keys, continuous_covariate_keys
        What to embed and which effects to remove, as in :meth:`mufacet.SCMCS.setup_mudata`.
    exclude_features, keep_features, drop_empty
        Which features and barcodes are set aside, as in :meth:`mufacet.SCMCS.setup_mudata`.
    modality_weights
        Each modality's share of the embedding. By default it follows the signal that each holds.
    max_epochs, accelerator, progress_bar
        How to train, as in :meth:`mufacet.SCMCS.train`.
    random_state
        The seed. It is ``scvi.settings.seed`` if that is set and this is not given.
    key_added
        The name of the results, which replace earlier ones whole. Nothing else is ever replaced.
    **options
        Further arguments of :class:`mufacet.SCMCS` and of :meth:`mufacet.SCMCS.train`.

    Returns
    -------
    The model. With the default key it writes:

    ``obsm["X_scmcs"]``
        The co-embedding.
    ``obsm["scmcs_modality_weights"]``
        A table of each modality's weight in each cell. Rows sum to one.
    ``obs["scmcs"]``, ``obs["scmcs_confidence"]``
        Each cell's cluster, ``"0"`` the largest, and its probability.
    ``obs["scmcs_leaf"]``
        Each cell's leaf in the tree of clusters, which :func:`recut` reads.
    ``uns["scmcs"]``
        ``params``, ``n_clusters``, ``set_aside``, ``history`` and ``modality_weights``; where they apply,
        ``tree`` and ``batch_findings`` and a query's ``coverage``.

    With ``model``, the facets of its training data are written too.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=200)
    >>> model = mf.tl.scmcs(mdata, n_clusters=4, max_epochs=5, progress_bar=False)
    >>> mdata.obsm["X_scmcs"].shape, list(mdata.obs["scmcs"].cat.categories)
    ((200, 40), ['0', '1', '2', '3'])
    """
    writer = Writer(mdata, "tl.scmcs", key_added)
    writer.claim_clustering(key_added)
    writer.claim(Field("obsm", _keys.modality_weights(key_added)))
    writer.claim(Field("obs", _keys.leaf(key_added)))
    defaults = defaults_of(scmcs, SCMCS.__init__, SCMCS.train)
    check_trainer_options("tl.scmcs", options, defaults)
    setup: dict[str, Any] = {
        "categorical_covariate_keys": categorical_covariate_keys,
        "continuous_covariate_keys": continuous_covariate_keys,
        "exclude_features": exclude_features,
        "keep_features": keep_features,
        "drop_empty": drop_empty,
    }
    network = {name: options.pop(name) for name in defaults_of(SCMCS.__init__) if name in options}
    network |= {"n_clusters": n_clusters, "modality_weights": modality_weights, "random_state": random_state}
    mapped = model is not None
    with writer, progress("scMCs", progress_bar):
        report("reading")
        if model is None:
            SCMCS.setup_mudata(mdata, modalities=modalities, layer=layer, batch_key=batch_key, **setup)
            model = SCMCS(mdata, **network)
            model.train(
                max_epochs, accelerator=accelerator, progress_bar=progress_bar, keep_on_interrupt=False, **options
            )
            dataset = model.dataset
        else:
            check_model(model, SCMCS)
            check_applicable(model, {**setup, **network, "max_epochs": max_epochs, **options}, defaults)
            dataset = model.read(mdata, modalities=modalities, layer=layer, batch_key=batch_key)
        write_model_results(writer, model, model.project(dataset), mapped=mapped)
    if progress_bar:
        print(summary_line(mdata, key_added))
    return model
