"""A data set: the checked and aligned cells that both models read."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from mufacet._data.chunk import Chunk, Counts, Kind
from mufacet._data.lookup import Data
from mufacet._data.modality import Modality, storage_order
from mufacet._data.schema import Schema
from mufacet._io.matrices import BYTES_PER_VALUE, RowReader
from mufacet._runtime import limits
from mufacet._runtime.devices import HOST
from mufacet._runtime.threads import MAX_READERS, read_ahead

# A shuffled chunk from disk is gathered from this many places in the file.
_RUNS_PER_CHUNK = 16
# A sample holds at least this many cells of each small group, room permitting.
_GROUP_FLOOR = 20


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Cells numbered in sorted-barcode order, so that the order of storage cannot change a result.

    Barcodes that are no usable cell are left out. ``user_rows`` gives the position of each of the others among
    ``user_names``, the ``obs_names`` of the user's object. ``ambient`` holds the mean antibody counts of the empty
    droplets, if there were any. ``query_batches`` codes the batches of a query whose model was trained without any.
    ``levels`` names the codes in each column of ``groups``.
    """

    schema: Schema
    modalities: dict[str, Modality]
    groups: np.ndarray
    n_levels: tuple[int, ...]
    covariates: np.ndarray
    user_names: pd.Index
    user_rows: np.ndarray
    levels: dict[str, list[str]]
    ambient: dict[str, np.ndarray] = field(default_factory=dict)
    query_batches: np.ndarray | None = None

    def __repr__(self) -> str:
        features = ", ".join(f"{len(names):,} {name}" for name, names in self.var_names.items())
        return f"Dataset of {self.n_cells:,} cells ({features})"

    @property
    def n_cells(self) -> int:
        """The number of cells."""
        return len(self.user_rows)

    @property
    def obs_names(self) -> pd.Index:
        """The barcodes, in the data set's order."""
        return self.user_names[self.user_rows]

    @property
    def var_names(self) -> dict[str, pd.Index]:
        """The names of each modality's features."""
        return self.schema.var_names

    @property
    def kinds(self) -> dict[str, Kind]:
        """The kind of each modality."""
        return self.schema.kinds

    @property
    def is_counts(self) -> dict[str, bool]:
        """Whether each modality holds counts rather than normalised values."""
        return {name: features.is_counts for name, features in self.schema.features.items()}

    @property
    def present(self) -> list[str]:
        """The modalities that the user's object has; a query may lack some of the model's."""
        return [name for name, part in self.modalities.items() if part.slot is not None]

    @property
    def coverage(self) -> dict[str, float]:
        """The share of the model's features of each modality that the user's object has."""
        return {name: float(np.mean(part.columns >= 0)) for name, part in self.modalities.items()}

    @property
    def has_unseen_levels(self) -> bool:
        """Whether there are batches, or levels of other covariates, that the training data lacked."""
        return self.n_levels != tuple(map(len, self.schema.design.levels.values()))

    @property
    def in_memory(self) -> bool:
        """Whether the data set holds all its values itself."""
        return not self._on_disk

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the barcodes and of a few cells' values, by which a loaded model knows its training data."""
        digest = hashlib.sha256("\n".join(map(str, self.obs_names)).encode())
        for part in self.modalities.values():
            block = part.read(np.arange(min(4, self.n_cells)))
            digest.update(block.data.astype("<f4").tobytes() + block.indices.astype("<i8").tobytes())
        return digest.hexdigest()

    def set_aside(self) -> dict[str, Any]:
        """Describe the barcodes and features that were left out, and the antibodies that a batch is taken to lack."""
        rows = []
        for name, features in self.schema.features.items():
            lacking = features.unmeasured.items() if features.kind == "adt" else ()
            reasons = features.set_aside | {f"not measured in batch {batch}": found for batch, found in lacking}
            rows += [(name, feature, why) for why, found in reasons.items() for feature in features.names[found]]
        table = pd.DataFrame(rows, columns=["modality", "feature", "reason"]) if rows else None
        return {"n_barcodes": len(self.user_names) - self.n_cells, "features": table}

    def resolve(self, modality: str) -> str:
        """Give the data set's name for a modality, which may be asked for by any usual name of its kind."""
        holders = {self.modalities[name].holder: name for name in self.present}
        return self.schema.resolve(modality if modality in self.modalities else holders.get(modality, modality))

    def has_same_cells(self, other: Self) -> bool:
        """Tell whether another data set of the same schema holds these barcodes, values and covariates."""
        arrays = [(self.groups, other.groups), (self.covariates, other.covariates)]
        arrays += [(own.checksums, other.modalities[name].checksums) for name, own in self.modalities.items()]
        return all(np.array_equal(*pair) for pair in arrays) and self.obs_names.equals(other.obs_names)

    def covers(self, names: pd.Index) -> bool:
        """Tell whether barcodes are those of the user's object, or what is left of them after filtering."""
        if names.equals(self.user_names):
            return True
        return names.is_unique and self.user_names.is_unique and bool(names.isin(self.user_names).all())

    def rows_of(self, names: pd.Index) -> np.ndarray:
        """Give the row of each of the barcodes that the data set :meth:`covers`, or -1 for a cell that was left out."""
        if names.equals(self.user_names):
            return self.to_user_order(np.arange(self.n_cells), fill=-1)
        return self.obs_names.get_indexer(names)

    def to_user_order(self, array: np.ndarray, fill: float = 0) -> np.ndarray:
        """Arrange one row a cell as in the user's ``obs_names``; cells that were left out get ``fill``."""
        array = np.asarray(array)
        arranged = np.full((len(self.user_names), *array.shape[1:]), fill, dtype=array.dtype)
        arranged[self.user_rows] = array
        return arranged

    def from_user_order(self, array: np.ndarray) -> np.ndarray:
        """Arrange rows that follow the user's ``obs_names`` in the data set's order."""
        return np.asarray(array)[self.user_rows]

    def subset(self, rows: np.ndarray) -> Self:
        """Keep the cells at some ascending rows."""
        if len(rows) == self.n_cells:
            return self
        return replace(
            self,
            modalities={name: part.take(rows) for name, part in self.modalities.items()},
            groups=self.groups[rows],
            covariates=self.covariates[rows],
            user_rows=self.user_rows[rows],
            query_batches=None if self.query_batches is None else self.query_batches[rows],
        )

    def within(self, data: Data) -> Self:
        """Follow the user's object after it was filtered or reordered in place."""
        if data.obs_names.equals(self.user_names):
            return self
        rows = data.obs_names.get_indexer(self.obs_names) if data.obs_names.is_unique else np.array([-1])
        if (rows < 0).all():
            raise ValueError(
                "The training data's barcodes have changed, so its labels and facets cannot be matched to the model. "
                f"Restore its obs_names, which looked like {self.user_names[0]!r}, and rename a copy instead; or "
                "pass it to tl.transfer_labels as `reference=`; or train again."
            )
        return replace(self.subset(np.flatnonzero(rows >= 0)), user_names=data.obs_names, user_rows=rows[rows >= 0])

    def read(self, rows: np.ndarray) -> Chunk:
        """Read the cells at some rows, in the order given. The matrices must not be modified."""
        rows = np.asarray(rows)
        everything = len(rows) == self.n_cells and np.array_equal(rows, np.arange(self.n_cells))
        counts = {}
        for name, part in self.modalities.items():
            features = self.schema.features[name]
            matrix, panel = part.read(None if everything else rows), part.panel[rows]
            counts[name] = Counts(
                matrix, features.kind, panel, part.panels, features.preferred, not features.is_counts, features.excluded
            )
        return Chunk(rows, counts, self.groups[rows], self.n_levels, self.covariates[rows])

    def cells_holding(self, n_values: int) -> int:
        """Give the number of cells that hold about so many non-zero values."""
        return max(1, int(n_values / self._values_per_cell))

    def sample_size(self, asked: int | None = None) -> int:
        """Give the size of a fit's sample: as asked, or by default what fits in a bounded memory."""
        return asked if asked is not None else min(limits.SAMPLE_CELLS, self.cells_holding(limits.SAMPLE_VALUES))

    def sample_rows(self, size: int, seed: int) -> np.ndarray:
        """Draw at most ``size`` ascending rows, with every batch and modality represented."""
        strata = [*self.groups.T, *(part.panel + 1 for part in self.modalities.values())]
        return np.arange(self.n_cells) if size >= self.n_cells else stratified_rows(strata, size, seed)

    def sample(self, size: int, seed: int, device: torch.device = HOST) -> Chunk:
        """Read the :meth:`sample_rows` for a fit on ``device``."""
        self.require_room(size, device)
        return self.read(self.sample_rows(size, seed))

    def fit_bytes(self, size: int) -> float:
        """Give the most memory that fitting ``size`` of the cells takes. A sample, or a read from disk, is a copy."""
        is_copy = size < self.n_cells or not self.in_memory
        per_cell = self._values_per_cell * (limits.FIT_BYTES_PER_VALUE + is_copy * BYTES_PER_VALUE)
        return limits.FIT_BYTES + size * (limits.FIT_BYTES_PER_CELL + per_cell)

    def require_room(self, size: int, device: torch.device = HOST) -> None:
        """Refuse to fit a sample for which the host or the device has no room."""
        size = min(size, self.n_cells)
        way_out = "Lower sample_size, remove rarely detected features, or use a machine with more memory."
        limits.require_memory(self.fit_bytes(size), f"Working on {size:,} cells at once", way_out)
        limits.require_gpu_memory(size, int(size * self._values_per_cell), device)

    def chunks(
        self, size: int, *, shuffle_seed: int | None = None, shard: tuple[int, int] = (0, 1), bounded: bool = True
    ) -> Iterator[Chunk]:
        """Read every cell once, at most ``size`` at a time, reading ahead of the consumer.

        ``bounded`` makes the chunks of wide data smaller, so that each takes a bounded memory.
        ``shuffle_seed`` decides which cells share a chunk. Within one, cells on disk come in the order of the file, so
        results are to be placed by ``Chunk.index``.
        ``shard=(rank, n_ranks)`` reads only every ``n_ranks``-th chunk.
        """
        if size < 1:
            raise ValueError(f"A chunk needs at least one cell, not {size}.")
        size = min(size, self.cells_holding(limits.CHUNK_VALUES)) if bounded else size
        places = np.arange(self.n_cells)
        if shuffle_seed is not None:
            rng = np.random.default_rng(shuffle_seed)
            unit = max((reader.unit_rows for reader in self._on_disk), default=0)
            run = max(1, size // _RUNS_PER_CHUNK // unit) * unit if unit else 1
            shuffled = (rng.permutation(-(-self.n_cells // run))[:, None] * run + np.arange(run)).ravel()
            places = shuffled[shuffled < self.n_cells]
        # Even chunks leave no last one of a single cell.
        shares = np.array_split(places, -(-self.n_cells // size))[shard[0] :: shard[1]]
        pieces = [self.storage_order[np.sort(share)] for share in shares]
        return read_ahead(self.read, pieces, MAX_READERS if size <= self.cells_holding(limits.CHUNK_VALUES) else 1)

    @cached_property
    def _values_per_cell(self) -> float:
        stored = [part.values for part in self.modalities.values()]
        return max(1.0, sum(x.n_nonzero if isinstance(x, RowReader) else x.nnz for x in stored) / self.n_cells)

    @property
    def _on_disk(self) -> list[RowReader]:
        return [part.values for part in self.modalities.values() if isinstance(part.values, RowReader)]

    @cached_property
    def storage_order(self) -> np.ndarray:
        """The rows in the order in which they are quickest to read."""
        return np.arange(self.n_cells) if self.in_memory else storage_order(self._on_disk)


def stratified_rows(strata: list[np.ndarray], size: int, seed: int) -> np.ndarray:
    """Draw ascending rows at random, with a few from each value of each array of non-negative codes."""
    shuffled = np.random.default_rng(seed).permutation(len(strata[0]))
    floor = int(np.clip(size // (4 * sum(codes.max() + 1 for codes in strata)), 1, _GROUP_FLOOR))
    priority = np.full(len(shuffled), floor)
    for codes in strata:
        priority = np.minimum(priority, pd.Series(shuffled).groupby(codes[shuffled]).cumcount().to_numpy())
    return np.sort(shuffled[np.argsort(priority, kind="stable")[:size]])
