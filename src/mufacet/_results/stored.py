"""Finding stored results again, with errors that name the call to run first."""

from collections.abc import Mapping
from typing import Any

from mufacet import _keys
from mufacet._data.lookup import Data, run_first
from mufacet._results.ownership import records_of
from mufacet._results.records import Field
from mufacet._runtime.log import listing


def get_result(data: Data, key: str, call: str | None = None) -> Mapping[str, Any]:
    """Give ``uns[key]``; ``call``, such as ``"tl.markers"``, is named as the remedy where it is missing."""
    if not isinstance(data.uns.get(key), Mapping):
        stored = [name for name, entry in data.uns.items() if isinstance(entry, Mapping) and "params" in entry]
        remedy = f" Run mufacet.{call} first." if call else run_first(key)
        raise KeyError(f"There is no result in uns[{key!r}].{remedy} The stored results are: {listing(stored)}.")
    return data.uns[key]


def facet_columns(data: Data, key: str = _keys.FACET) -> list[str]:
    """List the ``obs`` columns of the facets stored under a key, in order."""
    columns: list[str] = []
    # A column with its own entry in uns comes from another call, whose key happens to end in a number.
    while (column := _keys.facet(key, len(columns) + 1)) in data.obs.columns and column not in data.uns:
        columns.append(column)
    return columns


def facet_keys(data: Data, use_rep: str) -> list[str]:
    """List the keys of the sets of facets that were found in an embedding."""
    records = records_of(data).items()
    return [key for key, record in records if Field("obsm", use_rep) in record.uses and facet_columns(data, key)]
