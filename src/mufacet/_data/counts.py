"""Finding a modality's counts among ``X``, its layers and ``raw``."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NoReturn, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_matrix

from mufacet._data.kinds import resolve_name
from mufacet._data.sources import Source
from mufacet._data.values import LARGEST_LOGARITHM, Values, classify
from mufacet._io.matrices import RAW, RowReader, X
from mufacet._runtime.log import listing, logger

Layer: TypeAlias = str | Mapping[str, str | None] | None
Wanted: TypeAlias = Literal["counts", "normalised", "either"]

# Parts of the counts, and estimates of them, are used only when named.
_NEVER_GUESSED = re.compile(r"spliced|ambiguous|nascent|mature|imputed|denoised|velocity", re.IGNORECASE)
_PROBE_CELLS = 256
_PROBE_VALUES = 200_000


@dataclass(frozen=True)
class Found:
    """A candidate matrix, with the few cells by which it was judged."""

    slot: str
    reader: RowReader
    values: Values
    probe: csr_matrix

    @property
    def place(self) -> str:
        """The matrix as a message names it."""
        return {X: "X", RAW: "raw"}.get(self.slot, f"layers[{self.slot!r}]")

    @property
    def logged(self) -> bool | None:
        """Whether normalised values are logarithms, or ``None`` where that is not evident."""
        largest = np.nanmax(self.probe.data, initial=0)
        if self.values is Values.DEPTH_NORMALIZED or largest > LARGEST_LOGARITHM:
            return False
        # Small fractions are nearly their own log1p, so they pass for either.
        return True if self.values is Values.LOGGED and largest > 1 else None


def slots_named(sources: list[Source], layer: Layer) -> dict[str, str | None]:
    """Give the slot that ``layer`` names for each modality, or ``None`` where it is to be found."""
    slots: dict[str, str | None] = {source.name: None for source in sources}
    if isinstance(layer, Mapping):
        by_name = {source.name: source for source in sources}
        for name, key in layer.items():
            found = resolve_name(name, {source.name: source.kind for source in sources})
            if found is None:
                raise ValueError(f"`layer` names the modality {name!r}, which is not among {listing(by_name)}.")
            if key is not None:
                slots[found] = slot_of(by_name[found].adata, key) or _no_layer(key, [by_name[found]])
    elif layer is not None:
        slots = {source.name: slot_of(source.adata, layer) for source in sources}
        if not any(slots.values()):
            _no_layer(layer, sources)
    return slots


def slot_of(adata: AnnData, key: str) -> str | None:
    """Read a name as that of a layer or, failing that, as ``"X"`` or ``"raw"``."""
    if key in _layer_names(adata):
        return key
    return X if key in ("X", X) else RAW if key in ("raw", RAW) and adata.raw is not None else None


def find_counts(source: Source, slot: str | None, wanted: Wanted) -> Found:
    """Choose the matrix to model: the one named, or else the counts, wherever they are."""
    first = _inspect(source, slot or X, wanted)
    if slot is not None:
        if first is None:
            lack = "lacks some of its features" if slot == RAW else "is empty"
            raise ValueError(f"{slot[1:]} of modality {source.name!r} {lack}. Name another matrix with `layer=`.")
        return _accept_named(source, first, wanted)
    if first is not None and first.values is Values.WHOLE and wanted != "normalised":
        binarized = (first.probe.data == 1).all() and "counts" in _layer_names(source.adata)
        original = _inspect(source, "counts", wanted) if binarized else None
        return original if original is not None and original.values is Values.WHOLE else first

    slots = [name for name in _layer_names(source.adata) if not _NEVER_GUESSED.search(name)]
    inspected = [first, *(_inspect(source, name, wanted) for name in [*slots, RAW])]
    candidates = [found for found in inspected if found is not None]
    counts = [{Values.WHOLE}, {Values.FRACTIONAL}]
    normalized = [{Values.LOGGED, Values.DEPTH_NORMALIZED, Values.DOUBTFUL}]
    preferences = {"counts": counts, "either": counts + normalized, "normalised": normalized + counts[1:]}[wanted]
    for acceptable in preferences:
        matching = [found for found in candidates if found.values in acceptable]
        if matching:
            found = _only_one(source, matching)
            if found.slot != X:
                logger.info("Modality %r: using the %s in %s.", source.name, found.values.value, found.place)
            return found

    held = "; ".join(f"{found.place} holds {found.values.value}" for found in candidates) or "X is empty"
    need = {"counts": "raw counts", "either": "counts or non-negative values", "normalised": "normalised values"}
    fix = (
        "The model was trained on normalised values: normalise these in the same way."
        if wanted == "normalised"
        else "Put the raw counts in X or in layers['counts'], or name the matrix that holds them with `layer=`."
    )
    raise ValueError(f"Found no {need[wanted]} in modality {source.name!r}: {held}. {fix}")


def check_same_scale(source: Source, found: Found, logged: bool | None) -> None:
    """Refuse a query that is clearly logged where the training data clearly was not, or the reverse."""
    if logged is None or found.logged in (None, logged):
        return
    trained, held, fix = (
        ("log-normalised values", "values that were not logged", "Apply sc.pp.log1p, as for the training data")
        if logged
        else ("values that were not logged", "log-normalised values", "Normalise the counts without sc.pp.log1p")
    )
    raise ValueError(
        f"The model was trained on {trained}, but {found.place} of modality {source.name!r} holds {held}. "
        f"{fix}, or name a matrix of such values with `layer=`."
    )


def _accept_named(source: Source, found: Found, wanted: Wanted) -> Found:
    if wanted == "counts" and found.values is Values.DOUBTFUL:
        logger.warning("Modality %r: %s looks normalised, but is taken as counts.", source.name, found.place)
        return Found(found.slot, found.reader, Values.FRACTIONAL, found.probe)
    if wanted == "normalised" and found.values is Values.WHOLE:
        need = "values normalised as the model's training data was"
    elif found.values is Values.NEGATIVE or (wanted == "counts" and not found.values.are_counts):
        need = "raw counts"
    else:
        return found
    raise ValueError(
        f"{found.place} of modality {source.name!r} holds {found.values.value}. Pass `layer=` a matrix of {need}."
    )


def _only_one(source: Source, matching: list[Found]) -> Found:
    """Prefer X to the layers and those to raw; layers that differ cannot be told apart."""
    first = matching[0]
    layers = [found for found in matching if found.slot not in (X, RAW)]
    if first.slot != X and any(_differ(first.probe, found.probe) for found in layers[1:]):
        raise ValueError(
            f"Several layers of modality {source.name!r} could be the counts: "
            f"{listing(found.slot for found in layers)}. Choose one, as in layer={{{source.name!r}: {first.slot!r}}}."
        )
    return first


def _differ(one: csr_matrix, other: csr_matrix) -> bool:
    shared = min(one.shape[0], other.shape[0])
    return bool(np.nan_to_num((one[:shared] - other[:shared]).data).any())


def _inspect(source: Source, slot: str, wanted: Wanted) -> Found | None:
    adata = source.adata
    columns = _raw_columns(source) if slot == RAW else source.columns
    if columns is None:
        return None
    reader = RowReader.of(adata, slot, columns)
    if reader.fetch() is None:
        return None
    probe = _probe(source, reader)
    values = classify(probe)
    if slot == X and values is Values.FRACTIONAL and "log1p" in adata.uns and probe.data.max() <= LARGEST_LOGARITHM:
        values = Values.LOGGED
    elif values is Values.FRACTIONAL and wanted == "either":
        # Where normalised values will do, only what ambient correction could have left passes for counts.
        no_zeros = probe.nnz > 0.99 * np.prod(probe.shape)
        values = Values.DOUBTFUL if source.kind == "other" or (no_zeros and source.kind != "adt") else values
    return Found(slot, reader, values, probe)


def _probe(source: Source, reader: RowReader) -> csr_matrix:
    """Read a bounded number of cells from all over the matrix, such that any prefix is spread out too."""
    if reader.by_column:
        reader.require_resident(source.name, "is stored by column (CSC)")
    n_cells = min(reader.n_rows, _PROBE_CELLS)
    run = 1 if reader.seekable else 32
    starts = np.random.default_rng(0).choice(-(-reader.n_rows // run), -(-n_cells // run), replace=False)
    rows = (starts[:, None] * run + np.arange(run)).ravel()
    probe = reader.read(rows[rows < reader.n_rows])
    return probe[: max(32, int(np.searchsorted(probe.indptr, _PROBE_VALUES)))]


def _raw_columns(source: Source) -> np.ndarray | None:
    """Find the modality's features in ``raw``, which keeps those that were filtered out later."""
    if source.adata.raw is None:
        return None
    names = pd.Index(source.adata.raw.var_names)
    if names.equals(source.adata.var_names):
        return source.columns
    unique = np.flatnonzero(~names.duplicated(keep=False))
    positions = names[unique].get_indexer(source.var.index)
    return unique[positions] if (positions >= 0).all() else None


def _layer_names(adata: AnnData) -> list[str]:
    # anndata 0.13 lists X as the layer None.
    return sorted(name for name in adata.layers if name is not None)


def _no_layer(key: str, sources: list[Source]) -> NoReturn:
    held = "; ".join(f"{source.name!r} has {listing(_layer_names(source.adata))}" for source in sources)
    raise ValueError(f"There is no layer {key!r}. Of layers, {held}. Leave `layer` out to have the counts found.")
