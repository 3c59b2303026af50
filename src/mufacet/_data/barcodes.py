"""Pairing the cells of the modalities by barcode."""

import numpy as np
import pandas as pd

from mufacet._data.sources import Source
from mufacet._runtime.log import listing


def pair_cells(obs_names: pd.Index, sources: list[Source]) -> dict[str, np.ndarray]:
    """Give, for each modality, the row that holds each of the data's cells, or -1."""
    rows = {source.name: _rows_of(obs_names, source) for source in sources}
    _check_connected(rows, sources)
    return rows


def _rows_of(obs_names: pd.Index, source: Source) -> np.ndarray:
    own = source.adata.obs_names
    if own.equals(obs_names):
        return np.arange(len(own))
    repeated = own[own.duplicated()] if not own.is_unique else own.intersection(obs_names[obs_names.duplicated()])
    if len(repeated):
        raise ValueError(
            f"The barcodes {listing(repeated.unique(), 3)} are repeated, and modality {source.name!r} does not list "
            "the cells in the same order as the others, so they cannot be paired. Make the barcodes unique, "
            "for example by adding the sample's name in every modality, and build the MuData again."
        )
    rows = own.get_indexer(obs_names)
    if (rows >= 0).sum() < len(own):
        raise ValueError(
            f"Modality {source.name!r} has cells that the MuData does not list, such as "
            f"{listing(own.difference(obs_names), 3)}. Call `mdata.update()` after changing a modality."
        )
    return rows


def _check_connected(rows: dict[str, np.ndarray], sources: list[Source]) -> None:
    """Two modalities may have no cell in common as long as a third links them."""
    linked, apart = sources[:1], sources[1:]
    covered = rows[sources[0].name] >= 0
    while apart:
        joining = next((i for i, source in enumerate(apart) if (rows[source.name][covered] >= 0).any()), None)
        if joining is None:
            one, other = linked[0], apart[0]
            raise ValueError(
                f"The modalities {one.name!r} and {other.name!r} have no barcode in common: theirs look like "
                f"{one.adata.obs_names[0]!r} and {other.adata.obs_names[0]!r}. Give each cell the same obs_name in "
                "both (check for a prefix or a suffix such as '-1'), or choose one with `modalities=`."
            )
        linked.append(apart.pop(joining))
        covered |= rows[linked[-1].name] >= 0
