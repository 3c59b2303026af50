"""Labelled cells of a reference, which vote on the labels of new cells."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch

from mufacet import _keys
from mufacet._data.covariates import as_strings
from mufacet._data.dataset import Dataset, stratified_rows
from mufacet._data.lookup import Data, get_embedding, obs_column
from mufacet._linalg.neighbors import NeighborIndex, neighbor_vote
from mufacet._mapping.atlas import Atlas
from mufacet._mapping.classifier import Examples
from mufacet._results.stored import facet_columns, facet_keys
from mufacet._runtime import limits
from mufacet._runtime.devices import row_blocks
from mufacet._runtime.log import logger

if TYPE_CHECKING:
    from mufacet._model.transfer import Source

N_NEIGHBORS = 15
# An embedding is recognised by this many cells, to within this share of their spread: devices and solvers round.
_CHECKED_CELLS = 256
_TOLERANCE = 0.05
# A column with labels for fewer of the cells than this may leave whole types out.
_FULLY_LABELED = 0.999
_EXAMPLES = ("encodings", "codes", "sizes")


@dataclass(frozen=True)
class Voters:
    """A bounded sample of embedded cells with their ``codes`` into ``categories``.

    For a facet, ``projection`` is the affine map from the embedding to its subspace, where the vote is held.
    ``atlas`` says what is known, if the labelled cells are not simply the model's training data. ``examples`` train
    the classifier; a model that was saved by 0.1 has none.
    """

    points: np.ndarray
    codes: np.ndarray
    categories: list[str]
    projection: np.ndarray | None = None
    atlas: Atlas | None = None
    examples: Examples | None = None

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
    """The voters for each ``obs`` column, and the columns that make up each set of facets.

    ``atlas`` and the examples of the ``clusters`` sum up the training data, whatever its columns.
    """

    voters: dict[str, Voters] = field(default_factory=dict)
    facets: dict[str, list[str]] = field(default_factory=dict)
    atlas: Atlas | None = None
    clusters: Examples | None = None

    def gathered(self, data: Data, source: "Source", labels: list[str], use_rep: str | None) -> Self:
        """Add voters for some annotations, and for the facets found in ``use_rep`` if that is the source's embedding.

        ``use_rep`` is ``None`` for cells other than the training data. A newer set of facets replaces its key's whole.
        """
        dataset = source.dataset
        facets = {key: facet_columns(data, key) for key in (facet_keys(data, use_rep) if use_rep else [])}
        if use_rep and facets and not holds_embedding(data, use_rep, source):
            logger.warning("obsm[%r] is not this model's embedding, so the facets found there are left out.", use_rep)
            facets = {}
        of_facets = [column for columns in facets.values() for column in columns]
        values = {column: _annotation(data, dataset, column) for column in dict.fromkeys([*of_facets, *labels])}
        if not values:
            return self
        rows = {column: _voter_rows(labeled.codes) for column, labeled in values.items()}
        needed = np.unique(np.concatenate(list(rows.values())))
        embedding = source.embed(needed)
        replaced = {column for key in facets for column in self.facets.get(key, [])}
        voters = {column: kept for column, kept in self.voters.items() if column not in replaced}
        for column, labeled in values.items():
            points, projection = embedding[np.searchsorted(needed, rows[column])], None
            if column in of_facets and _keys.embedding(column) in data.obsm:
                subspace = get_embedding(data, _keys.embedding(column))[dataset.user_rows[rows[column]]]
                projection = _affine_map(points, subspace)
            codes = labeled.codes[rows[column]].astype(np.int32)
            atlas, examples, n_labels = None, None, len(labeled.categories)
            if self.atlas is not None:
                examples = source.examples(rows[column], codes, n_labels)
                is_part = use_rep is None or (labeled.codes >= 0).sum() < _FULLY_LABELED * source.model.dataset.n_cells
                if is_part and column not in of_facets:
                    atlas = source.atlas(rows[column], points, n_labels)
            voters[column] = Voters(points, codes, list(labeled.categories), projection, atlas, examples)
        return replace(self, voters=voters, facets=self.facets | facets)

    @property
    def facet_columns(self) -> list[str]:
        """The columns of all sets of facets."""
        return [column for columns in self.facets.values() for column in columns]

    def only(self, labels: list[str]) -> Self:
        """Keep the facets and some annotations."""
        return replace(self, voters={column: self.voters[column] for column in [*self.facet_columns, *labels]})

    def to_saved(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Give the saved form: a description and its arrays."""
        arrays = _saved_parts("model", self.atlas, self.clusters)
        for number, voters in enumerate(self.voters.values()):
            own = {name: getattr(voters, name) for name in ("points", "codes", "projection")}
            arrays |= {f"{number}.{name}": array for name, array in own.items() if array is not None}
            arrays |= _saved_parts(str(number), voters.atlas, voters.examples)
        columns = [{"name": column, "categories": voters.categories} for column, voters in self.voters.items()]
        return {"columns": columns, "facets": self.facets}, arrays

    @classmethod
    def from_saved(cls, saved: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        """Rebuild from the saved form."""
        voters = {
            column["name"]: Voters(
                arrays[f"{i}.points"],
                arrays[f"{i}.codes"],
                column["categories"],
                arrays.get(f"{i}.projection"),
                *_loaded_parts(str(i), arrays),
            )
            for i, column in enumerate(saved["columns"])
        }
        return cls(voters, saved["facets"], *_loaded_parts("model", arrays))


def _saved_parts(prefix: str, atlas: Atlas | None, examples: Examples | None) -> dict[str, np.ndarray]:
    arrays = {} if atlas is None else atlas.to_saved(f"{prefix}.atlas")
    return arrays | {f"{prefix}.examples.{name}": getattr(examples, name) for name in _EXAMPLES if examples}


def _loaded_parts(prefix: str, arrays: dict[str, np.ndarray]) -> tuple[Atlas | None, Examples | None]:
    names = [f"{prefix}.examples.{name}" for name in _EXAMPLES]
    examples = Examples(*(arrays[name] for name in names)) if names[0] in arrays else None
    return Atlas.from_saved(arrays, f"{prefix}.atlas"), examples


def holds_embedding(data: Data, key: str, source: "Source") -> bool:
    """Tell whether ``obsm[key]`` is the source's embedding, since a later model may have written to the same key."""
    if key not in data.obsm:
        return False
    dataset = source.dataset
    rows = np.arange(0, dataset.n_cells, -(-dataset.n_cells // _CHECKED_CELLS))
    stored, own = get_embedding(data, key)[dataset.user_rows[rows]], source.embed(rows)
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
