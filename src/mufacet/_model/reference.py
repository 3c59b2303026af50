"""Labelled cells of a reference, which vote on the labels of new cells."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from mufacet import _keys
from mufacet._data.covariates import as_strings
from mufacet._data.dataset import Dataset, stratified_rows
from mufacet._data.lookup import Data, get_embedding, obs_column
from mufacet._linalg.neighbors import NeighborIndex, neighbor_vote
from mufacet._results.stored import facet_columns, facet_keys
from mufacet._runtime import limits
from mufacet._runtime.devices import row_blocks
from mufacet._runtime.log import logger

N_NEIGHBORS = 15
# An embedding is recognised by this many cells, to within this share of their spread: devices and solvers round.
_CHECKED_CELLS = 256
_TOLERANCE = 0.05

# Gives the embedding of a data set at some ascending rows.
Embed = Callable[[Dataset, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Voters:
    """A bounded sample of embedded cells with their ``codes`` into ``categories``.

    For a facet, ``projection`` is the affine map from the embedding to its subspace, where the vote is held.
    """

    points: np.ndarray
    codes: np.ndarray
    categories: list[str]
    projection: np.ndarray | None = None

    def project(self, points: np.ndarray) -> np.ndarray:
        """Give cells' coordinates in the space of the vote."""
        return points if self.projection is None else points @ self.projection[:-1] + self.projection[-1]

    def vote(self, embedding: np.ndarray, n_neighbors: int = N_NEIGHBORS) -> tuple[np.ndarray, np.ndarray]:
        """Give each cell's winning code and its share of the vote."""
        query, voters = torch.tensor(self.project(embedding)), torch.tensor(self.project(self.points))
        codes, k = torch.tensor(self.codes, dtype=torch.int64), min(n_neighbors, len(voters))
        search = NeighborIndex(voters)
        winners = [
            neighbor_vote(query[rows], search, codes, k).max(dim=1)
            for rows in row_blocks(len(query), len(self.categories) + k)
        ]
        return torch.cat([w.indices for w in winners]).numpy(), torch.cat([w.values for w in winners]).clamp(
            max=1
        ).numpy()


