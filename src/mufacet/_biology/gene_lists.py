"""The lists of genes that a user names, from results, tables or plain lists."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd

from mufacet._biology.selection import source_of
from mufacet._data.lookup import Data, as_list
from mufacet._data.names import ID_COLUMNS, SYMBOL_COLUMNS, find_features, plain_names
from mufacet._data.sources import find_sources
from mufacet._io.tables import find_column
from mufacet._results.ownership import records_of
from mufacet._results.stored import get_result
from mufacet._runtime.log import listing

Genes: TypeAlias = str | Iterable[str] | Mapping[str, Iterable[str]] | pd.DataFrame

_MAX_PVALUE_ADJ = 0.05
# Only the table of tl.differential_expression has all these. It lists every gene that was tested.
_OF_A_TEST = {"group", "modality", "condition", "feature", "pvalue_adj"}


def gene_lists(
    data: Data, genes: Genes, modality: str | None, n_top: int | None, direction: str | None = None
) -> dict[str, pd.Index]:
    """Return named lists of genes; ``n_top`` shortens only those of a ranked table."""
    if direction not in (None, "up", "down"):
        raise ValueError(f"`direction` must be 'up' or 'down', not {direction!r}.")
    if isinstance(genes, str):
        sources = find_sources(data).values()
        if genes not in data.uns and any(find_features([genes], source.var)[0] >= 0 for source in sources):
            return {"genes": pd.Index([genes])}
        result = get_result(data, genes, f"tl.{genes if genes == 'differential_expression' else 'markers'}")
        if "table" not in result:
            raise ValueError(
                f"uns[{genes!r}] is not a list of genes. Pass the table of tl.markers or tl.informative_features, "
                "or the 'markers' of tl.explain_facets."
            )
        genes = result["table"]
    if isinstance(genes, pd.DataFrame):
        lists = _table_lists(data, genes, modality, n_top, direction)
    else:
        lists = dict(genes) if isinstance(genes, Mapping) else {"genes": genes}
    named = {str(key): pd.Index(as_list(names), dtype=object).astype(str).unique() for key, names in lists.items()}
    if not any(map(len, named.values())):
        raise ValueError(
            "There are no genes to analyse: none is listed, or none is significant. Pass `genes=`, or find markers "
            "with looser thresholds."
        )
    return named


def _table_lists(
    data: Data, table: pd.DataFrame, modality: str | None, n_top: int | None, direction: str | None
) -> dict:
    column = next((name for name in ("feature", "gene") if name in table.columns), None)
    if column is None:
        raise ValueError(f"A table of genes needs a column 'feature' or 'gene'; this one has {listing(table.columns)}.")
    table = table.assign(_list=_list_names(table))
    # Pooled with the rises, the falls would credit a group with the very programs that it lacks.
    if "log2_fold_change" in table.columns:
        rises = table["log2_fold_change"] > 0
        table = table[rises if direction == "up" or (direction is None and rises.any()) else ~rises]
    elif direction is not None:
        raise ValueError("`direction` needs a table with the column 'log2_fold_change'.")
    if set(table.columns) >= _OF_A_TEST:
        table = table[table["pvalue_adj"] <= _MAX_PVALUE_ADJ]
    if "modality" in table.columns:
        table = table[table["modality"] == source_of(data, "rna", modality).name]
    return {key: names.iloc[:n_top] for key, names in table.groupby("_list", sort=False)[column]}


def _list_names(table: pd.DataFrame) -> np.ndarray:
    groups = find_column(table, ["group", "factor", "cluster", "module"])
    names = np.full(len(table), "genes") if groups is None else groups.astype(str).to_numpy(dtype=object)
    if "facet" in table.columns:
        names = table["facet"].astype(str).to_numpy(dtype=object) + " " + names
    if set(table.columns) >= _OF_A_TEST and table["condition"].nunique() > 1:
        names = names + ", " + table["condition"].astype(str).to_numpy(dtype=object)
    return names


def eligible_genes(data: Data, genes: Genes, modality: str | None) -> dict[str, pd.Series]:
    """Give, for each list that comes from a stored test across donors, the genes that had the counts to be tested."""
    asked = data.uns.get(genes, {}).get("table") if isinstance(genes, str) else genes
    if not isinstance(asked, pd.DataFrame) or not set(asked.columns) >= _OF_A_TEST:
        return {}
    for key, record in records_of(data).items():
        table = data.uns[key]["table"] if record.call == "tl.differential_expression" else None
        # Rows that the user picked are known by their p-values.
        if table is not None and asked["pvalue_adj"].isin(table["pvalue_adj"]).all():
            table = table[table["condition"].isin(asked["condition"].unique())]
            table = table.assign(_list=_list_names(table))
            own = table[table["modality"] == source_of(data, "rna", modality).name]
            return dict(iter(own.groupby("_list")["feature"]))
    return {}


def pooled(lists: Mapping[str, pd.Index]) -> pd.Index:
    """Return every gene of some lists once."""
    return pd.Index(np.concatenate([names.to_numpy() for names in lists.values()])).unique()


def other_names(data: Data, genes: pd.Index, modality: str | None) -> pd.DataFrame:
    """Describe genes as ``find_features`` takes them, with the symbols and identifiers that the data has for them."""
    sources = [source for source in find_sources(data).values() if source.kind == "rna"]
    if modality is None and len(sources) != 1:
        return pd.DataFrame(index=genes)
    var = source_of(data, "rna", modality).var
    rows = find_features(genes, var)
    held = {key: var[key].to_numpy(dtype=object) for key in (*SYMBOL_COLUMNS, *ID_COLUMNS) if key in var.columns}
    index = np.where(rows >= 0, plain_names(var.index)[rows], genes)
    return pd.DataFrame({key: np.where(rows >= 0, names[rows], genes) for key, names in held.items()}, index=index)
