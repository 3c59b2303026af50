"""Annotating new cells from a reference."""

from collections.abc import Mapping, Sequence

from anndata import AnnData
from mudata import MuData

from mufacet._data.lookup import as_list
from mufacet._model.base import MultiomeModel, check_n_neighbors
from mufacet._model.reference import N_NEIGHBORS, Reference
from mufacet._results.writer import check_writable, drop_clustering, write_clustering, write_uns
from mufacet._runtime.log import timed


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
        The start of the names of the new columns.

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
    check_writable(mdata, key_added)
    MultiomeModel._check_model(model)
    check_n_neighbors(n_neighbors)
    if not 0 <= min_confidence <= 1:
        raise ValueError(f"min_confidence is a share of the vote, from 0 to 1, not {min_confidence!r}.")
    columns = {label: _column(key_added, label) for label in as_list(labels)}
    if not columns:
        raise ValueError("`labels` is empty. Name at least one column of the reference's obs.")

    with timed("tl.transfer_labels") as written:
        if reference is None:
            voters = model._reference(list(columns))
        else:
            voters = Reference.gather(reference, model._dataset_of(reference), model._embed_rows, list(columns), None)
        dataset = model._dataset_of(mdata, modalities=modalities, layer=layer, batch_key=batch_key)
        embedding = model._embed(dataset)
        votes = {column: voters.transfer(label, dataset, embedding, n_neighbors) for label, column in columns.items()}

        for label in mdata.uns.get(key_added, {}).get("params", {}).get("labels", []):
            drop_clustering(mdata, _column(key_added, label))
        for column, (predicted, confidence) in votes.items():
            predicted[confidence < min_confidence] = None
            written += write_clustering(mdata, column, predicted, confidence)
        params = {
            "labels": list(columns),
            "model": model.key_,
            "n_neighbors": n_neighbors,
            "min_confidence": min_confidence,
            "modalities": modalities,
            "layer": layer,
            "batch_key": batch_key,
        }
        written += write_uns(mdata, key_added, {"params": params, "coverage": dataset.coverage})


def _column(key_added: str, label: str) -> str:
    return f"{key_added}_{label}".replace("/", "_")
