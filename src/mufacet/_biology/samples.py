"""A study's samples, each one donor in one condition, and the designs that compare two conditions."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from mufacet._biology.selection import categories
from mufacet._data.lookup import Data, find_obs_column, obs_column
from mufacet._io.tables import simplified
from mufacet._runtime.limits import MAX_LEVELS
from mufacet._runtime.log import listing, logger

MIN_DONORS = 2

_CONTROLS = {
    *("control", "controls", "ctrl", "ctl", "healthy", "healthycontrol", "hc", "normal", "wt", "wildtype"),
    *("untreated", "unstimulated", "unstim", "uninfected", "vehicle", "dmso", "pbs", "mock", "sham", "baseline"),
    *("pre", "before"),
}
_DONOR_COLUMNS = ("donor", "donor_id", "patient", "patient_id", "subject", "individual")


@dataclass(frozen=True)
class Design:
    """Some samples (``rows``) by terms: the donors if ``paired`` or else an intercept, covariates, the condition."""

    rows: np.ndarray
    matrix: np.ndarray
    paired: bool


@dataclass(frozen=True)
class Samples:
    """``of_cell`` gives each cell's sample, or -1. The other arrays have one row a sample."""

    of_cell: np.ndarray
    donor: np.ndarray
    condition: np.ndarray
    covariates: np.ndarray
    reference: str
    others: list[str]

    def __len__(self) -> int:
        return len(self.donor)

    @classmethod
    def read(cls, data: Data, condition: str, sample_key: str, reference: object, covariates: list[str]) -> Self:
        """Find the samples in ``obs``, and refuse a study in which no condition can be tested."""
        levels = categories(data, condition).remove_unused_categories()
        donors, names = categories(data, sample_key, MAX_LEVELS), list(levels.categories.astype(str))
        known = (levels.codes >= 0) & (donors.codes >= 0)
        of_cell = np.full(data.n_obs, -1)
        pairs, of_cell[known] = np.unique(
            donors.codes[known].astype(np.int64) * len(names) + levels.codes[known], return_inverse=True
        )
        baseline = _reference(levels, condition, reference)
        samples = cls(
            of_cell,
            np.asarray(donors.categories.astype(str))[pairs // len(names)],
            np.array(names, dtype=object)[pairs % len(names)],
            np.hstack([np.empty((len(pairs), 0)), *(_covariate(data, key, of_cell) for key in covariates)]),
            baseline,
            [name for name in names if name != baseline],
        )
        samples._check_replicates(condition, sample_key, covariates)
        _warn_of_shared_donors(data, sample_key, of_cell)
        return samples

    def designs(self, level: str, usable: np.ndarray) -> list[Design]:
        """Compare a condition with the reference in the usable samples; the designs share no donor.

        Donors with both conditions are compared with themselves, and the rest with one another.
        """
        rows = np.flatnonzero(usable & np.isin(self.condition, [level, self.reference]))
        paired = pd.Index(self.donor[rows]).duplicated(keep=False)
        within = self._design(rows[paired], level, paired=True)
        # Too few pairs for a design of their own count as independent samples, which errs on the safe side.
        between = self._design(rows if within is None else rows[~paired], level, paired=False)
        return [design for design in (within, between) if design is not None]

    def _design(self, rows: np.ndarray, level: str, *, paired: bool) -> Design | None:
        exposed = self.condition[rows] == level
        if min(exposed.sum(), (~exposed).sum()) < MIN_DONORS:
            return None
        matrix = pd.get_dummies(self.donor[rows]).to_numpy(float) if paired else np.ones((len(rows), 1))
        # A covariate adds nothing where the terms before it explain it, as the donors do their age.
        for term in self.covariates[rows].T:
            matrix = np.column_stack([matrix, term]) if _is_new(term, matrix) else matrix
        if not _is_new(exposed, matrix) or len(rows) <= matrix.shape[1] + 1:
            return None
        return Design(rows, np.column_stack([matrix, exposed]), paired)

    def _check_replicates(self, condition: str, sample_key: str, covariates: list[str]) -> None:
        if any(self.designs(level, np.ones(len(self), dtype=bool)) for level in self.others):
            return
        n_donors = pd.Series(self.condition).value_counts().reindex([self.reference, *self.others], fill_value=0)
        if min(n_donors.iloc[0], n_donors.iloc[1:].max()) >= MIN_DONORS:
            raise ValueError(
                f"obs[{condition!r}] cannot be told from the covariates {listing(covariates)}: they determine it, or "
                "leave no replicates. Pass fewer `covariates`; a condition that is its own batch cannot be corrected."
            )
        counted = ", ".join(f"{name!r} has {n}" for name, n in n_donors.head(6).items())
        raise ValueError(
            f"Too few replicates: each condition needs at least {MIN_DONORS} donors in obs[{sample_key!r}], but "
            f"{counted}. Cells of one donor are no replicates. Name the column of donors in `sample_key`, or use "
            "tl.markers to describe these samples without a claim about the condition."
        )


def _is_new(term: np.ndarray, matrix: np.ndarray) -> bool:
    return not np.allclose(matrix @ np.linalg.lstsq(matrix, term.astype(float))[0], term, atol=1e-6)


def _reference(levels: pd.Categorical, condition: str, wanted: object) -> str:
    names = list(levels.categories.astype(str))
    if len(names) < 2:
        raise ValueError(f"obs[{condition!r}] has only the value {names[0]!r}, so there is nothing to compare it with.")
    if wanted is not None:
        if str(wanted) not in names:
            raise ValueError(f"reference={wanted!r} is not in obs[{condition!r}]. Use one of {listing(names)}.")
        return str(wanted)
    controls = [name for name in names if simplified(name) in _CONTROLS]
    return controls[0] if controls and not levels.ordered else names[0]


def _covariate(data: Data, key: str, of_cell: np.ndarray) -> np.ndarray:
    """Give a column as samples by terms: a quantity standardised, and anything else as indicators."""
    values = obs_column(data, key)[of_cell >= 0]
    by_sample = values.groupby(of_cell[of_cell >= 0])
    first = by_sample.first()
    is_quantity = pd.api.types.is_numeric_dtype(first)
    if first.isna().any() or (by_sample.nunique() > 1).any() or (is_quantity and np.isinf(first.astype(float)).any()):
        raise ValueError(
            f"The covariate obs[{key!r}] must have one value for each donor in each condition, but it is missing or "
            "varies in some. Fill it in, keep one batch of each sample, or leave it out of `covariates`."
        )
    if not is_quantity:
        return pd.get_dummies(first).to_numpy(float)
    numbers = first.to_numpy(float)[:, None]
    return (numbers - numbers.mean()) / (numbers.std() or 1)


def _warn_of_shared_donors(data: Data, sample_key: str, of_cell: np.ndarray) -> None:
    for key in _DONOR_COLUMNS:
        if (donors := find_obs_column(data, key)) is None:
            continue
        pairs = pd.DataFrame({"sample": obs_column(data, sample_key), "donor": donors})[of_cell >= 0]
        pairs = pairs.dropna().drop_duplicates()
        if pairs["sample"].is_unique and 1 < pairs["donor"].nunique() < len(pairs):
            logger.warning(
                "Several values of obs[%r] share a donor in obs[%r], yet count as independent. Pass sample_key=%r.",
                *(sample_key, key, key),
            )
