from collections.abc import Sequence

import numpy as np
import pandas as pd

from mufacet._biology.differential import adjusted, expression_tables, load_test, report
from mufacet._biology.layers import refuse_estimates
from mufacet._biology.pseudobulk import sum_counts
from mufacet._biology.samples import Samples
from mufacet._biology.selection import add_symbols, categories
from mufacet._checks import check_count
from mufacet._data.counts import Layer
from mufacet._data.lookup import Data, as_list
from mufacet._data.reading import read_dataset
from mufacet._data.sources import Modalities
from mufacet._results.records import Field
from mufacet._results.writer import Writer

_FAMILY = ["group", "modality", "condition"]


def differential_expression(
    data: Data,
    condition: str,
    *,
    sample_key: str,
    groupby: str | None,
    reference: object = None,
    covariates: str | Sequence[str] | None = None,
    modalities: Modalities = None,
    layer: Layer = None,
    min_cells: int = 10,
    key_added: str | None = "differential_expression",
) -> pd.DataFrame:
    """Find the genes, peaks and proteins that differ between conditions in each cell type, with donors as replicates.

    Counts are summed over each donor's cells in each condition and group, and fitted by PyDESeq2, which is an
    optional package. Donors who have both conditions are compared with themselves, and the others with one another.

    Parameters
    ----------
    data
        Raw counts, in memory or backed.
    condition
        The ``obs`` column of the conditions, such as a disease, a treatment or a facet.
    sample_key
        The ``obs`` column of the donors. Each condition needs at least two.
    groupby
        The ``obs`` column of the cell types, each of which is tested apart. ``None`` sums all cells as the group
        "all", in which a change in the types' shares looks like one in their genes.
    reference
        The condition with which each of the others is compared. By default one with a control's name, such as
        "ctrl", "healthy" or "WT", or else the first. Of ordered categories it is always the first.
    covariates
        ``obs`` columns to adjust for, such as batch, sex or age. Numbers count as quantities, not as categories.
    modalities
        The modalities to test, or a mapping from their names to kinds. By default RNA, ATAC and ADT.
    layer
        The layer that holds the counts, or one for each modality. By default they are found.
    min_cells
        A donor takes part in a group's test only with this many of its cells in the condition.
    key_added
        Where the result is stored; ``None`` stores nothing.

    Returns
    -------
    One row for each ``group``, ``modality``, ``condition`` and ``feature`` with enough counts to test, best first in
    each, with ``mean_count`` (of a sample), ``log2_fold_change`` (the condition over the reference), ``score``
    (standard normal), ``pvalue`` and ``pvalue_adj`` (the false discovery rate, in the group and in the whole table).
    Symbols in a column of ``var`` are added as ``feature_name``. Cells with a missing donor, condition or group are
    left out.

    ``uns[key_added]["table"]``, ``uns[key_added]["comparisons"]``, ``uns[key_added]["params"]``
        That table, each comparison's design and numbers of donors, and the parameters, with the reference.

    Examples
    --------
    >>> import mufacet as mf, numpy as np
    >>> mdata = mf.datasets.simulate(600, n_genes=100, n_peaks=0, n_proteins=0, n_types=2)
    >>> mdata.obs["donor"] = np.arange(600) % 4
    >>> table = mf.tl.differential_expression(mdata, "state", sample_key="donor", groupby="cell_type")
    >>> set(mdata.uns["differential_expression"]["comparisons"]["design"])
    {'paired'}
    """
    uses = [Field("obs", key) for key in (condition, *as_list(groupby))]
    writer = Writer(data, "tl.differential_expression", key_added, uses=uses)
    load_test()
    check_count("min_cells", min_cells)
    refuse_estimates(data, layer)
    samples = Samples.read(data, condition, sample_key, reference, as_list(covariates))
    groups = pd.Categorical(np.full(data.n_obs, "all")) if groupby is None else categories(data, groupby)
    groups = groups.remove_unused_categories()
    names = groups.categories.astype(str)

    with writer:
        dataset = read_dataset(data, modalities=modalities, layer=layer, copy=False)
        codes = dataset.from_user_order(groups.codes), dataset.from_user_order(samples.of_cell)
        sums = sum_counts(dataset, *codes, (len(names), len(samples)))
        tables, comparisons = expression_tables(sums, samples, names, dataset.var_names, dataset.kinds, min_cells)
        report(comparisons, samples, min_cells)
        if not tables:
            raise ValueError("No feature has enough counts in enough donors to be tested. Use coarser groups.")
        table = pd.concat(tables, ignore_index=True)
        table["pvalue_adj"] = adjusted(table, _FAMILY)
        order = np.lexsort((table["pvalue"], table.groupby(_FAMILY, sort=False).ngroup()))
        table = table.iloc[order].reset_index(drop=True)
        add_symbols(table, data, dataset.kinds)
        params = {"condition": condition, "sample_key": sample_key, "groupby": groupby, "reference": samples.reference}
        options = {"covariates": as_list(covariates), "modalities": dataset.kinds, "layer": layer}
        writer.result({**params, **options, "min_cells": min_cells}, table=table, comparisons=comparisons)
    return table
