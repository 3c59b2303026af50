"""A bulk cohort: each patient's follow-up and expression."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mufacet._io.tables import Table, column, examples, match_names, numbers, read_table, refuse, simplified, words
from mufacet._runtime.log import logger

_TIMES = ["time", "os_time", "os_months", "os_days", "survival_time", "duration"]
_EVENTS = ["event", "os_status", "os_event", "os", "vital_status", "status"]
_MIN_NAMES = 10
_HAPPENED = ["1", "1.0", "true", "yes", "dead", "died", "deceased", "event"]
_CENSORED = ["0", "0.0", "false", "no", "alive", "living", "censored"]


@dataclass(frozen=True)
class Cohort:
    """The patients whose follow-up is known, and their expression (NaN if unknown) of the genes that were found."""

    time: np.ndarray
    event: np.ndarray
    expression: pd.DataFrame
    time_name: str


def read_cohort(
    table: Table, genes: pd.Index, *, expression: Table | None, time_key: str | None, event_key: str | None
) -> Cohort:
    """Read a table with one row a patient; genes are its columns, or those of a second table."""
    patients = read_table(table)
    times = column(patients, [time_key] if time_key else _TIMES, "Name it with `time_key=`.")
    events = column(patients, [event_key] if event_key else _EVENTS, "Name it with `event_key=`.")
    _check_one_endpoint(str(times.name), str(events.name), n_named=bool(time_key) + bool(event_key))
    time = numbers(times)
    refuse(times, (time < 0) | np.isinf(time), "Follow-up times must be finite and not negative.")
    # cBioPortal writes "1:DECEASED".
    outcome = words(events).str.replace(r"^([01]):.*", r"\1", regex=True)
    refuse(events, outcome.notna() & ~outcome.isin(_HAPPENED + _CENSORED), "Write 1 for an event and 0 for censoring.")

    if expression is None:
        values = _gene_columns(patients, genes)
        names = _identified(patients).index
        # A first column of numbers, or of a few words such as a status, does not name patients.
        if not pd.api.types.is_numeric_dtype(names) and names.nunique() >= max(len(names) / 2, _MIN_NAMES):
            _check_once(names)
    else:
        values = _joined(_identified(patients).index, _identified(read_table(expression)), genes)
    known = ~np.isnan(time) & outcome.notna().to_numpy() & values.notna().any(axis=1).to_numpy()
    event = outcome.isin(_HAPPENED).to_numpy()
    if not event[known].any():
        raise ValueError(f"No patient with a time and expression has an event in {events.name!r}; 1 marks an event.")
    if not known.all():
        logger.warning("Leaving out %d of %d patients who lack a time, event or expression.", sum(~known), len(known))
    return Cohort(time[known], event[known], values[known], str(times.name))


def _check_one_endpoint(time: str, event: str, *, n_named: int) -> None:
    """Refuse to complete a named column, perhaps of progression, with a usual one, which is most often of death."""
    usual = {simplified(name) for name in _TIMES + _EVENTS}
    names = {simplified(time), simplified(event)}
    if n_named == 1 and not names <= usual and not names & {"time", "event"}:
        raise ValueError(
            f"The times in {time!r} and the events in {event!r} may be of different endpoints. "
            "Name both columns, with `time_key=` and `event_key=`."
        )


def _gene_columns(table: pd.DataFrame, genes: pd.Index) -> pd.DataFrame:
    gene_of = match_names(table.columns, genes)
    if (gene_of < 0).all():
        raise ValueError(
            f"None of the genes {examples(genes)} is among the cohort's {examples(table.columns, 8)}. "
            "Use the same kind of identifier; expression in a table of its own goes in `expression=`."
        )
    found = np.flatnonzero(gene_of >= 0)
    found = found[np.argsort(gene_of[found])]
    names = genes[gene_of[found]]
    if names.has_duplicates:
        raise ValueError(f"The cohort has these genes twice: {examples(names[names.duplicated()])}. Keep one of each.")
    return pd.DataFrame({name: numbers(table.iloc[:, i]) for name, i in zip(names, found, strict=True)})


def _check_once(patients: pd.Index) -> None:
    named = patients.dropna()
    if named.has_duplicates:
        raise ValueError(f"These patients occur twice: {examples(named[named.duplicated()])}. Keep one of each.")


def _identified(table: pd.DataFrame) -> pd.DataFrame:
    """Index a table by its first column, unless it has an index of names already."""
    if pd.api.types.is_integer_dtype(table.index) and table.index.name is None:
        return table.iloc[:, 1:].set_axis(table.iloc[:, 0])
    return table


def _joined(patients: pd.Index, expression: pd.DataFrame, genes: pd.Index) -> pd.DataFrame:
    """Return the genes' values in the order of the patients, who may be the rows or the columns of ``expression``."""
    if (match_names(patients, expression.columns) >= 0).sum() > (match_names(patients, expression.index) >= 0).sum():
        wanted = match_names(expression.index, genes) >= 0
        expression = (expression[wanted] if wanted.any() else expression.head()).T
    rows = match_names(patients, expression.index)
    if (rows < 0).all():
        raise ValueError(
            f"No patient of the cohort {examples(patients)} is among the expression table's rows "
            f"{examples(expression.index)} or columns {examples(expression.columns)}. Both need the patients' "
            "names in their first column or header."
        )
    _check_once(patients)
    _check_once(expression.index)
    return _gene_columns(expression, genes).reindex(rows)
