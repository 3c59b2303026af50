from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from mufacet._biology.differential import compare, describe, load_test, report
from mufacet._biology.samples import Samples
from mufacet._biology.selection import categories
from mufacet._checks import check_count
from mufacet._data.lookup import Data, as_list
from mufacet._results.records import Field
from mufacet._results.writer import Writer


def differential_abundance(
    data: Data,
    condition: str,
    *,
    sample_key: str,
    groupby: str,
    reference: object = None,
    covariates: str | Sequence[str] | None = None,
    min_cells: int = 10,
    key_added: str | None = "differential_abundance",
) -> pd.DataFrame:
    """Find the cell types whose share of a donor's cells differs between conditions, with donors as replicates.

    The model and the designs are those of :func:`~mufacet.tl.differential_expression`, for counts of cells. Shares
    sum to one, so when a common type expands the shares of the others fall.

    Parameters
    ----------
    data
        The cells. No counts are read.
    condition
        The ``obs`` column of the conditions, such as a disease, a treatment or a facet.
    sample_key
        The ``obs`` column of the donors. Each condition needs at least two.
    groupby
        The ``obs`` column of the cell types.
    reference
        The condition with which each of the others is compared. By default one with a control's name, such as
        "ctrl", "healthy" or "WT", or else the first. Of ordered categories it is always the first.
    covariates
        ``obs`` columns to adjust for, such as batch, sex or age. Numbers count as quantities, not as categories.
    min_cells
        A donor takes part only with this many cells in the condition.
    key_added
        Where the result is stored; ``None`` stores nothing.

    Returns
    -------
    One row for each ``group`` and ``condition``, best first, with ``share_reference`` and ``share_condition`` (means
    over donors), ``log2_fold_change`` (the condition over the reference), ``score`` (standard normal), ``pvalue`` and
    ``pvalue_adj`` (Benjamini-Hochberg). Cells with a missing donor, condition or group are left out.

    ``uns[key_added]["table"]``, ``uns[key_added]["shares"]``, ``uns[key_added]["comparisons"]``
        That table, each sample's share of each group, and each comparison's design and numbers of donors.
    ``uns[key_added]["params"]``
        The parameters, with the reference.

    Examples
    --------
    >>> import mufacet as mf, numpy as np
    >>> mdata = mf.datasets.simulate(600, n_genes=10, n_peaks=0, n_proteins=0)
    >>> mdata.obs["donor"] = np.arange(600) % 4
    >>> table = mf.tl.differential_abundance(mdata, "state", sample_key="donor", groupby="cell_type")
    >>> len(table), int((table["pvalue_adj"] < 0.05).sum())
    (4, 0)
    """
    writer = Writer(data, "tl.differential_abundance", key_added, uses=[Field("obs", condition), Field("obs", groupby)])
    load_test()
    check_count("min_cells", min_cells)
    samples = Samples.read(data, condition, sample_key, reference, as_list(covariates))
    groups = categories(data, groupby).remove_unused_categories()
    names = groups.categories.astype(str)
    if len(names) < 2:
        raise ValueError(f"obs[{groupby!r}] has only one group, whose share cannot change. Name a column of types.")

    with writer:
        known = (samples.of_cell >= 0) & (groups.codes >= 0)
        counts = np.zeros((len(samples), len(names)))
        np.add.at(counts, (samples.of_cell[known], groups.codes[known]), 1)
        totals = counts.sum(axis=1)
        usable = totals >= min_cells
        designs = {level: samples.designs(level, usable) for level in samples.others}
        comparisons = pd.DataFrame({"condition": level} | describe(parts) for level, parts in designs.items())
        report(comparisons, samples, min_cells)

        shares = pd.DataFrame(counts / np.maximum(totals, 1)[:, None], [samples.donor, samples.condition], names)
        tables = []
        for level, parts in ((level, parts) for level, parts in designs.items() if parts):
            means = shares.iloc[np.concatenate([part.rows for part in parts])].groupby(level=1).mean()
            sides = {"share_reference": means.loc[samples.reference], "share_condition": means.loc[level]}
            named = pd.DataFrame({"group": names, "condition": level} | sides).reset_index(drop=True)
            tables.append(named.join(compare(counts, totals, parts)))
        table = pd.concat(tables).sort_values("pvalue", kind="stable", ignore_index=True)
        table["pvalue_adj"] = false_discovery_control(table["pvalue"])

        shares = shares[usable].stack().rename_axis(["donor", "condition", "group"]).reset_index(name="share")
        params = {"condition": condition, "sample_key": sample_key, "groupby": groupby, "reference": samples.reference}
        options = {"covariates": as_list(covariates), "min_cells": min_cells}
        writer.result({**params, **options}, table=table, shares=shares, comparisons=comparisons)
    return table
