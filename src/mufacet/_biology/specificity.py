"""Which markers tell most about a group of cells."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

# Keeps the fold change in play where every cell has a count of every gene.
_LEAST_CONTRAST = 0.01


def most_specific(table: pd.DataFrame, kinds: Mapping[str, str]) -> pd.DataFrame:
    """Sort each group's markers by a new column ``specificity``, and rank them anew.

    A test favours abundant genes, such as those of the ribosome, whose small changes are measured best. Specificity is
    the share of a marker's level that the other cells lack, times how much more often it is seen in the group than
    outside it. An antibody leaves some counts on every cell, so for it being seen outside the group costs nothing.
    ``kinds`` gives each modality's kind.
    """
    proteins = [name for name, kind in kinds.items() if kind == "adt"]
    excess = 1 - np.exp2(-table["log2_fold_change"].clip(lower=0))
    contrast = (table["fraction_in"] - table["fraction_out"]).clip(lower=0) + _LEAST_CONTRAST
    specificity = excess * contrast.where(~table["modality"].isin(proteins), table["fraction_in"])
    table = table.assign(specificity=specificity)
    table = table.iloc[np.lexsort((-specificity.to_numpy(), pd.factorize(table["group"])[0]))]
    return table.assign(rank=table.groupby(["group", "modality"], observed=True).cumcount() + 1)
