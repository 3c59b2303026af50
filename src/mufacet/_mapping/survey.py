"""Looking at a query as a whole: its own structure, its drift from the reference, and which of its cells are new."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch.nn.functional import normalize

from mufacet._data.chunk import Chunk
from mufacet._data.dataset import Dataset
from mufacet._embedding.pca import PCA
from mufacet._linalg.kmeans import kmeans, nearest_center
from mufacet._mapping.atlas import Atlas, capped, pooled
from mufacet._mapping.comparison import Evidence, Side, compare, novelty

CHUNK_SIZE = 10_000
# The query's own components are fitted to this many cells.
SAMPLE_SIZE = 2_000
# Fewer cells have no structure of their own to go by, and their gains would be mostly their own biology.
MIN_CELLS = 20
# Parts of one study drift by less than this, and two studies by 0.5 to 2.5.
MIN_DRIFT, USUAL_DRIFT = 0.3, 1.0
CELLS_PER_POOL = 25
MAX_POOLS = 512
FITTED_PER_POOL = 40


@dataclass(frozen=True, eq=False, repr=False)
class AdaptedDataset(Dataset):
    """A query whose counts are read divided by the gains of their ``unit``: a batch with one set of panels.

    For each modality, ``gains`` is units by features and ``drifts`` has one number a unit.
    """

    unit: np.ndarray = field(kw_only=True)
    gains: dict[str, np.ndarray] = field(kw_only=True)
    drifts: dict[str, np.ndarray] = field(kw_only=True)

    def read(self, rows: np.ndarray) -> Chunk:
        """Read the cells at some rows, as the reference's study would have measured them."""
        cells = super().read(rows)
        counts = dict(cells.counts)
        for name, gains in self.gains.items():
            matrix = counts[name].matrix.copy()
            matrix.data /= gains[np.repeat(self.unit[rows], np.diff(matrix.indptr)), matrix.indices]
            counts[name] = replace(counts[name], matrix=matrix)
        return replace(cells, counts=counts)

    def subset(self, rows: np.ndarray) -> Self:
        """Keep the cells at some ascending rows."""
        return replace(super().subset(rows), unit=self.unit[rows])


