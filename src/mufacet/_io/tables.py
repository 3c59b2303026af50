"""Users' delimited text files."""

import csv
import gzip
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
import pandas as pd

File = str | PathLike[str]
Table: TypeAlias = File | pd.DataFrame

# cBioPortal also writes any words in square brackets, such as "[Not Applicable]".
_BLANKS = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-", "--", "'--", "unknown", "not reported"]
# Punctuation, and the "hg38.knownGene." that UCSC puts before the columns of joined tables.
_DECORATION = re.compile(r"^#?[a-z][a-zA-Z]+\d+\.\w+\.|[\W_]")
_CHUNK_ENTRIES = 2_000_000
# A header is looked for among this many lines, and by this many characters of each.
_HEAD_LINES = 100
_HEAD_CHARACTERS = 10_000


@contextmanager
def open_text(file: File) -> Iterator[IO[str]]:
    """Open plain, gzipped or zipped UTF-8 text, with or without a byte-order mark."""
    path = Path(file).expanduser()
    opener = {".gz": gzip.open, ".bgz": gzip.open, ".zip": _open_zipped}.get(path.suffix.lower(), open)
    try:
        with opener(path, "rt", encoding="utf-8-sig") as text:  # type: ignore[operator]
            yield text
    except (UnicodeDecodeError, gzip.BadGzipFile, zipfile.BadZipFile, EOFError) as error:
        raise ValueError(
            f"{path.name} cannot be read as UTF-8 text ({error}). Save it as UTF-8 text, named .gz or .zip only if "
            "it is compressed so."
        ) from None


@contextmanager
def _open_zipped(path: Path, _mode: str, encoding: str) -> Iterator[IO[str]]:
    with zipfile.ZipFile(path) as archive:
        files = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(files) != 1:
            raise ValueError(f"{path.name} holds {len(files)} files {examples(files)}. Unzip it, and pass one of them.")
        with zipfile.Path(archive, files[0]).open(encoding=encoding) as text:
            yield text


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


def fields_of(line: str, sep: str | None = None) -> list[str]:
    """Split one line, by default at its own :func:`separator`."""
    fields = next(csv.reader([line.strip(" \n")], delimiter=sep or separator(line), skipinitialspace=True))
    return [field.strip() for field in fields]


def first_lines(file: File) -> dict[int, str]:
    """Give a file's first lines that are not blank, by their numbers."""
    with open_text(file) as text:
        lines = ((i, line) for i, line in enumerate(text, start=1) if not is_blank(line) and not line.startswith("##"))
        return dict(islice(lines, _HEAD_LINES))


def find_header(lines: dict[int, str], expected: Iterable[str]) -> int:
    """Give the number of the line that names most of the expected columns; titles and comments may come before it."""
    # A name with no letter, such as a patient's number, could as well be a value.
    wanted = {name for name in map(simplified, expected) if name.strip("0123456789")}

    def merit(number: int) -> tuple[int, bool, bool]:
        names = [simplified(name) for name in fields_of(lines[number][:_HEAD_CHARACTERS])]
        # A row of values may begin with an expected name, such as a gene's.
        n_found = len(wanted.intersection(names)) if wanted.intersection(names[1:]) else 0
        has_columns = any(names[1:]) and separator(lines[number]) != " "
        return n_found, not lines[number].lstrip('"').startswith("#"), has_columns

    return max(lines, key=merit, default=0)


