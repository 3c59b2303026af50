"""The results that ``tl.scmcs`` and ``tl.scmnmf`` both write."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mufacet import _keys
from mufacet._data.lookup import Data
from mufacet._model.base import MultiomeModel
from mufacet._model.options import settings_of
from mufacet._model.projection import Projection
from mufacet._results.ownership import records_of
from mufacet._results.records import Field
from mufacet._results.storable import storable
from mufacet._results.writer import Writer

_FACETS = "tl.alternative_clusterings"


def write_model_results(
    writer: Writer, model: MultiomeModel, projection: Projection, *, mapped: bool, **entries: Any
) -> None:
    """Add a model's embedding and clusters, and for cells that were ``mapped`` by a trained model also its facets."""
    key, dataset, history = str(writer.key), projection.dataset, model.history_
    clusters, confidence = projection.clustering()
    writer.embedding(_keys.embedding(key), dataset.to_user_order(projection.embedding))
    writer.labels(key, clusters, confidence)
    if model.module.clusters.has_tree:
        writer.put(Field("obs", _keys.leaf(key)), dataset.to_user_order(np.asarray(projection.leaves, np.int32), -1))
        entries["tree"] = model.module.clusters.tree.to_frame()
    if projection.weights is not None:
        weights = dataset.to_user_order(projection.weights, fill=1 / len(dataset.kinds))
        table = storable(pd.DataFrame(weights, columns=list(dataset.kinds))).set_axis(writer.data.obs_names)
        writer.put(Field("obsm", _keys.modality_weights(key)), table)
    if projection.findings is not None and len(projection.findings):
        entries["batch_findings"] = projection.findings
    writer.result(
        {**settings_of(model), "mapped": mapped},
        n_clusters=len(clusters.categories),
        history=pd.concat(history.values(), axis=1) if isinstance(history, Mapping) and history else history,
        coverage=dataset.coverage if mapped else None,
        set_aside=dataset.set_aside(),
        modality_weights=model.modality_weights,
        **entries,
    )
    if not mapped:
        model.key_ = key
    elif not model.has_facets_in(writer.data):
        _write_facets(writer, model, projection)
    elif key == model.key_:
        writer.leave_dependents(Field("obsm", _keys.embedding(key)))


def summary_line(data: Data, key: str) -> str:
    """Say in one line what a model's stored result holds, and what was chosen for it."""
    result, n_cells = data.uns[key], int(data.obs[key].notna().sum())
    params, aside = result["params"], result["set_aside"]
    origin = "of the reference" if params["mapped"] else "as asked" if "n_clusters" in params else "found in the data"
    if params["mapped"]:
        # The weights and the features set aside are the reference's, and say nothing of these cells.
        shares = ", ".join(f"{name} coverage {share:.0%}" for name, share in result["coverage"].items() if share)
        aside = {"n_barcodes": aside["n_barcodes"]}
    else:
        shares = ", ".join(f"{name} {share:.0%}" for name, share in result["modality_weights"].items())
    factors = f"{len(result['variance_explained'])} factors and " if "variance_explained" in result else ""
    counts = {"barcode": aside["n_barcodes"], "feature": len(aside.get("features", ()))}
    left_out = " and ".join(f"{number:,} {what}{'s' * (number > 1)}" for what, number in counts.items() if number)
    return f"{n_cells:,} cells ({shares}): {factors}{result['n_clusters']} clusters {origin}, in obs[{key!r}]." + (
        f" Set aside: {left_out}." if left_out else ""
    )


def _write_facets(writer: Writer, model: MultiomeModel, projection: Projection) -> None:
    reference, dataset, use_rep = model.reference([]), projection.dataset, _keys.embedding(str(writer.key))
    query = projection.query or model.query(dataset)
    for key, columns in reference.facets.items():
        own_key = key if _is_free(writer, key, use_rep) else f"{writer.key}_{key}"
        facets = writer.companion(_FACETS, own_key, uses=[Field("obsm", use_rep)])
        facets.claim_facets()
        n_clusters = []
        for number, column in enumerate(columns, 1):
            name, subspace = _keys.facet(own_key, number), reference.voters[column].project(projection.embedding)
            labels, confidence, _ = query.facet(reference.voters[column], projection.embedding)
            facets.labels(name, labels, confidence)
            facets.embedding(_keys.embedding(name), dataset.to_user_order(subspace))
            n_clusters.append(len(labels.categories))
        facets.result({"use_rep": use_rep, "transferred": True}, n_clusters=n_clusters)


def _is_free(writer: Writer, key: str, use_rep: str) -> bool:
    """Tell whether a key holds nothing, or only facets of the embedding that is being replaced."""
    try:
        Writer(writer.data, _FACETS, key).claim_facets()
    except ValueError:
        return False
    record = records_of(writer.data).get(key)
    return record is None or Field("obsm", use_rep) in record.uses
