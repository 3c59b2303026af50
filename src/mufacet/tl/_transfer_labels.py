"""Annotating new cells from a reference."""

from collections.abc import Mapping, Sequence

from anndata import AnnData
from mudata import MuData

from mufacet import _keys
from mufacet._data.lookup import as_list
from mufacet._model.base import MultiomeModel, check_model, check_n_neighbors
from mufacet._model.transfer import MAX_NOVELTY
from mufacet._results.records import Field, clustering_fields
from mufacet._results.writer import Writer
from mufacet._runtime.log import logger


def transfer_labels(
    mdata: MuData | AnnData,
    model: MultiomeModel,
    labels: str | Sequence[str],
    *,
    reference: MuData | AnnData | None = None,
    n_neighbors: int | None = None,
    min_confidence: float = 0.0,
    max_novelty: float = MAX_NOVELTY,
    modalities: Sequence[str] | Mapping[str, str] | None = None,
    layer: str | Mapping[str, str] | None = None,
    batch_key: str | None = None,
    key_added: str = "predicted",
) -> None:
    """Annotate new cells from a reference, and say which of them are of a type that it lacks.

    The query is compared with the reference as a whole, so map all the cells of a study in one call.

    Parameters
    ----------
    mdata
        The query. Its features may be in another order or partly missing, and it may have unseen batches or
        fewer modalities than the model.
    model
        A trained :class:`~mufacet.SCMCS` or :class:`~mufacet.SCMNMF`.
    labels
        One or more columns of the reference's ``obs``. Reference cells with a missing label are not used.
    reference
        The labelled cells. By default the model's training data or, for a model loaded without it, the
        labels that were given to ``save``.
    n_neighbors
        If given, this many of the nearest reference cells vote on a label, in place of the classifier.
    min_confidence
        Cells with a lower confidence get no label.
    max_novelty
        Cells with a higher novelty get no label. With 1, every cell gets the nearest known one.
    modalities, layer
        Which modalities of the query to use, and where its counts are, if that is not evident.
    batch_key
        The query's batches, each of which is adapted to the reference by itself. The reference need not have any.
    key_added
        The start of the names of the new columns.

    Returns
    -------
    ``obs[f"{key_added}_{label}"]``
        The transferred label, as a string categorical.
    ``obs[f"{key_added}_{label}_confidence"]``
        The probability that the likeliest label is right.
    ``obs[f"{key_added}_{label}_novelty"]``
        The probability that the cell is of no type that the reference has.
    ``obsm[f"X_{key_added}_{label}"]``
        The cells' places beside the reference's, for :func:`mufacet.pl.mapping`.
    ``uns[key_added]``
        The ``"params"``; the ``"coverage"`` and ``"drift"`` of each modality; and for each new column its
        ``"n_unknown"`` and a sample of the ``"reference"``.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(300, n_genes=100, n_peaks=0)
    >>> reference, query = mdata[:200].copy(), mdata[200:].copy()
    >>> model = mf.tl.scmnmf(reference, n_clusters=4, n_factors=8, progress_bar=False)
    >>> mf.tl.transfer_labels(query, model, "cell_type")
    >>> bool((query.obs["predicted_cell_type"].astype(str) == query.obs["cell_type"]).mean() > 0.8)
    True
    """
    writer = Writer(mdata, "tl.transfer_labels", key_added, extend=True)
    check_model(model)
    check_n_neighbors(n_neighbors)
    for name, value in {"min_confidence": min_confidence, "max_novelty": max_novelty}.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} is a probability, from 0 to 1, not {value!r}.")
    columns = {label: _keys.predicted(key_added, label) for label in as_list(labels)}
    if not columns:
        raise ValueError("`labels` is empty. Name at least one column of the reference's obs.")

    for column in columns.values():
        writer.claim(*clustering_fields(column), Field("obs", _keys.novelty(column)))

    with writer:
        known = model.reference(list(columns), mdata=reference)
        if known.atlas is None:
            logger.warning(
                "This model was saved by mufacet 0.1, so it can neither adapt to a query nor tell a new type, and its "
                "confidence is only the share of a vote. Train it again to map another study."
            )
        query = model.query(model.read(mdata, modalities=modalities, layer=layer, batch_key=batch_key))
        # What earlier calls stored for other labels stays, as their columns do.
        n_unknown, samples = (dict(mdata.uns.get(key_added, {}).get(part, {})) for part in ("n_unknown", "reference"))
        for label, column in columns.items():
            predicted, confidence, novelty = query.label(known.voters[label], n_neighbors, max_novelty)
            predicted[confidence < min_confidence] = None
            writer.labels(column, predicted, confidence)
            writer.put(Field("obs", _keys.novelty(column)), novelty)
            points, samples[column] = query.beside(known.voters[label])
            writer.embedding(_keys.embedding(column), points)
            n_unknown[column] = int((novelty > max_novelty).sum())
            if n_unknown[column]:
                logger.warning(
                    "%s of %s cells are evidently of no type that the reference has, and get no %r. obs[%r] scores "
                    "every cell; max_novelty=1 labels them all.",
                    f"{n_unknown[column]:,}",
                    f"{mdata.n_obs:,}",
                    label,
                    _keys.novelty(column),
                )
        params = {
            "labels": list(columns),
            "model": model.key_,
            "n_neighbors": n_neighbors,
            "min_confidence": min_confidence,
            "max_novelty": max_novelty,
            "modalities": modalities,
            "layer": layer,
            "batch_key": batch_key,
        }
        writer.result(
            params, coverage=query.dataset.coverage, drift=query.drift, n_unknown=n_unknown, reference=samples
        )