def read_table(
    table: Table, *, text: Iterable[str] = (), values: Iterable[str] = (), only: bool = False
) -> pd.DataFrame:
    """Read a table whose header has some of the columns ``text`` and ``values``; with ``only``, no others.

    A file's first column and the ``text`` columns are read as they are written. The index holds its line numbers.
    """
    if isinstance(table, pd.DataFrame):
        return table.rename(columns=str)
    literal = {simplified(name) for name in text}
    expected = literal | {simplified(name) for name in values}
    lines = first_lines(table)
    if not lines:
        raise ValueError(f"{Path(table).name} is empty.")
    first = find_header(lines, expected)
    names = fields_of(lines[first])
    # R writes row names with no heading, which moves each column on by one.
    as_text = {0, *(i + shift for i, name in enumerate(names) if simplified(name) in literal for shift in (0, 1))}
    # One spare column tells such row names from a trailing separator.
    columns = range(len(names) + 1)
    with open_text(table) as stream:
        for _ in range(first):
            stream.readline()
        try:
            chunks = pd.read_csv(
                stream,
                sep=separator(lines[first]),
                names=columns,
                dtype=dict.fromkeys(as_text, object),
                keep_default_na=False,
                na_values={i: [""] if i in as_text else ["", "NA", "NaN"] for i in columns},
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
                chunksize=max(1000, _CHUNK_ENTRIES // len(columns)),
            )
            rows = pd.concat([_named(chunk, names, expected if only else None) for chunk in chunks])
        except pd.errors.ParserError as error:
            raise ValueError(
                f"The rows of {Path(table).name} do not fit the header {examples(names)} in line {first} "
                f"({str(error).strip()}). Each column needs a name, and a value that holds the separator needs quotes."
            ) from None
    rows.index += first + 1
    rows.attrs["header"] = examples(names, 12)
    return rows


def header(table: pd.DataFrame) -> str:
    """Show a table's header as the user wrote it, for an error message."""
    return table.attrs.get("header") or examples(table.columns, 12)


def _named(rows: pd.DataFrame, names: list[str], kept: set[str] | None) -> pd.DataFrame:
    if not isinstance(rows.index, pd.RangeIndex):
        raise pd.errors.ParserError("they have more fields")
    rows = rows.dropna(how="all")
    if rows[len(names)].isna().all():
        rows = rows.iloc[:, :-1]
    elif rows[len(names)].isna().mean() < 0.5 and rows[0].is_unique:
        names = ["", *names]
    else:
        raise pd.errors.ParserError("some have one field more")
    rows = rows.set_axis(names, axis=1)
    return rows if kept is None else rows.loc[:, [simplified(name) in kept for name in names]]


def simplified(name: str) -> str:
    """Reduce a column's name to its lower-case letters and digits."""
    return _DECORATION.sub("", name).casefold()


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
            f"The table needs a column named {' or '.join(map(repr, names))}, but its header has "
            f"{header(table)}. {fix}".strip()
        )
    return found


def words(values: pd.Series) -> pd.Series:
    """Return values as lower-case text, with the usual spellings of a missing value as NaN."""
    text = values.astype(str).str.strip().str.casefold()
    return text.mask(values.isna() | text.isin(_BLANKS) | text.str.fullmatch(r"\[[a-z ]+\]"))


def refuse(values: pd.Series, wrong: pd.Series | np.ndarray, fix: str) -> None:
    """Raise an error that shows the first wrong value, if there is one."""
    if wrong.any():
        first = int(np.argmax(wrong))
        raise ValueError(f"Row {values.index[first]} of {values.name!r} holds {str(values.iloc[first])!r}. {fix}")


def numbers(values: pd.Series) -> np.ndarray:
    """Return a column as floats, NaN where it is blank."""
    if pd.api.types.is_numeric_dtype(values):
        return values.to_numpy(dtype=np.float64, na_value=np.nan)
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    text = words(pd.Series(distinct))
    parsed = pd.to_numeric(text, errors="coerce").to_numpy(dtype=np.float64, na_value=np.nan)
    refuse(
        values,
        (np.isnan(parsed) & text.notna().to_numpy())[codes],
        "Write plain numbers with a decimal point, or pass a DataFrame read with, say, `decimal=','`.",
    )
    return parsed[codes]


def names_of(values: pd.Series | pd.Index) -> pd.Series:
    """Return names as text, with NaN only where there is none: "NA", "nan" and "null" name genes and patients."""
    codes, distinct = pd.factorize(values)
    names = np.array([*(" ".join(str(name).split()) or np.nan for name in distinct), np.nan], dtype=object)
    return pd.Series(names[codes], getattr(values, "index", None), dtype=object, name=values.name)


def examples(names: Iterable[object], n_shown: int = 4) -> str:
    """Show the first few different names, for an error message."""
    distinct = list(dict.fromkeys(map(str, names)))
    shown = ", ".join(repr(name[:60]) for name in distinct[:n_shown])
    return f"[{shown}{', ...' if len(distinct) > n_shown else ''}]"
