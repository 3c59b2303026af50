from collections.abc import Sequence

import numpy as np

from mufacet import _keys
from mufacet._data.counts import Layer
from mufacet._data.lookup import Data, as_list
from mufacet._model.base import MultiomeModel
from mufacet._model.estimates import check_library_size
from mufacet._results.features import check_layer, write_estimate
from mufacet._results.writer import check_writable, write_uns
from mufacet._runtime.log import timed


def impute(
    mdata: Data,
    model: MultiomeModel,
    *,
    modalities: str | Sequence[str] | None = None,
    library_size: float | None = None,
    layer: Layer = None,
    batch_key: str | None = None,
    key_added: str = _keys.IMPUTED,
) -> None:
    """Store a model's estimate of every feature in every cell. No random numbers are drawn.

    Parameters
    ----------
    mdata
        The model's training data, or new cells.
    model
        A trained :class:`~mufacet.SCMCS` or :class:`~mufacet.SCMNMF`.
    modalities
        The modalities to write. By default all that the model knows and ``mdata`` has, which all inform each estimate.
    library_size
        The total count to scale each cell's RNA and protein to. By default its own. Normalised values take none.
    layer, batch_key
        Where the counts and batches of new cells are, if that is not evident.
    key_added
        The name of the layer.

    Returns
    -------
    Nothing. With the default key it writes:

    ``mdata[modality].layers["imputed"]``
        Expected counts for RNA and protein, and for ATAC the probability of seeing the peak at the cell's depth.
        A layer too large for memory is a dask array that is computed when read or written.
    ``uns["imputed"]``
        ``params``.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=200)
    >>> model = mf.tl.scmcs(mdata, n_clusters=4, max_epochs=5, progress_bar=False)
    >>> mf.tl.impute(mdata, model, modalities=["rna"], library_size=1e4)
    >>> round(float(mdata["rna"].layers["imputed"][0].sum()))
    10000
    """
    check_writable(mdata, key_added)
    MultiomeModel._check_model(model)
    with timed("tl.impute") as written:
        dataset = model._dataset_of(mdata, layer=layer, batch_key=batch_key, copy=True)
        names = dataset.present if modalities is None else [dataset.resolve(name) for name in as_list(modalities)]
        check_library_size(library_size, dataset, names)
        for name in names:
            check_layer(mdata, dataset, name, key_added)
        for name in names:
            estimate = model._estimator(dataset, name, np.arange(len(dataset.var_names[name])), library_size)
            written += write_estimate(mdata, dataset, name, key_added, estimate)
        params = {"model": type(model).__name__, "modalities": names, "library_size": library_size}
        written += write_uns(mdata, key_added, {"params": params})
