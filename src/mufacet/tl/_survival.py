from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from mufacet._biology.gene_lists import Genes, gene_lists, other_names, pooled
from mufacet._biology.survival import kaplan_meier, log_rank, median_time
from mufacet._data.lookup import Data
from mufacet._data.names import find_features
from mufacet._io.cohort import read_cohort
from mufacet._io.tables import Table, examples
from mufacet._results.writer import Writer
from mufacet._runtime.log import logger


def survival(
    data: Data,
    cohort: Table,
    *,
    genes: Genes = "markers",
    n_top: int | None = 10,
    expression: Table | None = None,
    time_key: str | None = None,
    event_key: str | None = None,
    quantile: float = 0.5,
    modality: str | None = None,
    key_added: str | None = "survival",
) -> pd.DataFrame:
    """Compare the survival of a bulk cohort's patients with high and low expression of each gene, by the log-rank test.

    The cut is fixed beforehand, because searching for the best one makes the p-values too small.

    Parameters
    ----------
    data
        The cells, in which the genes were found and the result is stored.
    cohort
        A table or DataFrame with one row a patient: the time of follow-up, whether it ended in the event, and a column
        for each gene. Patients are left out where a value is missing. Of a patient's samples, as Xena and cBioPortal
        list them, the primary tumour counts.
    genes
        The key of stored markers, a table such as that of :func:`~mufacet.tl.informative_features`, a list of genes,
        or a mapping from names to lists. The lists are pooled.
    n_top
        How many of each group's genes to take from a table.
    expression
        The expression, if it is a table of its own: patients by genes or genes by patients. Patients are then matched
        by the names in each table's first column, header or index.
    time_key, event_key
        The cohort's columns, if they have no usual names. An event is 1, true, yes, dead or deceased; censoring is 0,
        false, no, alive, living or censored.
    quantile
        Patients at or below this quantile are low, and those above its complement high. 0.25 compares outer quartiles.
    modality
        The modality whose features are genes, if it is not evident.
    key_added
        Where the result is stored; ``None`` stores nothing.

    Returns
    -------
    One row a ``gene``, best first, with ``n_low``, ``n_high``, ``median_low`` and ``median_high`` (survival times;
    NaN if not reached), ``hazard_ratio`` (high to low), ``statistic``, ``pvalue`` and ``pvalue_adj``
    (Benjamini-Hochberg).

    ``uns[key_added]["table"]``, ``uns[key_added]["curves"]``, ``uns[key_added]["params"]``
        That table, the Kaplan-Meier curves with their 95% bands, and the parameters. The curves hold the patients'
        times of follow-up, though not their names.

    Examples
    --------
    >>> import mufacet as mf, pandas as pd
    >>> cohort = pd.DataFrame({"time": range(1, 21), "event": 1, "A": range(20, 0, -1)})
    >>> table = mf.tl.survival(mf.datasets.simulate(100), cohort, genes=["A"])
    >>> table[["gene", "median_low", "median_high"]]
      gene  median_low  median_high
    0    A        15.0          5.0
    """
    writer = Writer(data, "tl.survival", key_added)
    if not 0 < quantile <= 0.5:
        raise ValueError(f"`quantile` must be above 0 and at most 0.5; got {quantile}.")
    names = pooled(gene_lists(data, genes, modality, n_top))
    with writer:
        find = partial(find_features, var=other_names(data, names, modality))
        patients = read_cohort(cohort, names, find, expression=expression, time_key=time_key, event_key=event_key)
        values = patients.expression
        low, high = values <= values.quantile(quantile), values > values.quantile(1 - quantile)
        tested = values.columns[low.any() & high.any()]
        if tested.empty:
            raise ValueError(f"The genes {examples(values.columns)} have no patient above the cut, so none is tested.")
        if len(tested) < len(names):
            left = names.difference(tested)
            logger.warning(
                "Leaving out %d genes that the cohort lacks or cannot be cut on: %s.", len(left), examples(left)
            )

        sides = {"low": low[tested].to_numpy(), "high": high[tested].to_numpy()}
        tests = pd.DataFrame(
            log_rank(patients.time, patients.event, *pair) for pair in zip(sides["high"].T, sides["low"].T)
        )
        curves = {
            (gene, level): kaplan_meier(patients.time[side[:, i]], patients.event[side[:, i]])
            for i, gene in enumerate(tested)
            for level, side in sides.items()
        }
        table = pd.DataFrame(
            {"gene": tested}
            | {f"n_{level}": side.sum(axis=0) for level, side in sides.items()}
            | {f"median_{level}": [median_time(curves[gene, level]) for gene in tested] for level in sides}
            | dict(tests)
            | {"pvalue_adj": false_discovery_control(tests["pvalue"])}
        ).sort_values(["pvalue", "gene"], ignore_index=True)
        steps = pd.DataFrame(list(curves), columns=["gene", "level"], dtype="category")
        steps = steps.loc[steps.index.repeat([len(curve["time"]) for curve in curves.values()])].reset_index(drop=True)
        for name in curves[tested[0], "low"]:
            steps[name] = np.concatenate([curve[name] for curve in curves.values()])
        params = {"n_top": n_top, "quantile": quantile, "time_key": patients.time_name, "n_patients": len(values)}
        writer.result(params, table=table, curves=steps)
    return table
