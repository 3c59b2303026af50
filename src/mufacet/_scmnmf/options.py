"""The settings of a model and of its training, checked before any work is done."""

from dataclasses import dataclass

from mufacet._checks import check_count, check_weight
from mufacet._cluster.clustering import check_n_clusters
from mufacet._data.dataset import Dataset
from mufacet._embedding.pca import N_COMPONENTS
from mufacet._runtime import limits

# The most dense arrays with a row a factor or cluster that are alive at once, counted generously.
N_COPIES = 12
DEFAULT_N_FACTORS = 25
MAX_RESTARTS = 1_000


def check_rank(n_factors: int, n_cells: int, n_features: int) -> None:
    """Refuse more factors than a matrix of this shape can have."""
    if n_cells < 2:
        raise ValueError(f"A factorisation needs at least 2 cells with counts, and there is only {n_cells}.")
    if n_factors > (most := min(n_cells, n_features)):
        raise ValueError(
            f"n_factors={n_factors} is above the rank that the data allows: {n_cells:,} cells and {n_features:,} "
            f"usable features have at most {most:,} factors. Use n_factors={most} or fewer."
        )


@dataclass(frozen=True)
class ObjectiveOptions:
    """What is fitted. :class:`~mufacet.SCMNMF` describes each field; mappings list every modality, in order."""

    n_clusters: int | None
    n_factors: int | None
    modality_weights: dict[str, float] | None
    loading_sparsity: dict[str, float]
    score_sparsity: float
    cluster_weight: float
    graph_weight: float
    n_neighbors: int
    random_state: int

    def __post_init__(self) -> None:
        if self.n_factors is not None:
            check_count("n_factors", self.n_factors)
        check_count("n_neighbors", self.n_neighbors)
        check_count("random_state", self.random_state, 0)
        for name in ("score_sparsity", "cluster_weight", "graph_weight"):
            check_weight(name, getattr(self, name))

    def rank(self, n_cells: int, n_features: int, n_components: int = 0) -> int:
        """Give the number of factors for a matrix of this shape, whose richest modality has ``n_components``."""
        usual = n_components if n_components > max(N_COMPONENTS.values()) else DEFAULT_N_FACTORS
        n_factors = self.n_factors or min(usual, n_cells, n_features)
        check_rank(n_factors, n_cells, n_features)
        return n_factors

    def check_fits(self, dataset: Dataset, n_held: int) -> None:
        """Refuse a model that the data set, with ``n_held`` of its cells in memory, or this machine cannot carry."""
        n_features = sum(map(len, dataset.var_names.values()))
        n_factors = self.rank(n_held, n_features)
        check_n_clusters(self.n_clusters, n_held)
        width = n_factors + (self.n_clusters or 0)
        limits.require_memory(
            4 * width * (N_COPIES * (n_held + n_features + width) + 3 * dataset.n_cells),
            f"Fitting {n_factors:,} factors to {dataset.n_cells:,} cells and {n_features:,} features",
            "Lower n_factors, n_clusters or sample_size.",
        )


@dataclass(frozen=True)
class SolverOptions:
    """How it is fitted. :meth:`mufacet.SCMNMF.train` describes each field."""

    max_iter: int
    tol: float
    n_restarts: int
    sample_size: int
    n_passes: int

    def __post_init__(self) -> None:
        check_count("max_iter", self.max_iter)
        check_count("n_restarts", self.n_restarts, 1, MAX_RESTARTS)
        check_count("sample_size", self.sample_size, 2)
        check_count("n_passes", self.n_passes, 0)
        check_weight("tol", self.tol)
