"""Kaplan-Meier curves and log-rank tests."""

import numpy as np
from scipy.special import chdtrc, ndtri


def _risk_table(time: np.ndarray, event: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct times, and at each how many of every group (a boolean column) are at risk and fail."""
    order = np.argsort(time)
    times, starts = np.unique(time[order], return_index=True)
    at_risk = np.cumsum(groups[order][::-1], axis=0)[::-1][starts]
    return times, at_risk, np.add.reduceat((groups & event[:, None])[order], starts, axis=0, dtype=np.int64)


def log_rank(time: np.ndarray, event: np.ndarray, high: np.ndarray, low: np.ndarray) -> tuple[np.ndarray, ...]:
    """Compare two sets of patients in each column; return the statistics, p-values and hazard ratios of high to low.

    The hazard ratio is Mantel and Haenszel's over the risk sets, which is close to Cox's.
    """
    _, n_high, failed_high = _risk_table(time, event, high)
    _, n_low, failed_low = _risk_table(time, event, low)
    at_risk, failed = np.maximum(n_high + n_low, 1).astype(np.float64), failed_high + failed_low
    against_high = (failed_high * n_low / at_risk).sum(axis=0)
    against_low = (failed_low * n_high / at_risk).sum(axis=0)
    variance = (n_high * n_low / at_risk**2 * failed * (at_risk - failed) / np.maximum(at_risk - 1, 1)).sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = np.where(variance > 0, (against_high - against_low) ** 2 / variance, 0)
        return statistic, chdtrc(1, statistic), against_high / against_low


def kaplan_meier(time: np.ndarray, event: np.ndarray) -> dict[str, np.ndarray]:
    """Estimate survival after each time, with a 95% band from Greenwood's variance on the log-log scale."""
    times, at_risk, failed = (x.ravel() for x in _risk_table(time, event, np.ones((len(time), 1), dtype=bool)))
    survival = np.cumprod(1 - failed / at_risk)
    with np.errstate(divide="ignore", invalid="ignore"):
        error = np.sqrt(np.cumsum(failed / (at_risk * (at_risk - failed)))) / -np.log(survival)
    spread = np.exp(ndtri(0.975) * np.nan_to_num(error, nan=0))
    return {
        "time": times,
        "at_risk": at_risk,
        "events": failed,
        "censored": -np.diff(at_risk, append=0) - failed,
        "survival": survival,
        "lower": survival**spread,
        "upper": survival ** (1 / spread),
    }


def median_time(curve: dict[str, np.ndarray]) -> float:
    """Return the first time at which survival is at most a half, or NaN."""
    reached = curve["time"][curve["survival"] <= 0.5 + 1e-9]
    return float(reached[0]) if len(reached) else np.nan
