"""Kaplan-Meier curves and log-rank tests, from SciPy, with the risk tables that it does not give."""

import warnings

import numpy as np
from scipy.stats import CensoredData, ecdf, logrank


def _risk_table(time: np.ndarray, event: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the patients at risk, and the events, at each of some ascending times that include theirs."""
    at_risk = len(time) - np.searchsorted(np.sort(time), times)
    return at_risk, np.bincount(np.searchsorted(times, time[event]), minlength=len(times))


def log_rank(time: np.ndarray, event: np.ndarray, high: np.ndarray, low: np.ndarray) -> dict[str, float]:
    """Compare two sets of patients, given as masks.

    The hazard ratio of high to low is Mantel and Haenszel's over the risk sets, which is close to Cox's.
    """
    times = np.unique(time[high | low])
    (n_high, failed_high), (n_low, failed_low) = (_risk_table(time[x], event[x], times) for x in (high, low))
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = (failed_high @ (n_low / (n_high + n_low))) / (failed_low @ (n_high / (n_high + n_low)))
        test = logrank(*(CensoredData.right_censored(time[x], ~event[x]) for x in (high, low)))
    # With no event while both sets are at risk, there is no evidence.
    statistic, pvalue = (test.statistic**2, test.pvalue) if np.isfinite(test.statistic) else (0.0, 1.0)
    return {"hazard_ratio": ratio, "statistic": statistic, "pvalue": pvalue}


def kaplan_meier(time: np.ndarray, event: np.ndarray) -> dict[str, np.ndarray]:
    """Estimate survival after each time, with a 95% band from Greenwood's variance on the log-log scale."""
    curve = ecdf(CensoredData.right_censored(time, ~event)).sf
    # SciPy warns that the band is undefined where survival is 0 or 1. It has no width there.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        band = curve.confidence_interval(method="log-log")
    at_risk, failed = _risk_table(time, event, curve.quantiles)
    limits = np.array([band.low.probabilities, band.high.probabilities])
    lower, upper = np.where(np.isnan(limits), curve.probabilities, limits)
    return {
        "time": curve.quantiles,
        "at_risk": at_risk,
        "events": failed,
        "censored": -np.diff(at_risk, append=0) - failed,
        "survival": curve.probabilities,
        "lower": lower,
        "upper": upper,
    }


def median_time(curve: dict[str, np.ndarray]) -> float:
    """Return the first time at which survival is at most a half, or NaN."""
    reached = curve["time"][curve["survival"] <= 0.5 + 1e-9]
    return float(reached[0]) if len(reached) else np.nan
