from collections.abc import Sequence

import numpy as np
import pandas as pd

from mufacet._biology.layers import layer_moments, layer_reader, refuse_estimates
from mufacet._biology.markers import Comparison, marker_table
from mufacet._biology.moments import fit_scalings
from mufacet._biology.selection import add_symbols, categories
from mufacet._data.counts import Layer
from mufacet._data.lookup import Data, as_list
from mufacet._data.reading import read_dataset
from mufacet._data.sources import Modalities, choose_sources
from mufacet._results.records import Field
from mufacet._results.writer import Writer
from mufacet._runtime.log import listing, logger


def markers(
    data: Data,
    groupby: str,
    *,
    within: str | Sequence[str] | None = None,
    modalities: Modalities = None,
    layer: Layer = None,
    effect_layer: str | None = None,
    n_top: int | None = None,
    max_pvalue_adj: float = 0.05,
    min_log2_fold_change: float | None = 0.25,
    key_added: str | None = "markers",
) -> pd.DataFrame:
    """Find the genes, peaks and proteins that set each group of cells apart from the rest.

    The test is a t-test on the observed, depth-normalised counts, corrected for the skew of sparse data. Proteins must
    also differ as they are counted. It treats cells as independent, and clusters found in the same data differ by
    construction, so the p-values only order candidates. To test a condition across donors, use
    :func:`~mufacet.tl.differential_expression`.

    Parameters
    ----------
    data
        Raw counts, in memory or backed. A cell takes part only in the tests of features that it was measured on.
    groupby
        The ``obs`` column that holds the groups. Cells with a missing value are left out.
    within
        ``obs`` columns to hold fixed, such as the batch or another facet: groups are compared inside each
        combination of their values, and the differences averaged.
    modalities
        The modalities to test, or a mapping from their names to kinds. By default RNA, ATAC and ADT.
    layer
        The layer that holds the counts, or one for each modality. By default they are found.
    effect_layer
        A layer of estimates, such as ``"imputed"``, from which a second fold change is taken. It enters no test.
    n_top
        The most markers to list for a group in a modality.
    max_pvalue_adj
        The false discovery rate, controlled for each group in each modality.
    min_log2_fold_change
        The least rise that makes a marker. ``None`` lists falls too.
    key_added
        Where the result is stored; ``None`` stores nothing.

    Returns
    -------
    One row a marker, best first, with the columns ``group``, ``modality``, ``feature``, ``rank``, ``score``,
    ``log2_fold_change``, ``pvalue``, ``pvalue_adj``, ``fraction_in`` and ``fraction_out`` (the shares of cells with
    a count), and with ``effect_layer`` also ``log2_fold_change_imputed``. Symbols in a column of ``var`` are added as
    ``feature_name``.

    ``uns[key_added]["table"]``, ``uns[key_added]["params"]``
        That table, and the parameters.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(300)
    >>> table = mf.tl.markers(mdata, "cell_type", within="state", n_top=2)
    >>> sorted(set(table["modality"]))
    ['adt', 'atac', 'rna']
    """
    writer = Writer(data, "tl.markers", key_added, uses=[Field("obs", groupby)])
    if not 0 < max_pvalue_adj <= 1 or (n_top is not None and n_top < 1):
        raise ValueError("`max_pvalue_adj` must be above 0 and at most 1, and `n_top` at least 1.")
    refuse_estimates(data, layer)
    groups = categories(data, groupby)
    strata = _strata(data, as_list(within))
    _check_comparable(groups, strata, groupby, as_list(within))
    sources = [] if effect_layer is None else choose_sources(data, modalities, any_kind=False)
    for source in sources:
        layer_reader(source, str(effect_layer))

    with writer:
        dataset = read_dataset(data, modalities=modalities, layer=layer, copy=False)
        options = {"n_top": n_top, "max_pvalue_adj": max_pvalue_adj, "min_log2_fold_change": min_log2_fold_change}
        table = marker_table(dataset, dataset.from_user_order(groups.codes), dataset.from_user_order(strata), **options)  # type: ignore[arg-type]
        positions = table["feature"].to_numpy()
        if effect_layer is not None:
            comparison, changes = Comparison(groups.codes, strata), np.zeros(len(table))
            scalings = fit_scalings(dataset)
            for source in sources:
                moments = layer_moments(
                    data, source, effect_layer, scalings[source.name], comparison.blocks, comparison.n_blocks
                )
                own = (table["modality"] == source.name).to_numpy()
                for group, result in comparison.contrasts(moments):
                    rows = own & (table["group"].to_numpy() == group)
                    changes[rows] = result.log2_fold_change[positions[rows]]
            table["log2_fold_change_imputed"] = changes

        features = np.empty(len(table), dtype=object)
        for name, var_names in dataset.var_names.items():
            own = (table["modality"] == name).to_numpy()
            features[own] = var_names[positions[own]]
        table["feature"] = features
        table["group"] = groups.categories.astype(str)[table["group"].to_numpy()]
        add_symbols(table, data, dataset.kinds)
        params = {"groupby": groupby, "within": as_list(within), "modalities": dataset.kinds, "layer": layer}
        writer.result(params | options | {"effect_layer": effect_layer}, table=table)
    return table


def _strata(data: Data, keys: list[str]) -> np.ndarray:
    strata = np.zeros(data.n_obs, dtype=np.int64)
    for key in keys:
        levels = categories(data, key)
        known = (strata >= 0) & (levels.codes >= 0)
        strata[known] = pd.factorize(strata[known] * len(levels.categories) + levels.codes[known], sort=True)[0]
        strata[~known] = -1
    return strata


def _check_comparable(groups: pd.Categorical, strata: np.ndarray, groupby: str, within: list[str]) -> None:
    cells = pd.DataFrame({"stratum": strata, "group": groups.codes})
    sizes = cells[(cells >= 0).all(axis=1)].value_counts()
    others = sizes.groupby("stratum").transform("sum") - sizes
    where = f" within each value of {listing(within)}" if within else ""
    if not others.any():
        raise ValueError(f"obs[{groupby!r}] has only one group{where}, so there is nothing to compare it with.")
    tested = sizes.index.get_level_values("group")[(sizes > 1) & (others > 1)]
    untested = groups.categories[np.setdiff1d(groups.codes, [-1, *tested])]
    if len(untested):
        logger.warning(
            "Not testing the groups %s of obs[%r]: a test needs two cells in the group and two outside it%s.",
            listing(untested),
            groupby,
            where and f", with the same value of {listing(within)} and none missing",
        )
