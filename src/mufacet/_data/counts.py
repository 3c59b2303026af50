"""Finding a modality's counts among ``X``, its layers and ``raw``."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NoReturn, TypeAlias

import numpy as np
from anndata import AnnData
from scipy.sparse import csr_matrix

from mufacet._data.kinds import resolve_name
from mufacet._data.sources import Source
from mufacet._data.values import LARGEST_LOGARITHM, Values, classify
from mufacet._io.matrices import RAW, X
from mufacet._runtime.log import listing, logger

Layer: TypeAlias = str | Mapping[str, str | None] | None
Wanted: TypeAlias = Literal["counts", "normalised", "either"]

# Parts of the counts, and estimates of them, are used only when named.
_NEVER_GUESSED = re.compile(r"spliced|ambiguous|nascent|mature|imputed|denoised|velocity", re.IGNORECASE)
_PROBE_CELLS = 256
_PROBE_VALUES = 200_000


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


def find_counts(source: Source, slot: str | None, wanted: Wanted) -> Source:
    """Point a source at the matrix to model: the one named, or else the counts, wherever they are."""
    first = _inspect(source, slot or X, wanted)
    if slot is not None:
        if first is None:
            lack = "lacks some of its features" if slot == RAW else "is empty"
            raise ValueError(f"{slot[1:]} of modality {source.name!r} {lack}. Name another matrix with `layer=`.")
        return _accept_named(first, wanted)
    if first is not None and first.values is Values.WHOLE and wanted != "normalised":
        binarized = "counts" in _layer_names(source.adata) and (_probe(first).data == 1).all()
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
            found = _only_one(matching)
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


def check_same_scale(source: Source, logged: bool | None) -> None:
    """Refuse a query that is clearly logged where the training data clearly was not, or the reverse."""
    if logged is None or source.logged in (None, logged):
        return
    trained, held, fix = (
        ("log-normalised values", "values that were not logged", "Apply sc.pp.log1p, as for the training data")
        if logged
        else ("values that were not logged", "log-normalised values", "Normalise the counts without sc.pp.log1p")
    )
    raise ValueError(
        f"The model was trained on {trained}, but {source.place} of modality {source.name!r} holds {held}. "
        f"{fix}, or name a matrix of such values with `layer=`."
    )


def _accept_named(source: Source, wanted: Wanted) -> Source:
    if wanted == "counts" and source.values is Values.DOUBTFUL:
        logger.warning("Modality %r: %s looks normalised, but is taken as counts.", source.name, source.place)
        return replace(source, values=Values.FRACTIONAL)
    if wanted == "normalised" and source.values is Values.WHOLE:
        need = "values normalised as the model's training data was"
    elif source.values is Values.NEGATIVE or (wanted == "counts" and not source.values.are_counts):
        need = "raw counts"
    else:
        return source
    raise ValueError(
        f"{source.place} of modality {source.name!r} holds {source.values.value}. Pass `layer=` a matrix of {need}."
    )


def _only_one(matching: list[Source]) -> Source:
    """Prefer X to the layers and those to raw; layers that differ cannot be told apart."""
    first = matching[0]
    layers = [found for found in matching if found.slot not in (X, RAW)]
    if first.slot != X and any(_differ(_probe(first), _probe(found)) for found in layers[1:]):
        raise ValueError(
            f"Several layers of modality {first.name!r} could be the counts: "
            f"{listing(found.slot for found in layers)}. Choose one, as in layer={{{first.name!r}: {first.slot!r}}}."
        )
    return first


def _differ(one: csr_matrix, other: csr_matrix) -> bool:
    shared = min(one.shape[0], other.shape[0])
    return bool(np.nan_to_num((one[:shared] - other[:shared]).data).any())


def _inspect(source: Source, slot: str, wanted: Wanted) -> Source | None:
    """Judge one of a source's matrices by a few cells, unless it is empty or lacks features."""
    source = replace(source, slot=slot)
    if slot == RAW and (source.adata.raw is None or (source.stored_columns < 0).any()):
        return None
    if source.reader.fetch() is None:
        return None
    probe = _probe(source)
    values, largest = classify(probe), np.nanmax(probe.data, initial=0)
    if slot == X and values is Values.FRACTIONAL and "log1p" in source.adata.uns and largest <= LARGEST_LOGARITHM:
        values = Values.LOGGED
    elif values is Values.FRACTIONAL and wanted == "either":
        # Where normalised values will do, only what ambient correction could have left passes for counts.
        no_zeros = probe.nnz > 0.99 * np.prod(probe.shape)
        values = Values.DOUBTFUL if source.kind == "other" or (no_zeros and source.kind != "adt") else values
    if values is Values.DEPTH_NORMALIZED or largest > LARGEST_LOGARITHM:
        return replace(source, values=values, logged=False)
    # Small fractions are nearly their own log1p, so they pass for either.
    return replace(source, values=values, logged=True if values is Values.LOGGED and largest > 1 else None)


def _probe(source: Source) -> csr_matrix:
    """Read a bounded number of cells from all over the matrix, such that any prefix is spread out too."""
    reader = source.reader
    if reader.by_column:
        reader.require_resident(source.name, "is stored by column (CSC)")
    n_cells = min(reader.n_rows, _PROBE_CELLS)
    run = 1 if reader.seekable else 32
    starts = np.random.default_rng(0).choice(-(-reader.n_rows // run), -(-n_cells // run), replace=False)
    rows = (starts[:, None] * run + np.arange(run)).ravel()
    probe = reader.read(rows[rows < reader.n_rows])
    return probe[: max(32, int(np.searchsorted(probe.indptr, _PROBE_VALUES)))]


def _layer_names(adata: AnnData) -> list[str]:
    # anndata 0.13 lists X as the layer None.
    return sorted(name for name in adata.layers if name is not None)


def _no_layer(key: str, sources: list[Source]) -> NoReturn:
    held = "; ".join(f"{source.name!r} has {listing(_layer_names(source.adata))}" for source in sources)
    raise ValueError(f"There is no layer {key!r}. Of layers, {held}. Leave `layer` out to have the counts found.")
