"""The results that ``tl.scmcs`` and ``tl.scmnmf`` both write."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mufacet import _keys
from mufacet._data.dataset import Dataset
from mufacet._data.lookup import Data, facet_columns, facet_keys
from mufacet._model.base import MultiomeModel
from mufacet._model.options import settings_of
from mufacet._model.reference import Reference, holds_embedding
from mufacet._results.writer import (
    as_clustering,
    drop_facets,
    drop_result,
    write_clustering,
    write_embedding,
    write_uns,
)


def write_model_results(
    data: Data,
    model: MultiomeModel,
    dataset: Dataset,
    *,
    key_added: str,
    mapped: bool,
    embedding: np.ndarray | None = None,
    extra: Mapping[str, Any] | None = None,
) -> list[str]:
    """Replace the result under a key, and the facets found in it, by a model's embedding and clusters.

    Cells that were ``mapped`` by a model trained earlier also get its facets. All is computed before anything is
    written, so that a failure leaves the data as it was.
    """
    embedding = model._embed(dataset) if embedding is None else embedding
    codes, confidence = model._assign(dataset, embedding)
    clusters = as_clustering(dataset.to_user_order(codes), getattr(model, "n_clusters", None))
    # Where mapping the training data gives the embedding that its facets were found in, they still hold.
    use_rep, is_training_data = _keys.embedding(model.key_), data is model.adata and model._training_dataset is not None
    has_facets = mapped and is_training_data and bool(facet_keys(data, use_rep))
    keep_facets = has_facets and holds_embedding(data, use_rep, dataset, model._embed_rows)
    reference = model._reference([]) if mapped and not keep_facets else Reference()
    votes = {column: reference.transfer(column, dataset, embedding) for column in reference.voters}
    history = model.history_
    result = {
        "params": {**settings_of(model), "mapped": mapped},
        "n_clusters": len(clusters.categories),
        "history": pd.concat(history.values(), axis=1) if isinstance(history, Mapping) and history else history,
        "coverage": dataset.coverage if mapped else None,
        **(extra or {}),
    }

    drop_result(data, key_added, keep_facets=keep_facets and key_added == model.key_)
    written = write_embedding(data, _keys.embedding(key_added), dataset.to_user_order(embedding))
    written += write_clustering(data, key_added, clusters, dataset.to_user_order(confidence))
    written += write_uns(data, key_added, result)
    for key, columns in reference.facets.items():
        drop_facets(data, key)
        for column in columns:
            written += write_clustering(data, column, *votes[column])
            subspace = reference.voters[column].project(embedding)
            written += write_embedding(data, _keys.embedding(column), dataset.to_user_order(subspace))
        n_clusters = [len(data.obs[column].cat.categories) for column in facet_columns(data, key)]
        transfer = {"use_rep": _keys.embedding(key_added), "transferred": True}
        written += write_uns(data, key, {"params": transfer, "n_clusters": n_clusters})
    if not mapped:
        model.key_ = key_added
    return written
