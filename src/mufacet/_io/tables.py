"""Users' delimited text files, and names matched across them."""

import csv
import gzip
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TextIO, TypeAlias

import numpy as np
import pandas as pd

File = str | PathLike[str]
Table: TypeAlias = File | pd.DataFrame

_BLANKS = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-", "--", "[not available]"]
_CHUNK_ENTRIES = 2_000_000


@contextmanager
def open_text(file: File) -> Iterator[TextIO]:
    """Open plain or gzipped UTF-8 text, with or without a byte-order mark."""
    path = Path(file).expanduser()
    opener = gzip.open if path.suffix.lower() in (".gz", ".bgz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as text:
            yield text
    except (UnicodeDecodeError, gzip.BadGzipFile, EOFError) as error:
        raise ValueError(
            f"{path.name} cannot be read as UTF-8 text ({error}). Save it as UTF-8, named .gz only if it is gzipped."
        ) from None


def separator(line: str) -> str:
    """Find what separates a line's fields: a tab, else the commoner of semicolon, comma and bar, else a space."""
    unquoted = re.sub(r'"[^"]*"', "", line)
    if "\t" in unquoted:
        return "\t"
    commonest = max(";,|", key=unquoted.count)
    return commonest if commonest in unquoted else " "


def is_blank(line: str) -> bool:
    """Tell whether a line holds nothing but separators."""
    return not line.strip(' \t\n;,|"')


def read_table(table: Table, keep: Callable[[str], bool] = lambda name: True) -> pd.DataFrame:
    """Read a table whose first line is its header; of a file, only the columns whose names pass ``keep``.

    A file's first column stays text, since it often holds identifiers, and the index holds its line numbers.
    """
    if isinstance(table, pd.DataFrame):
        return table.rename(columns=str)
    with open_text(table) as text:
        lines = enumerate(iter(text.readline, ""), start=1)
        first, line = next(((i, x) for i, x in lines if not is_blank(x) and not x.startswith("##")), (0, ""))
        sep = separator(line)
        names = [name.strip() for name in next(csv.reader([line.strip(" \n")], delimiter=sep, skipinitialspace=True))]
        try:
            chunks = pd.read_csv(
                text,
                sep=sep,
                # One spare column tells R's unnamed row names from a trailing separator.
                names=range(len(names) + 1),
                dtype={0: str},
                keep_default_na=False,
                na_values=["", "NA"],
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
                chunksize=max(1000, _CHUNK_ENTRIES // (len(names) + 1)),
            )
            rows = pd.concat([_named(chunk, names, keep) for chunk in chunks])
        except pd.errors.ParserError as error:
            raise ValueError(
                f"The rows of {Path(table).name} do not fit its header {examples(names)} ({str(error).strip()}). "
                "The header must be the first line, and a value that holds the separator needs quotes."
            ) from None
    rows.index += first + 1
    rows.attrs["header"] = examples(names, 12)
    return rows


def header(table: pd.DataFrame) -> str:
    """Show a table's header as the user wrote it, for an error message."""
    return table.attrs.get("header") or examples(table.columns, 12)


def _named(rows: pd.DataFrame, names: list[str], keep: Callable[[str], bool]) -> pd.DataFrame:
    if not isinstance(rows.index, pd.RangeIndex):
        raise pd.errors.ParserError("they have more fields")
    rows = rows.dropna(how="all")
    if rows[len(names)].isna().all():
        rows = rows.iloc[:, :-1]
    elif rows[len(names)].isna().mean() < 0.5 and rows[0].is_unique:
        names = ["", *names]
    else:
        raise pd.errors.ParserError("some have one field more")
    return rows.set_axis(names, axis=1).loc[:, [keep(name) for name in names]]


def simplified(name: str) -> str:
    """Reduce a column's name to its lower-case letters and digits."""
    return re.sub(r"[\W_]", "", name).casefold()


def find_column(table: pd.DataFrame, names: Iterable[str]) -> pd.Series | None:
    """Return the column with the first of these names that the table has, whatever its case and punctuation."""
    columns = np.array([simplified(column) for column in table.columns], dtype=object)
    for name in names:
        found = np.flatnonzero(table.columns == name)
        found = found if len(found) else np.flatnonzero(columns == simplified(name))
        if len(found) > 1:
            raise ValueError(f"The table has {len(found)} columns named {name!r}. Keep one of them.")
        if len(found):
            return table.iloc[:, found[0]]
    return None


def column(table: pd.DataFrame, names: Sequence[str], fix: str = "") -> pd.Series:
    """Return what :func:`find_column` finds, or raise an error that shows the header."""
    found = find_column(table, names)
    if found is None:
        raise ValueError(
            f"The table needs a column named {' or '.join(map(repr, names))}, but its header, which must be the "
            f"first line, has {header(table)}. {fix}".strip()
        )
    return found


def words(values: pd.Series) -> pd.Series:
    """Return values as lower-case text, with the usual spellings of a missing value as NaN."""
    text = values.astype(str).str.strip().str.casefold()
    return text.mask(values.isna() | text.isin(_BLANKS))


def refuse(values: pd.Series, wrong: pd.Series | np.ndarray, fix: str) -> None:
    """Raise an error that shows the first wrong value, if there is one."""
    if wrong.any():
        first = int(np.argmax(wrong))
        raise ValueError(f"Row {values.index[first]} of {values.name!r} holds {str(values.iloc[first])!r}. {fix}")


def numbers(values: pd.Series) -> np.ndarray:
    """Return a column as floats, NaN where it is blank."""
    if not pd.api.types.is_numeric_dtype(values):
        text = words(values)
        parsed = pd.to_numeric(text, errors="coerce")
        refuse(
            values,
            parsed.isna() & text.notna(),
            "Write plain numbers with a decimal point, or pass a DataFrame read with, say, `decimal=','`.",
        )
        values = parsed
    return values.to_numpy(dtype=np.float64, na_value=np.nan)


def match_names(names: Iterable[object], known: Iterable[object]) -> np.ndarray:
    """Find each name's first position in ``known``, or -1. Case is ignored unless it tells two known names apart."""
    exact: dict[str, int] = {}
    for position, name in enumerate(known):
        exact.setdefault(str(name).strip(), position)
    folded: dict[str, int] = {}
    for text, position in exact.items():
        folded[text.casefold()] = -1 if text.casefold() in folded else position
    codes, distinct = pd.factorize(pd.Series(names if isinstance(names, pd.Series) else list(names), dtype=object))
    texts = (str(name).strip() for name in distinct)
    return np.array([*(exact.get(text, folded.get(text.casefold(), -1)) for text in texts), -1])[codes]


def examples(names: Iterable[object], n_shown: int = 4) -> str:
    """Show the first few different names, for an error message."""
    distinct = list(dict.fromkeys(map(str, names)))
    shown = ", ".join(repr(name[:60]) for name in distinct[:n_shown])
    return f"[{shown}{', ...' if len(distinct) > n_shown else ''}]"
