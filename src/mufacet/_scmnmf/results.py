"""The names and layout of stored scMNMF results, for the functions that use them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mufacet._data.kinds import resolve_name
from mufacet._data.lookup import Data, as_list
from mufacet._data.sources import find_sources
from mufacet._results.stored import get_result
from mufacet._runtime.log import listing
from mufacet._scmnmf.informative import RULES

Wanted = int | str | Sequence[int | str]


def factor_names(n_factors: int) -> list[str]:
    """Name the columns of W; numbers start at 1."""
    return [f"factor_{number}" for number in range(1, n_factors + 1)]


def stored_result(data: Data, key: str) -> Any:
    """Give what ``tl.scmnmf`` stored in ``uns[key]``."""
    result = get_result(data, key, "tl.scmnmf")
    if "variance_explained" not in result:
        raise KeyError(f"uns[{key!r}] holds no factors. Run mufacet.tl.scmnmf first, and pass its key.")
    return result


def stored_loadings(data: Data, key: str, modalities: str | Sequence[str] | None = None) -> dict[str, pd.DataFrame]:
    """Give the loadings, features by factors, of some modalities or of all that have them."""
    names = stored_result(data, key)["variance_explained"].index
    tables, kinds = {}, {}
    for name, source in find_sources(data).items():
        # The modalities of one AnnData share varm, where those that were not factorised have zeros.
        if key in source.adata.varm and (values := np.asarray(source.adata.varm[key])[source.columns]).any():
            tables[name], kinds[name] = pd.DataFrame(values, index=source.var.index, columns=names), source.kind
    wanted = {asked: resolve_name(asked, kinds) for asked in as_list(modalities) or tables}
    if not wanted or None in wanted.values():
        missing = [asked for asked, name in wanted.items() if name is None] or ["any modality"]
        raise KeyError(
            f"There are no loadings in varm[{key!r}] of {listing(missing)}. Those with loadings: {listing(tables)}."
        )
    return {name: tables[name] for name in wanted.values() if name is not None}


def stored_scores(result: Any, loadings: pd.DataFrame, by: str) -> pd.DataFrame:
    """Score one modality's features for each factor or for each cluster."""
    profiles = result["cluster_profiles"]
    scores = RULES[by](loadings.to_numpy(), profiles.to_numpy(), np.asarray(result["cluster_sizes"]))
    return pd.DataFrame(scores, index=loadings.index, columns=profiles.columns if by == "factor" else profiles.index)


def choose_factors(names: Sequence[str], factors: Wanted) -> list[str]:
    """Give the names of factors that were asked for by name or by number, counting from 1."""
    asked = [factors] if isinstance(factors, int | np.integer | str) else list(factors)
    chosen = [factor if isinstance(factor, str) else f"factor_{factor}" for factor in asked]
    if not chosen or not set(chosen) <= set(names):
        raise ValueError(f"factors={factors!r} is not among the factors, which are numbered 1 to {len(names)}.")
    return chosen
