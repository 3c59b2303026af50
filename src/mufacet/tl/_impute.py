from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mufacet import _keys
from mufacet._data.counts import Layer
from mufacet._data.lookup import Data, as_list
from mufacet._model.base import MultiomeModel, check_model
from mufacet._model.estimates import Batches, check_estimates
from mufacet._results.features import field_of, write_estimate
from mufacet._results.writer import Writer


def impute(
    mdata: Data,
    model: MultiomeModel,
    *,
    modalities: str | Sequence[str] | None = None,
    library_size: float | None = None,
    transform_batch: Batches = None,
    remove_background: bool = False,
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
    transform_batch
        A batch of the training data. The estimates are then as if every cell were of that batch, or the mean over a
        list of them. Add ``library_size`` to even out depth as well.
    remove_background
        Whether to give antibody counts less their ambient and unspecific part. Other modalities are as without it.
    layer, batch_key
        Where the counts and batches of new cells are, if that is not evident.
    key_added
        The name of the layer. One that this function did not write is never replaced.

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
    with Writer(mdata, "tl.impute", key_added, extend=True) as writer:
        check_model(model)
        dataset = model.read(mdata, layer=layer, batch_key=batch_key, copy=True)
        names = dataset.present if modalities is None else [dataset.resolve(name) for name in as_list(modalities)]
        check_estimates(dataset, names, library_size, remove_background)
        for name in names:
            if dataset.modalities[name].slot == key_added:
                raise ValueError(f"layers[{key_added!r}] holds the counts of {name!r}. Use another key_added.")
            writer.claim(field_of(dataset, name, "layers", key_added))
        options: dict[str, Any] = {
            "library_size": library_size,
            "transform_batch": transform_batch,
            "remove_background": remove_background,
        }
        estimate = model.estimator(dataset, **options)
        for name in names:
            features = np.arange(len(dataset.var_names[name]))
            write_estimate(writer, dataset, name, partial(estimate, name, features))
        writer.result({"model": type(model).__name__, "modalities": names, **options})
