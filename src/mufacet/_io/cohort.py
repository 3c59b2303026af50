"""A bulk cohort: each patient's follow-up and expression."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mufacet._io.patients import one_a_patient, pair_samples
from mufacet._io.tables import (
    Table,
    column,
    examples,
    find_column,
    names_of,
    numbers,
    read_table,
    refuse,
    simplified,
    words,
)
from mufacet._runtime.log import logger

_TIMES = ["time", "os_time", "os_months", "os_days", "Overall Survival (Months)", "survival_time", "duration"]
_EVENTS = ["event", "os_status", "Overall Survival Status", "os_event", "os", "vital_status", "status"]
_PATIENTS = ["patient_id", "patient", "bcr_patient_barcode", "case_id", "subject_id"]
_SAMPLES = ["sample_id", "sample"]
_SAMPLE_TYPES = ["sample_type", "tissue_type"]
_GENES = ["hugo_symbol", "entrez_gene_id", "gene", "gene_name", "gene_id", "symbol", "description"]
_MIN_NAMES = 10
_HAPPENED = ["1", "1.0", "true", "yes", "dead", "died", "deceased", "event"]
_CENSORED = ["0", "0.0", "false", "no", "alive", "living", "censored"]

Finder = Callable[[Iterable[object]], np.ndarray]


@dataclass(frozen=True)
class Cohort:
    """The patients whose follow-up is known, and their expression (NaN if unknown) of the genes that were found."""

    time: np.ndarray
    event: np.ndarray
    expression: pd.DataFrame
    time_name: str


def read_cohort(
    table: Table,
    genes: pd.Index,
    find: Finder,
    *,
    expression: Table | None,
    time_key: str | None,
    event_key: str | None,
) -> Cohort:
    """Read a table with one row a patient or sample; genes are its columns, or those of a second table.

    ``find`` gives the position among ``genes`` of each of some names, or -1.
    """
    time_keys, event_keys = [time_key] if time_key else _TIMES, [event_key] if event_key else _EVENTS
    cohort = read_table(table, text=[*_PATIENTS, *_SAMPLES], values=[*time_keys, *event_keys, *genes])
    times = column(cohort, time_keys, "Name it with `time_key=`.")
    events = column(cohort, event_keys, "Name it with `event_key=`.")
    _check_one_endpoint(str(times.name), str(events.name), n_named=bool(time_key) + bool(event_key))
    time = numbers(times)
    refuse(times, (time < 0) | np.isinf(time), "Follow-up times must be finite and not negative.")
    # cBioPortal writes "1:DECEASED".
    outcome = words(events).str.replace(r"^([01]):.*", r"\1", regex=True)
    refuse(events, outcome.notna() & ~outcome.isin(_HAPPENED + _CENSORED), "Write 1 for an event and 0 for censoring.")

    names = _name_columns(cohort, [_PATIENTS, _SAMPLES])
    if expression is None:
        rows, values = np.arange(len(cohort)), _gene_columns(cohort, genes, find)
        # A first column of numbers, or of a few words such as a status, does not name patients.
        if len(names) == 1 and (_is_numeric(names[0]) or names[0].nunique() < max(len(cohort) / 2, _MIN_NAMES)):
            names = [pd.Series(rows)]
        samples = names
    else:
        rows, own_names, values = _joined(names, expression, genes, find)
        samples = [own_names, *(each.iloc[rows] for each in names)]
    known = np.flatnonzero(~np.isnan(time[rows]) & outcome.notna().to_numpy()[rows] & values.notna().any(axis=1))
    event = outcome.isin(_HAPPENED).to_numpy()
    if not event[rows[known]].any():
        raise ValueError(f"No patient with a time and expression has an event in {events.name!r}; 1 marks an event.")
    if n_lacking := len(cohort) - len(np.unique(rows[known])):
        logger.warning("Leaving out %d of %d rows that lack a time, event or expression.", n_lacking, len(cohort))
    types = find_column(cohort, _SAMPLE_TYPES)
    patients, types = names[0].iloc[rows[known]], None if types is None else types.iloc[rows[known]]
    kept = known[one_a_patient(patients, [each.iloc[known] for each in samples], types)]
    return Cohort(time[rows[kept]], event[rows[kept]], values.iloc[kept], str(times.name))


def _check_one_endpoint(time: str, event: str, *, n_named: int) -> None:
    """Refuse to complete a named column, perhaps of progression, with a usual one, which is most often of death."""
    usual = {simplified(name) for name in _TIMES + _EVENTS}
    names = {simplified(time), simplified(event)}
    if n_named == 1 and not names <= usual and not names & {"time", "event"}:
        raise ValueError(
            f"The times in {time!r} and the events in {event!r} may be of different endpoints. "
            "Name both columns, with `time_key=` and `event_key=`."
        )


def _is_numeric(values: pd.Series) -> bool:
    return bool(pd.to_numeric(words(values).dropna(), errors="coerce").notna().all())


def _name_columns(table: pd.DataFrame, usual: list[list[str]]) -> list[pd.Series]:
    """List the columns that may name the rows: those with usual names, and last the index of names or first column."""
    has_names = not pd.api.types.is_integer_dtype(table.index) or table.index.name is not None
    found = [values for names in usual if (values := find_column(table, names)) is not None]
    return [names_of(values) for values in (*found, table.index if has_names else table.iloc[:, 0])]


def _gene_columns(table: pd.DataFrame, genes: pd.Index, find: Finder) -> pd.DataFrame:
    gene_of = pd.Series(find(table.columns))
    found = gene_of[gene_of >= 0].sort_values()
    if found.empty:
        raise ValueError(
            f"None of the genes {examples(genes)} is among the cohort's {examples(table.columns, 8)}. "
            "Use the same kind of identifier; expression in a table of its own goes in `expression=`."
        )
    repeated = found.duplicated(keep=False)
    twice = f"The cohort has these genes twice: {examples(genes[found[repeated]])}. Keep one of each."
    if repeated.all():
        raise ValueError(twice)
    if repeated.any():
        logger.warning("%s They are left out.", twice)
    return pd.DataFrame({genes[gene]: numbers(table.iloc[:, i]) for i, gene in found[~repeated].items()})


def _joined(
    names: list[pd.Series], expression: Table, genes: pd.Index, find: Finder
) -> tuple[np.ndarray, pd.Series, pd.DataFrame]:
    """Give the cohort's row, the name and the genes' values of each sample, which is a row or column of a table."""
    known = pd.concat(names).dropna().unique()
    table = read_table(expression, text=[*_PATIENTS, *_SAMPLES, *_GENES], values=[*genes, *known, *(known + "-01")])
    candidates = [*_name_columns(table, [_SAMPLES, _PATIENTS]), table.columns.to_series()]
    options = [(pair_samples(names, samples), samples) for samples in candidates]
    pairs, samples = max(options, key=lambda option: option[0]["row"].nunique())
    if pairs.empty:
        raise ValueError(
            f"No patient of the cohort {examples(names[0])} is among the expression table's rows "
            f"{examples(candidates[0])} or columns {examples(table.columns)}. Both need the patients' names in "
            "their first column or header."
        )
    if samples is candidates[-1]:
        gene_names = _name_columns(table, [[name] for name in _GENES])
        labels = max(gene_names, key=lambda each: len(set(find(each)) - {-1}))
        found = np.flatnonzero(find(labels) >= 0)
        # With no gene found, the first few go into the error.
        wanted = found if len(found) else np.arange(len(table))[:8]
        table = table.iloc[wanted].set_axis(labels.iloc[wanted]).T
    values = _gene_columns(table.iloc[pairs["sample"]], genes, find)
    return pairs["row"].to_numpy(), samples.iloc[pairs["sample"]], values
