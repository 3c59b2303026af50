"""A model's estimates of a modality: the options, the work by blocks of cells, and the table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mufacet._data.chunk import Chunk
from mufacet._data.controls import ISOTYPE
from mufacet._data.covariates import as_strings
from mufacet._data.dataset import Dataset
from mufacet._data.lookup import as_list
from mufacet._data.schema import Schema
from mufacet._embedding.joint import JointSpace
from mufacet._imputation.background import Background
from mufacet._imputation.imputer import Imputer
from mufacet._runtime import limits
from mufacet._runtime.devices import computing, map_blocks, row_blocks
from mufacet._runtime.log import listing, logger

_BACKGROUND_CELLS = 5_000
# A query with this many stained cells shows its own background, which may differ from the training data's.
_MIN_BACKGROUND_CELLS = 200

Batches: TypeAlias = str | int | Sequence[str | int] | None


@dataclass(frozen=True)
class Estimator:
    """Estimates the features of a data set's cells. ``embed`` gives what the decoders read of some of them.

    ``batches`` holds the codes of the batches that all cells are moved to, if any. ``is_query`` marks other cells than
    the training data's.
    """

    imputer: Imputer
    joint: JointSpace
    dataset: Dataset
    embed: Callable[[Chunk], Tensor]
    is_query: bool
    library_size: float | None = None
    batches: tuple[int, ...] = ()
    remove_background: bool = False
    _backgrounds: dict[str, Background] = field(default_factory=dict, init=False)

    @computing()
    def __call__(self, name: str, features: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Give some rows of the data set by some features of a modality."""
        described = self.dataset.schema.features[name]
        features, n_features = described.holders_of(features), len(described.names)
        columns = slice(None) if np.array_equal(features, np.arange(n_features)) else features
        chunk, values = self.dataset.read(rows), np.empty((len(rows), len(features)), np.float32)
        embedding = self.embed(chunk)
        if self.remove_background and name in self.imputer.antibodies:
            self._background(name)

        def fill(block: slice) -> None:
            values[block] = self._estimate(name, chunk.take(block), embedding[block])[:, columns].numpy(force=True)

        list(map_blocks(fill, len(rows), 4 * n_features, embedding.device))
        return values

    def fit_background(self, name: str, background: Background, usual: Tensor | None = None) -> Background:
        """Fit to the stained cells. Without empty droplets, ``usual`` counts stand in for the soup's profile."""
        dataset, stained = self.dataset, np.flatnonzero(self.dataset.modalities[name].panel >= 0)
        cells = dataset.read(stained[:: -(-len(stained) // _BACKGROUND_CELLS)])
        counts = self.imputer.estimate(name, self.joint, cells, self.embed(cells))
        isotypes = counts.new_zeros(counts.shape[1], dtype=torch.bool)
        isotypes[dataset.schema.features[name].set_aside.get(ISOTYPE, [])] = True
        soup = counts.new_tensor(dataset.ambient[name]) if name in dataset.ambient else usual
        batch = torch.as_tensor(self._batch_of(cells), device=counts.device)
        return background.fit(counts, batch, dataset.n_levels[0] if dataset.schema.batch_key else 1, isotypes, soup)

    def _estimate(self, name: str, cells: Chunk, embedding: Tensor) -> Tensor:
        values = self.imputer.estimate(name, self.joint, cells, embedding, self.batches)
        scale = None
        if self.library_size is not None and cells.counts[name].kind != "atac":
            scale = self.library_size / values.sum(1, keepdim=True).clamp_min(1e-30)
        if self.remove_background and name in self.imputer.antibodies:
            values = self._without_background(name, cells, embedding, values)
        return values if scale is None else values.mul_(scale)

    def _without_background(self, name: str, cells: Chunk, embedding: Tensor, values: Tensor) -> Tensor:
        background = self._background(name)
        if not self.batches:
            return background(values, torch.as_tensor(self._batch_of(cells), device=values.device))
        total = torch.zeros_like(values)
        for batch in self.batches:
            moved = self.imputer.estimate(name, self.joint, cells, embedding, [batch])
            total += background(moved, moved.new_full((len(cells),), batch, dtype=torch.long))
        return total / len(self.batches)

    def _background(self, name: str) -> Background:
        if name not in self._backgrounds:
            stored = self.imputer.backgrounds[self.imputer.antibodies.index(name)]
            n_stained = np.count_nonzero(self.dataset.modalities[name].panel >= 0)
            if not len(stored.levels):
                # Models of format 1 hold none.
                if not n_stained:
                    raise ValueError(f"This model holds no background, and no cell has {name!r}. Train it again.")
                stored = self.fit_background(name, Background())
            elif self.is_query and not self.batches and n_stained >= _MIN_BACKGROUND_CELLS:
                stored = self.fit_background(name, Background(), stored.levels[-1].exp())
            self._backgrounds[name] = stored
        return self._backgrounds[name]

    def _batch_of(self, cells: Chunk) -> np.ndarray:
        return cells.groups[:, 0] if self.dataset.schema.batch_key else np.zeros(len(cells), np.int64)


def batch_codes(transform_batch: Batches, schema: Schema, imputer: Imputer) -> tuple[int, ...]:
    """Find the training data's batches that the user has named."""
    if transform_batch is None:
        return ()
    if schema.batch_key is None:
        raise ValueError("transform_batch needs a model that was trained with batch_key. Leave it out, or train one.")
    levels = schema.design.levels[schema.batch_key]
    wanted = list(transform_batch) if pd.api.types.is_list_like(transform_batch) else [transform_batch]  # type: ignore[arg-type]
    names = list(as_strings(pd.Series(wanted, dtype=object)))
    if not names or not set(names) <= set(levels):
        raise ValueError(f"transform_batch={transform_batch!r} must name training batches: {listing(levels)}.")
    codes = tuple(levels.index(name) for name in names)
    if small := [levels[code] for code in codes if not imputer.basis.has_term(code, len(schema.design.scales))]:
        logger.warning("The batches %s are too small for an effect of their own, and count as average.", listing(small))
    return codes


def check_estimates(
    dataset: Dataset, modalities: list[str], library_size: float | None, remove_background: bool
) -> None:
    """Refuse options that cannot apply to any of some modalities."""
    if remove_background and not any(dataset.kinds[name] == "adt" and dataset.is_counts[name] for name in modalities):
        raise ValueError(f"remove_background applies to antibody counts, not to {listing(modalities)}. Leave it out.")
    if library_size is None:
        return
    if not 0 < library_size < math.inf:
        raise ValueError(f"library_size must be a positive number, not {library_size!r}.")
    if normalized := [name for name in modalities if not dataset.is_counts[name]]:
        raise ValueError(
            f"library_size scales counts, but the model was trained on normalised values of {listing(normalized)}, "
            "and estimates them on that scale. Leave out library_size, or ask only for modalities of counts."
        )
    if all(dataset.kinds[name] == "atac" for name in modalities):
        raise ValueError("library_size scales RNA and protein counts; ATAC is given as probabilities. Leave it out.")


def table_columns(dataset: Dataset, modality: str, features: str | Sequence[str] | None) -> np.ndarray:
    """Give the positions of some features, or of all, if a table of them fits in memory."""
    names, wanted = dataset.var_names[modality], as_list(features)
    columns = np.arange(len(names)) if features is None else dataset.schema.features[modality].find(wanted)
    if unknown := [feature for feature, column in zip(wanted, columns, strict=False) if column < 0]:
        raise KeyError(f"The model's {modality!r} has no features {listing(unknown)}. It has {listing(names)}.")
    limits.require_memory(
        4 * len(dataset.user_names) * len(columns),
        f"A table of {len(dataset.user_names):,} cells by {len(columns):,} features",
        "Choose some with `features=`, or use tl.impute, whose layer is computed on demand.",
    )
    return columns


def estimate_table(dataset: Dataset, names: pd.Index, compute_rows: Callable[[np.ndarray], np.ndarray]) -> pd.DataFrame:
    """Tabulate the user's cells by the features ``names``, given a function of rows of the data set."""
    table, order = np.zeros((len(dataset.user_names), len(names)), np.float32), dataset.storage_order
    # A narrow table still reads all the features of its cells.
    for block in row_blocks(dataset.n_cells, max(len(names), 1024)):
        table[dataset.user_rows[order[block]]] = compute_rows(order[block])
    return pd.DataFrame(table, index=dataset.user_names, columns=names, copy=False)
