"""Annotating new cells from a reference."""

from collections.abc import Mapping, Sequence

from anndata import AnnData
from mudata import MuData

from mufacet import _keys
from mufacet._data.lookup import as_list
from mufacet._model.base import MultiomeModel, check_model, check_n_neighbors
from mufacet._model.reference import N_NEIGHBORS
from mufacet._results.records import clustering_fields
from mufacet._results.writer import Writer


def transfer_labels(
    mdata: MuData | AnnData,
    model: MultiomeModel,
    labels: str | Sequence[str],
    *,
    reference: MuData | AnnData | None = None,
    n_neighbors: int = N_NEIGHBORS,
    min_confidence: float = 0.0,
    modalities: Sequence[str] | Mapping[str, str] | None = None,
    layer: str | Mapping[str, str] | None = None,
    batch_key: str | None = None,
    key_added: str = "predicted",
) -> None:
    """Annotate new cells by a vote of their nearest reference cells in a model's embedding.

    Parameters
    ----------
    mdata
        The query. Its features may be in another order or partly missing, and it may have unseen batches or
        fewer modalities than the model.
    model
        A trained :class:`~mufacet.SCMCS` or :class:`~mufacet.SCMNMF`.
    labels
        One or more columns of the reference's ``obs``. Reference cells with a missing label do not vote.
    reference
        The labelled cells. By default the model's training data or, for a model loaded without it, the
        labels that were given to ``save``.
    n_neighbors
        The number of reference cells that vote; the nearer count for more.
    min_confidence
        Cells whose winning label has a smaller share of the vote are left unlabelled.
    modalities, layer, batch_key
        Which modalities of the query to use, and where its counts and batches are, if that is not evident.
    key_added
        The start of the names of the new columns. Other labels that were transferred under it stay.

    Returns
    -------
    ``obs[f"{key_added}_{label}"]``
        The transferred label, as a string categorical.
    ``obs[f"{key_added}_{label}_confidence"]``
        Its share of the vote.
    ``uns[key_added]``
        The ``"params"``, and the ``"coverage"`` of each modality: the share of the model's features in the query.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(300, n_genes=100, n_peaks=0)
    >>> reference, query = mdata[:200].copy(), mdata[200:].copy()
    >>> model = mf.tl.scmnmf(reference, n_clusters=4, n_factors=8)
    >>> mf.tl.transfer_labels(query, model, "cell_type")
    >>> bool((query.obs["predicted_cell_type"].astype(str) == query.obs["cell_type"]).mean() > 0.8)
    True
    """
    writer = Writer(mdata, "tl.transfer_labels", key_added, extend=True)
    check_model(model)
    check_n_neighbors(n_neighbors)
    if not 0 <= min_confidence <= 1:
        raise ValueError(f"min_confidence is a share of the vote, from 0 to 1, not {min_confidence!r}.")
    columns = {label: _keys.predicted(key_added, label) for label in as_list(labels)}
    if not columns:
        raise ValueError("`labels` is empty. Name at least one column of the reference's obs.")

    for column in columns.values():
        writer.claim(*clustering_fields(column)[:2])

    with writer:
        voters = model.reference(list(columns), mdata=reference)
        dataset = model.read(mdata, modalities=modalities, layer=layer, batch_key=batch_key)
        embedding = model.project(dataset).embedding
        for label, column in columns.items():
            predicted, confidence = voters.transfer(label, dataset, embedding, n_neighbors)
            predicted[confidence < min_confidence] = None
            writer.labels(column, predicted, confidence)
        params = {
            "labels": list(columns),
            "model": model.key_,
            "n_neighbors": n_neighbors,
            "min_confidence": min_confidence,
            "modalities": modalities,
            "layer": layer,
            "batch_key": batch_key,
        }
        writer.result(params, coverage=dataset.coverage)
