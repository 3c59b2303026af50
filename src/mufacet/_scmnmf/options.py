"""The settings of a model and of its training, checked before any work is done."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real

from mufacet._data import limits
from mufacet._data.log import listing
from mufacet._data.study import Study

# The most dense arrays with a row a factor or cluster that are alive at once, counted generously.
N_COPIES = 12


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but an integer of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")


def check_weight(name: str, value: object) -> None:
    """Refuse anything but a finite number that is not negative."""
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number that is not negative, not {value!r}.")


def check_rank(n_factors: int, n_cells: int, n_features: int) -> None:
    """Refuse more factors than a matrix of this shape can have."""
    if n_factors > (most := min(n_cells, n_features)):
        raise ValueError(
            f"n_factors={n_factors} is above the rank that the data allows: {n_cells:,} cells and {n_features:,} "
            f"usable features have at most {most:,} factors. Use n_factors={most} or fewer."
        )


@dataclass(frozen=True)
class Options:
    """What is fitted. :class:`~mufacet.SCMNMF` describes each field; mappings list every modality, in order."""

    n_clusters: int | None
    n_factors: int
    modality_weights: Mapping[str, float] | None
    loading_sparsity: Mapping[str, float]
    score_sparsity: float
    cluster_weight: float
    graph_weight: float
    n_neighbors: int
    random_state: int

    def __post_init__(self) -> None:
        if self.n_clusters is not None:
            check_count("n_clusters", self.n_clusters)
        check_count("n_factors", self.n_factors)
        check_count("n_neighbors", self.n_neighbors)
        check_count("random_state", self.random_state, 0)
        for name in ("score_sparsity", "cluster_weight", "graph_weight"):
            check_weight(name, getattr(self, name))
        if self.modality_weights is not None and not any(self.modality_weights.values()):
            raise ValueError("modality_weights are all zero. At least one modality needs a positive weight.")

    def check_fits(self, study: Study, n_held: int) -> None:
        """Refuse a model that the study, with ``n_held`` of its cells in memory, or this machine cannot carry."""
        n_features = sum(map(len, study.var_names.values()))
        check_rank(self.n_factors, n_held, n_features)
        if (self.n_clusters or 2) > n_held:
            raise ValueError(f"n_clusters={self.n_clusters} needs more than the {n_held:,} cells that are fitted.")
        width = self.n_factors + (self.n_clusters or 0)
        limits.require_memory(
            4 * width * (N_COPIES * (n_held + n_features + width) + 3 * study.n_cells),
            f"Fitting {self.n_factors:,} factors to {study.n_cells:,} cells and {n_features:,} features",
            "Lower n_factors, n_clusters or sample_size.",
        )


@dataclass(frozen=True)
class Schedule:
    """How it is fitted. :meth:`mufacet.SCMNMF.train` describes each field."""

    max_iter: int
    tol: float
    n_restarts: int
    sample_size: int
    n_passes: int
    progress_bar: bool

    def __post_init__(self) -> None:
        check_count("max_iter", self.max_iter)
        check_count("n_restarts", self.n_restarts)
        check_count("sample_size", self.sample_size, 2)
        check_count("n_passes", self.n_passes, 0)
        check_weight("tol", self.tol)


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
