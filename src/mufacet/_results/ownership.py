"""Finding the records of an object's results, also of those that 0.1 stored without one."""

from collections.abc import Mapping
from typing import Any

from mufacet import _keys
from mufacet._data.kinds import kind_named, resolve_name
from mufacet._data.lookup import Data, as_list, modalities_of
from mufacet._results.records import Field, Record, clustering_fields, labels_in, model_fields, stored_record

# The parameters that only one call of 0.1 stored.
_PARAMETERS_OF = {
    "tl.markers": {"groupby", "within", "max_pvalue_adj"},
    "tl.link_peaks": {"window", "n_background", "min_cells"},
    "tl.enrichment": {"n_sets", "n_background", "min_size"},
    "tl.interaction_modules": {"n_edges", "min_size"},
    "tl.survival": {"n_patients", "quantile"},
    "tl.informative_features": {"key", "by", "modalities"},
    "tl.select_rank": {"ranks", "n_restarts", "sample_size"},
    "tl.explain_facets": {"facet_key", "n_top"},
    "tl.transfer_labels": {"labels", "model", "min_confidence"},
    "tl.scmcs": {"mapped", "n_latent"},
    "tl.scmnmf": {"mapped", "n_factors"},
    "tl.alternative_clusterings": {"use_rep", "n_search_cells"},
    "tl.impute": {"model", "modalities"},
    "pp.select_features": {"n_top", "random_state"},
}


def records_of(data: Data) -> dict[str, Record]:
    """Give the record of each result by its key in ``uns``. A field that two records list belongs to the later."""
    found = {key: stored_record(entry) or _record_of_version_1(data, key, entry) for key, entry in data.uns.items()}
    records = {key: record for key, record in found.items() if record is not None}
    taken: set[Field] = set()
    for record in sorted(records.values(), key=lambda record: -record.order):
        record.fields = [entry for entry in record.fields if entry not in taken]
        taken.update(record.fields)
    return records


def is_numbered_clustering(data: Data, column: str) -> bool:
    """Tell whether a column looks like ours: joined or rebuilt objects lose ``uns``, and with it the records."""
    has_both = all(entry.exists(data) for entry in clustering_fields(column)[:2])
    return has_both and all(label.isdigit() for label in labels_in(data, column))


def _record_of_version_1(data: Data, key: str, entry: Any) -> Record | None:
    params = entry.get("params") if isinstance(entry, Mapping) else None
    if not isinstance(params, Mapping):
        return None
    call = next((call for call, names in _PARAMETERS_OF.items() if names <= set(params)), None)
    if set(params) == {"use_rep", "transferred"}:
        call = "tl.alternative_clusterings"
    if call is None:
        return None
    record, clusterings = Record(call), []
    if call in ("tl.scmcs", "tl.scmnmf"):
        record.fields, clusterings = model_fields(data, key) if call == "tl.scmnmf" else clustering_fields(key), [key]
    elif call == "tl.alternative_clusterings":
        n_facets = len(entry["evidence"] if "evidence" in entry else entry["n_clusters"])
        clusterings = [_keys.facet(key, number + 1) for number in range(n_facets)]
        record.fields = [part for column in clusterings for part in clustering_fields(column)]
        record.uses = [Field("obsm", params["use_rep"])]
    elif call == "tl.transfer_labels":
        columns = [_keys.predicted(key, label) for label in as_list(params["labels"])]
        record.fields = [part for column in columns for part in clustering_fields(column)[:2]]
    elif call in ("tl.impute", "pp.select_features"):
        slot, names = ("layers", params["modalities"]) if call == "tl.impute" else ("var", params["n_top"])
        record.fields = [Field(slot, key, holder) for holder in _holders(data, as_list(names))]
    elif call == "tl.markers":
        record.uses = [Field("obs", params["groupby"])]
    elif call in ("tl.informative_features", "tl.explain_facets"):
        record.uses = [Field("uns", params.get("key") or params["facet_key"])]
    for column in clusterings:
        if Field("obs", column).exists(data):
            record.labels[column] = [label for label in labels_in(data, column) if label.isdigit()]
    return record


def _holders(data: Data, names: list[str]) -> list[str | None]:
    """Find modalities by the model's names for them."""
    if not (kinds := {name: kind_named(name) or "other" for name in modalities_of(data)}):
        return [None]
    return [holder for name in names if (holder := resolve_name(name, kinds)) is not None]
