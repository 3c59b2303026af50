"""How closely a facet goes with a column of annotations."""

import numpy as np
import pandas as pd
from scipy.stats import rankdata
from sklearn.metrics import adjusted_mutual_info_score

_MAX_LEVELS = 200
_MAX_INTEGER_LEVELS = 20


def association(codes: np.ndarray, values: pd.Series) -> tuple[str, float] | None:
    """Name and give a measure that is about 0 by chance and 1 at best; constants and identifiers have none.

    Labels get the adjusted mutual information. Numbers get the share of their ranks' variance that lies between
    the clusters (epsilon squared), which no outlier or change of scale can move.
    """
    known = (codes >= 0) & values.notna().to_numpy()
    codes, values = codes[known], values[known]
    levels, distinct = pd.factorize(values)
    k = len(np.unique(codes))
    if len(distinct) < 2 or not 2 <= k < len(codes):
        return None
    if pd.api.types.is_numeric_dtype(values) and len(distinct) > _MAX_INTEGER_LEVELS:
        ranks = rankdata(values.to_numpy(dtype=float))
        within = ranks - pd.Series(ranks).groupby(codes).transform("mean").to_numpy()
        return "epsilon_squared", float(1 - within.var(ddof=k) / ranks.var(ddof=1))
    if len(distinct) > min(_MAX_LEVELS, len(codes) // 2):
        return None
    return "ami", float(adjusted_mutual_info_score(levels, codes))
