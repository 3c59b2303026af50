"""Remembering a call to ``setup_mudata`` until a model is built, without writing to the user's object."""

import weakref
from typing import Any

from mufacet._data.dataset import Dataset
from mufacet._data.lookup import Data

# Keyed by identity, because the objects are not hashable. An entry goes when its object does.
_SETUPS: dict[tuple[str, int], tuple[dict[str, Any], Dataset | None]] = {}


def remember_setup(model_name: str, data: Data, arguments: dict[str, Any], dataset: Dataset) -> None:
    """Keep the arguments, and the data set that checking them produced."""
    key = model_name, id(data)
    if key not in _SETUPS:
        weakref.finalize(data, _SETUPS.pop, key, None)
    _SETUPS[key] = arguments, dataset


def claim_setup(model_name: str, data: Data) -> tuple[dict[str, Any], Dataset | None]:
    """Give the arguments, and hand over the data set if it is unclaimed and still fits the object."""
    key = model_name, id(data)
    if key not in _SETUPS:
        raise ValueError(f"This object has not been set up. Call {model_name}.setup_mudata on it first, not on a copy.")
    arguments, dataset = _SETUPS[key]
    _SETUPS[key] = arguments, None
    return dict(arguments), dataset if dataset is not None and dataset.describes(data) else None
