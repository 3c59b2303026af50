"""Weights that users give by modality."""

from collections.abc import Mapping

from .._core.checks import check_weight
from .log import listing
from .study import Study


def by_modality(name: str, value: float | Mapping[str, float], study: Study) -> dict[str, float]:
    """Give a weight for each of a study's modalities, from one number or from a mapping that names them all."""
    given = (
        {study.resolve(key): x for key, x in value.items()}
        if isinstance(value, Mapping)
        else dict.fromkeys(study.kinds, value)
    )
    if missing := [modality for modality in study.kinds if modality not in given]:
        raise ValueError(f"{name} has no value for {listing(missing)}. Give one for each of {listing(study.kinds)}.")
    for weight in given.values():
        check_weight(name, weight)
    return {modality: float(given[modality]) for modality in study.kinds}


def modality_shares(weights: Mapping[str, float] | None, study: Study) -> dict[str, float] | None:
    """Check the user's ``modality_weights``, if there are any, and give them under the study's names."""
    if weights is None:
        return None
    shares = by_modality("modality_weights", weights, study)
    if not any(shares.values()):
        raise ValueError("modality_weights are all zero. At least one modality needs a positive weight.")
    return shares
