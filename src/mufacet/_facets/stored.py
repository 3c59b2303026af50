"""Finding the stored facets again."""

from collections.abc import Mapping
from typing import Any

from mufacet._data.lookup import Data
from mufacet._results.ownership import records_of
from mufacet._results.stored import facet_columns, get_result


def explanation_key(facet_key: str) -> str:
    """Name the ``uns`` entry that explains a set of facets."""
    return f"{facet_key}_explanation"


def stored_facets(data: Data, key: str) -> tuple[Mapping[str, Any], list[str]]:
    """Give ``uns[key]`` and the ``obs`` columns of its facets, of which there is at least one."""
    result = get_result(data, key, "tl.alternative_clusterings")
    if "evidence" not in result:
        raise KeyError(
            f"uns[{key!r}] does not come from mufacet.tl.alternative_clusterings. Run that on these cells first."
        )
    facets = [column for column in facet_columns(data, key) if column in result["evidence"].index]
    if not facets:
        reason = result["summary"] if result["evidence"].empty else "Their columns are gone from obs."
        raise ValueError(f"There are no facets under {key!r}. {reason} Run mufacet.tl.alternative_clusterings again.")
    return result, facets


def own_columns(data: Data) -> set[str]:
    """List the ``obs`` columns that mufacet wrote. Clusters that the user has named count as annotations."""
    return {
        entry.name
        for record in records_of(data).values()
        for entry in record.fields
        if entry.slot == "obs" and not record.is_edited(data, entry)
    }