@dataclass(frozen=True)
class Reference:
    """The voters for each ``obs`` column, and the columns that make up each set of facets."""

    voters: dict[str, Voters] = field(default_factory=dict)
    facets: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def gather(cls, data: Data, dataset: Dataset, embed: Embed, labels: list[str], use_rep: str | None) -> Self:
        """Sample voters for some annotations, and for the facets found in ``use_rep`` if ``embed`` gave that."""
        facets = {key: facet_columns(data, key) for key in (facet_keys(data, use_rep) if use_rep else [])}
        if use_rep and facets and not holds_embedding(data, use_rep, dataset, embed):
            logger.warning("obsm[%r] is not this model's embedding, so the facets found there are left out.", use_rep)
            facets = {}
        of_facets = [column for columns in facets.values() for column in columns]
        values = {column: _annotation(data, dataset, column) for column in dict.fromkeys([*of_facets, *labels])}
        if not values:
            return cls()
        rows = {column: _voter_rows(labeled.codes) for column, labeled in values.items()}
        needed = np.unique(np.concatenate(list(rows.values())))
        embedding = embed(dataset, needed)
        voters = {}
        for column, labeled in values.items():
            points, projection = embedding[np.searchsorted(needed, rows[column])], None
            if column in of_facets and _keys.embedding(column) in data.obsm:
                subspace = get_embedding(data, _keys.embedding(column))[dataset.user_rows[rows[column]]]
                projection = _affine_map(points, subspace)
            codes = labeled.codes[rows[column]].astype(np.int32)
            voters[column] = Voters(points, codes, list(labeled.categories), projection)
        return cls(voters, facets)

    @property
    def facet_columns(self) -> list[str]:
        """The columns of all sets of facets."""
        return [column for columns in self.facets.values() for column in columns]

    def updated(self, newer: Self) -> Self:
        """Add newer voters; a newer set of facets replaces the one of the same key whole."""
        replaced = {column for key in newer.facets for column in self.facets.get(key, [])}
        kept = {column: voters for column, voters in self.voters.items() if column not in replaced}
        return type(self)(kept | newer.voters, self.facets | newer.facets)

    def only(self, labels: list[str]) -> Self:
        """Keep the facets and some annotations."""
        return type(self)({column: self.voters[column] for column in [*self.facet_columns, *labels]}, self.facets)

    def transfer(
        self, column: str, dataset: Dataset, embedding: np.ndarray, n_neighbors: int = N_NEIGHBORS
    ) -> tuple[pd.Categorical, np.ndarray]:
        """Give the label of each of the user's cells and the confidence in it."""
        voters = self.voters[column]
        codes, confidence = voters.vote(embedding, n_neighbors)
        # Cells with no counts fall in cluster "0", as in any clustering, but get no annotation.
        codes = dataset.to_user_order(codes, fill=0 if column in self.facet_columns else -1)
        labels = pd.Categorical.from_codes(codes, pd.Index(voters.categories, dtype=object))
        return labels, dataset.to_user_order(confidence)

    def to_saved(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Give the saved form: a description and its arrays."""
        arrays = {
            f"{number}.{name}": array
            for number, voters in enumerate(self.voters.values())
            for name in ("points", "codes", "projection")
            if (array := getattr(voters, name)) is not None
        }
        columns = [{"name": column, "categories": voters.categories} for column, voters in self.voters.items()]
        return {"columns": columns, "facets": self.facets}, arrays

    @classmethod
    def from_saved(cls, saved: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        """Rebuild from the saved form."""
        voters = {
            column["name"]: Voters(
                arrays[f"{i}.points"], arrays[f"{i}.codes"], column["categories"], arrays.get(f"{i}.projection")
            )
            for i, column in enumerate(saved["columns"])
        }
        return cls(voters, saved["facets"])


def holds_embedding(data: Data, key: str, dataset: Dataset, embed: Embed) -> bool:
    """Tell whether ``obsm[key]`` is what ``embed`` gives, since a later model may have written to the same key."""
    if key not in data.obsm:
        return False
    rows = np.arange(0, dataset.n_cells, -(-dataset.n_cells // _CHECKED_CELLS))
    stored, own = get_embedding(data, key)[dataset.user_rows[rows]], embed(dataset, rows)
    spread = np.linalg.norm(own - own.mean(axis=0))
    return stored.shape == own.shape and bool(np.linalg.norm(stored - own) <= _TOLERANCE * spread)


def _annotation(data: Data, dataset: Dataset, column: str) -> pd.Categorical:
    values = obs_column(data, column).iloc[dataset.user_rows]
    if values.isna().all():
        raise ValueError(f"obs[{column!r}] has no labels in the reference. Choose another column.")
    quantity = pd.api.types.is_float_dtype(values) and (values.dropna() % 1 != 0).any()
    if quantity or values.nunique() > limits.MAX_LEVELS:
        raise ValueError(
            f"obs[{column!r}] has {values.nunique():,} different values of type {values.dtype}. Only categories, "
            f"at most {limits.MAX_LEVELS:,} of them, can be transferred. Bin a quantity with pandas.cut first."
        )
    labeled = as_strings(values)
    if isinstance(values.dtype, pd.CategoricalDtype):
        # The reference's order of categories gives a query's plots the same colours.
        in_order = dict.fromkeys(as_strings(pd.Series(values.cat.categories)))
        return labeled.set_categories(pd.Index(list(in_order), dtype=object))
    return labeled


def _voter_rows(codes: np.ndarray) -> np.ndarray:
    labeled = np.flatnonzero(codes >= 0)
    return labeled[stratified_rows([codes[labeled].astype(np.int64)], limits.REFERENCE_CELLS, seed=0)]


def _affine_map(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    center = points.mean(axis=0, dtype=np.float64)
    weights = np.linalg.lstsq(points - center, targets - targets.mean(axis=0), rcond=1e-5)[0]
    return np.vstack([weights, targets.mean(axis=0) - center @ weights]).astype(np.float32)
