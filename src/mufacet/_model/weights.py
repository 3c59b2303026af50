"""Weights that users give by modality."""

from collections.abc import Mapping

from mufacet._checks import check_weight
from mufacet._data.dataset import Dataset
from mufacet._runtime.log import listing


def by_modality(name: str, value: float | Mapping[str, float], dataset: Dataset) -> dict[str, float]:
    """Give a weight for each of a data set's modalities, from one number or from a mapping that names them all."""
    given = (
        {dataset.resolve(key): x for key, x in value.items()}
        if isinstance(value, Mapping)
        else dict.fromkeys(dataset.kinds, value)
    )
    if missing := [modality for modality in dataset.kinds if modality not in given]:
        raise ValueError(f"{name} has no value for {listing(missing)}. Give one for each of {listing(dataset.kinds)}.")
    for weight in given.values():
        check_weight(name, weight)
    return {modality: float(given[modality]) for modality in dataset.kinds}


def modality_shares(weights: Mapping[str, float] | None, dataset: Dataset) -> dict[str, float] | None:
    """Check the user's ``modality_weights``, if there are any, and give them under the data set's names."""
    if weights is None:
        return None
    shares = by_modality("modality_weights", weights, dataset)
    if not any(shares.values()):
        raise ValueError("modality_weights are all zero. At least one modality needs a positive weight.")
    return shares