def drift_of(dataset: Dataset, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Give the drift of each modality at some rows, which is zero for cells that are like the reference's."""
    drifts = {name: np.zeros(len(rows), np.float32) for name in dataset.modalities}
    if isinstance(dataset, AdaptedDataset):
        drifts |= {name: drift[dataset.unit[rows]] for name, drift in dataset.drifts.items()}
    return drifts


@dataclass(frozen=True)
class Survey:
    """A query in the form in which it is embedded, with each cell's ``novelty``.

    ``points`` places the cells in the query's own components, where it has drifted enough for them to be of use.
    """

    dataset: Dataset
    novelty: np.ndarray
    points: np.ndarray | None = None

    @classmethod
    def plain(cls, dataset: Dataset) -> Self:
        """Take the cells as they are, and as known."""
        return cls(dataset, np.zeros(dataset.n_cells, np.float32))

    @classmethod
    def of(cls, dataset: Dataset, atlas: Atlas, shares: dict[str, float]) -> Self:
        """Compare a query with a reference whose modalities have these shares of the signal."""
        batches = _batches(dataset)
        panels = [modality.panel for modality in dataset.modalities.values()]
        _, first, unit = np.unique(_row_codes([batches, *panels]), return_index=True, return_inverse=True)
        points = _own_components(dataset, shares) if dataset.n_cells >= MIN_CELLS else None
        pool, pool_unit = _pools(unit, points)
        sums, sizes = _pooled_counts(dataset, atlas, pool), np.bincount(pool)
        # The reference's own batches are corrected as they were in training.
        n_known = len(dataset.schema.design.levels[dataset.schema.batch_key]) if dataset.schema.batch_key else 0
        may_adapt = (batches[first] >= n_known) & (np.bincount(unit) >= MIN_CELLS)
        gains: dict[str, np.ndarray] = {}
        drifts: dict[str, np.ndarray] = {}
        evidence = np.zeros((len(Evidence._fields), len(pool_unit)))
        for number, row in enumerate(first):
            sides, columns = {}, {}
            for (name, modality), profiles in zip(dataset.modalities.items(), atlas.profiles, strict=True):
                seen = modality.panels[modality.panel[row], profiles.features] if modality.panel[row] >= 0 else []
                if np.any(seen):
                    parts = (profiles.shares[:, seen], profiles.dispersion[seen], profiles.totals[seen])
                    sides[name] = Side(sums[name][pool_unit == number][:, seen], *parts, max(shares[name], 1e-6))
                    columns[name] = profiles.features[seen]
            if sides:
                evidence[:, pool_unit == number] = compare(
                    list(sides.values()), atlas.weights, sizes[pool_unit == number]
                )
            for name, side in sides.items():
                if side.drift >= MIN_DRIFT and may_adapt[number]:
                    drifts.setdefault(name, np.zeros(len(first), np.float32))[number] = side.drift
                    # A peak counts as open or not, which no gain changes.
                    if dataset.kinds[name] != "atac" and dataset.is_counts[name]:
                        shape = (len(first), len(dataset.var_names[name]))
                        gains.setdefault(name, np.ones(shape, np.float32))[number, columns[name]] = side.gains
        found = Evidence(*evidence)
        # A few cells cannot show whether they are of another study, so both answers count alike.
        at_least = np.where(np.bincount(unit)[pool_unit] < MIN_CELLS, USUAL_DRIFT, 0)
        either = [novelty(own, sizes) for own in (found, found._replace(drift=np.maximum(found.drift, at_least)))]
        new = np.mean(either, axis=0)[pool].astype(np.float32)
        if not drifts:
            return cls(dataset, new)
        return cls(AdaptedDataset(**_fields(dataset, batches), unit=unit, gains=gains, drifts=drifts), new, points)


def _batches(dataset: Dataset) -> np.ndarray:
    if dataset.schema.batch_key is not None:
        return dataset.groups[:, 0]
    return np.zeros(dataset.n_cells, np.int64) if dataset.query_batches is None else dataset.query_batches


def _fields(dataset: Dataset, batches: np.ndarray) -> dict:
    """Give a data set's fields. Where the reference had no covariates, the query's batches become unseen ones."""
    own = {name: getattr(dataset, name) for name in Dataset.__dataclass_fields__}
    if dataset.n_levels or dataset.covariates.size:
        return own
    return own | {"groups": batches[:, None].astype(np.int64), "n_levels": (int(batches.max()) + 1,)}


def _row_codes(columns: list[np.ndarray]) -> np.ndarray:
    return np.ravel_multi_index([column + 1 for column in columns], [int(column.max()) + 2 for column in columns])


def _own_components(dataset: Dataset, shares: dict[str, float]) -> np.ndarray:
    """Give each cell's direction in principal components that are fitted to the query, and so know nothing of drift."""
    sample, pcas = dataset.sample(SAMPLE_SIZE, seed=0), {}
    for name, counts in sample.counts.items():
        if counts.measured.sum() > 2:
            pcas[name] = PCA()
            pcas[name].fit_transform(counts, 0)
    # As in the joint space, a component counts by its size and by how much of it is signal.
    weights = {name: pca.variances.sqrt() * pca.reliability.clamp_min(0.05) for name, pca in pcas.items()}
    scales = {name: (own / own.sum() * shares[name]).sqrt() for name, own in weights.items()}
    points = np.empty((dataset.n_cells, sum(map(len, scales.values()))), np.float32)
    for cells in dataset.chunks(CHUNK_SIZE):
        parts = [pca.transform(cells.counts[name]) * scales[name] for name, pca in pcas.items()]
        points[cells.index] = normalize(torch.cat(parts, dim=1)).numpy()
    return points


def _pools(unit: np.ndarray, points: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Give each cell's pool of like cells, whose summed counts show what one cell's cannot, and each pool's unit."""
    pool = np.empty(len(unit), np.int64)
    units: list[int] = []
    order = np.argsort(unit, kind="stable")
    for number, rows in enumerate(np.split(order, np.cumsum(np.bincount(unit))[:-1])):
        labels = np.arange(len(rows))
        if points is not None and len(rows) >= MIN_CELLS:
            most = min(np.sqrt(len(rows)) * 1.3, MAX_POOLS * len(rows) / len(unit))
            n_pools = int(np.clip(len(rows) / CELLS_PER_POOL, MIN_CELLS // 4, max(most, MIN_CELLS)))
            own = torch.from_numpy(points[rows])
            fitted = own[np.random.default_rng(0).permutation(len(rows))[: FITTED_PER_POOL * n_pools]]
            centers, _ = kmeans(fitted, n_pools, seed=0, n_iter=6)
            labels = np.unique(nearest_center(own, centers).numpy(), return_inverse=True)[1]
        pool[rows] = len(units) + labels
        units += [number] * (labels.max() + 1)
    return pool, np.array(units)


def _pooled_counts(dataset: Dataset, atlas: Atlas, pool: np.ndarray) -> dict[str, np.ndarray]:
    """Give each modality's pools by the atlas's features."""
    n_pools, features = int(pool.max()) + 1, [profiles.features for profiles in atlas.profiles]
    sums = {
        name: np.zeros((n_pools, len(kept)), np.float32)
        for name, kept in zip(dataset.modalities, features, strict=True)
    }
    for cells in dataset.chunks(CHUNK_SIZE):
        for (name, counts), kept in zip(cells.counts.items(), features, strict=True):
            sums[name] += pooled(capped(counts, kept), pool[cells.index], n_pools)
    return sums
