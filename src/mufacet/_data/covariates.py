"""Batches and other covariates: from ``obs`` columns to codes and standardised values."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from mufacet._data.lookup import Data, find_obs_column, obs_column
from mufacet._runtime import limits
from mufacet._runtime.log import listing, logger

# The level of a query that has no such column.
_UNLABELED = "(query)"


@dataclass(frozen=True)
class Covariates:
    """The covariates of some cells, under the names that the model knows them by."""

    categorical: dict[str, pd.Categorical]
    continuous: dict[str, np.ndarray]

    @classmethod
    def read(cls, data: Data, cells: np.ndarray, categorical: list[str], continuous: list[str]) -> Self:
        """Read the columns of training data at the rows ``cells``."""
        keys = pd.Index([*categorical, *continuous])
        if keys.has_duplicates:
            raise ValueError(f"{listing(keys[keys.duplicated()])} is given twice as batch or covariate. Give it once.")
        columns = cls(
            {key: _levels(obs_column(data, key).iloc[cells]) for key in categorical},
            {key: _numbers(obs_column(data, key).iloc[cells]) for key in continuous},
        )
        for key, values in columns.categorical.items():
            if len(values.categories) > min(limits.MAX_LEVELS, max(20, len(cells) // 2)):
                raise ValueError(
                    f"obs[{key!r}] has {len(values.categories):,} different values in {len(cells):,} cells, too many "
                    f"for a batch (at most {limits.MAX_LEVELS:,}, and half the number of cells). "
                    "If it is a quantity, pass it in continuous_covariate_keys."
                )
        return columns

    def take(self, rows: np.ndarray) -> Self:
        """Keep some of the cells."""
        return type(self)(
            {key: values[rows].remove_unused_categories() for key, values in self.categorical.items()},
            {key: values[rows] for key, values in self.continuous.items()},
        )


@dataclass(frozen=True)
class CovariateSchema:
    """The levels of each categorical covariate, the batch first, and the mean and spread of each continuous one."""

    levels: dict[str, list[str]]
    scales: dict[str, list[float]]

    @classmethod
    def fit(cls, columns: Covariates) -> Self:
        """Learn the levels and scales of training data."""
        return cls(
            {key: list(values.categories) for key, values in columns.categorical.items()},
            {
                key: [float(values.mean()), float(values.std()) if np.ptp(values) else 1.0]
                for key, values in columns.continuous.items()
            },
        )

    def read_query(self, data: Data, cells: np.ndarray, renamed: dict[str, str]) -> Covariates:
        """Read a query's columns. One that is absent becomes a new level, or the training mean."""
        found = {
            key: obs_column(data, renamed[key]) if key in renamed else _query_column(data, key)
            for key in [*self.levels, *self.scales]
        }
        columns = Covariates({}, {})
        for key, values in found.items():
            if values is None:
                stand_in = "one new batch" if key in self.levels else "having the training mean"
                logger.warning("The query has no obs[%r]: treating its cells as %s.", key, stand_in)
                values = pd.Series(_UNLABELED if key in self.levels else self.scales[key][0], data.obs_names)
            if key in self.levels:
                columns.categorical[key] = _levels(values.iloc[cells])
            else:
                columns.continuous[key] = _numbers(values.iloc[cells])
        return columns

    def levels_of(self, columns: Covariates) -> dict[str, list[str]]:
        """Name the codes of each categorical covariate: the known levels, then those that are new in ``columns``."""
        return {
            key: list(dict.fromkeys([*known, *columns.categorical[key].categories]))
            for key, known in self.levels.items()
        }

    def encode(self, columns: Covariates, n_cells: int) -> tuple[np.ndarray, tuple[int, ...], np.ndarray]:
        """Give the ``groups``, ``n_levels`` and ``covariates`` of ``Chunk``."""
        groups, n_levels = np.empty((n_cells, len(self.levels)), np.int64), []
        for position, (key, levels) in enumerate(self.levels_of(columns).items()):
            values = columns.categorical[key]
            groups[:, position] = pd.Index(levels).get_indexer(values.categories)[values.codes]
            n_levels.append(len(levels))
        covariates = np.empty((n_cells, len(self.scales)), np.float32)
        for position, (key, (mean, spread)) in enumerate(self.scales.items()):
            covariates[:, position] = (columns.continuous[key] - mean) / spread
        return groups, tuple(n_levels), covariates


def as_strings(values: pd.Series) -> pd.Categorical:
    """Name the values that occur, in sorted order, such that 1, 1.0 and "1" are one level however they were saved."""
    codes, found = pd.factorize(values)
    names = [str(int(v)) if isinstance(v, float | np.floating) and float(v).is_integer() else str(v) for v in found]
    levels = pd.Index(sorted(set(names)), dtype=object)
    return pd.Categorical.from_codes(np.append(levels.get_indexer(names), -1)[codes], levels)


def _query_column(data: Data, key: str) -> pd.Series | None:
    """Find "rna:donor" also where the query's modality has another name."""
    values = find_obs_column(data, key)
    return find_obs_column(data, key.partition(":")[2]) if values is None and ":" in key else values


def _levels(values: pd.Series) -> pd.Categorical:
    _check_complete(values, values.isna().to_numpy())
    return as_strings(values)


def _numbers(values: pd.Series) -> np.ndarray:
    if not pd.api.types.is_numeric_dtype(values):
        raise ValueError(
            f"The continuous covariate obs[{values.name!r}] has the type {values.dtype}. "
            "Convert it to numbers, or pass it in categorical_covariate_keys."
        )
    numbers = values.to_numpy(dtype=np.float64, na_value=np.nan)
    _check_complete(values, ~np.isfinite(numbers))
    return numbers


def _check_complete(values: pd.Series, missing: np.ndarray) -> None:
    if missing.any():
        raise ValueError(
            f"obs[{values.name!r}] is missing (NaN) in {missing.sum():,} of the cells, such as "
            f"{listing(values.index[missing][:3])}. Every cell needs its batch and covariates: fill the values "
            "in, in the top-level obs, or remove those cells."
        )
