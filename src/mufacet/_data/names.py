"""The one way of matching features by name, however a tool or an archive has spelled them."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

# Where Cell Ranger, CELLxGENE and Seurat's converter keep a feature's other names.
ID_COLUMNS = ("gene_ids", "gene_id", "ensembl_id", "feature_id")
SYMBOL_COLUMNS = ("feature_name", "gene_symbols", "gene_symbol", "gene_name", "symbol", "features", "_index")

_ENSEMBL_VERSION = re.compile(r"^(ens[a-z]*\d+)\.\d+$")
_ANTIBODY_SUFFIX = re.compile(r"-(totalseq[abc]|prot|adt)$")
_SEPARATORS = str.maketrans("_:", "--")


def find_features(wanted: Iterable[object], var: pd.DataFrame) -> np.ndarray:
    """Give the position in ``var`` of each name, or -1, by the index or else by a column of symbols or identifiers.

    An exact match comes first. Another spelling counts only if it fits one feature.
    """
    codes, names = pd.factorize(pd.Series(wanted if isinstance(wanted, pd.Series) else list(wanted), dtype=object))
    names = _text(names)
    held = [_text(var.index), *(_text(var[key]) for key in (*SYMBOL_COLUMNS, *ID_COLUMNS) if key in var.columns)]
    positions = np.full(len(names), -1)
    for known in [*held, plain_names(held[0])]:
        positions[positions < 0] = _first_positions(names[positions < 0], known)
    for known in held:
        if (missing := positions < 0).any():
            positions[missing] = _only_positions(loose(names[missing]), loose(plain_names(known)))
    return np.append(positions, -1)[codes]


def pair_features(ours: list[pd.Index | None], theirs: list[pd.Index | None]) -> np.ndarray:
    """Pair two lists of features one to one, by whichever of their kinds of name finds most; the first wins a tie."""
    ours_plain, theirs_plain = ([plain_names(names) for names in side if names is not None] for side in (ours, theirs))
    options = [(wanted, held, _paired(wanted, held)) for wanted in ours_plain for held in theirs_plain]
    if max((positions >= 0).mean() for *_, positions in options) < 1:
        options = [(wanted, held, _with_other_spellings(wanted, held, found)) for wanted, held, found in options]
    return max((positions for *_, positions in options), key=lambda positions: np.count_nonzero(positions >= 0))


def plain_names(names: pd.Index) -> pd.Index:
    """Give names as text, without the ``modality:`` that ``MuData.var_names_make_unique`` puts before them all."""
    names = _text(names)
    prefix, colon, rest = names[0].partition(":") if len(names) else ("", "", "")
    is_prefixed = colon and not re.fullmatch(r"\d+-\d+", rest) and names.str.startswith(prefix + colon).all()
    return names.str.removeprefix(prefix + colon) if is_prefixed else names


def loose(names: pd.Index) -> pd.Index:
    """Drop what tools change: letter case, separators, an identifier's version, and an antibody's suffix."""
    folded = (name.casefold().translate(_SEPARATORS) for name in names)
    return pd.Index([_ANTIBODY_SUFFIX.sub("", _ENSEMBL_VERSION.sub(r"\1", name)) for name in folded], dtype=object)


def names_in(var: pd.DataFrame, columns: tuple[str, ...]) -> pd.Index | None:
    """Give the first of some columns that ``var`` has, as text."""
    return next((_text(var[column]) for column in columns if column in var.columns), None)


def _text(values: Iterable[object]) -> pd.Index:
    return pd.Index([str(value).strip() for value in values], dtype=object)


def _first_positions(wanted: pd.Index, held: pd.Index) -> np.ndarray:
    first = np.flatnonzero(~held.duplicated())
    return np.append(first, -1)[held[first].get_indexer(wanted)]


def _only_positions(wanted: pd.Index, held: pd.Index) -> np.ndarray:
    single = np.flatnonzero(~held.duplicated(keep=False))
    return np.append(single, -1)[held[single].get_indexer(wanted)]


def _with_other_spellings(wanted: pd.Index, held: pd.Index, positions: np.ndarray) -> np.ndarray:
    missing, free = np.flatnonzero(positions < 0), np.setdiff1d(np.arange(len(held)), positions)
    spelled, positions = loose(wanted[missing]), positions.copy()
    found = np.append(free, -1)[_only_positions(spelled, loose(held[free]))]
    # A name that the other side repeats, or that two features share, is not certain.
    is_certain = ~spelled.duplicated(keep=False) & ~wanted.duplicated(keep=False)[missing]
    positions[missing] = np.where(is_certain, found, -1)
    return positions


def _paired(wanted: pd.Index, held: pd.Index) -> np.ndarray:
    if wanted.is_unique and held.is_unique:
        return held.get_indexer(wanted)
    positions = _numbered(held).get_indexer(_numbered(wanted))
    # Features that share a name can be told apart only if all are there and the order has been kept.
    n_wanted, n_held = (names.value_counts().reindex(wanted, fill_value=0).to_numpy() for names in (wanted, held))
    order_kept = (np.diff(positions[(positions >= 0) & (n_wanted == n_held)]) > 0).all()
    return np.where((n_wanted == n_held) & (order_kept | (n_wanted == 1)), positions, -1)


def _numbered(names: pd.Index) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([names, pd.Series(names).groupby(names.to_numpy()).cumcount()])
