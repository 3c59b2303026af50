"""Refusing numbers that make no sense."""

import math
from numbers import Integral, Real


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but an integer of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")


def check_weight(name: str, value: object) -> None:
    """Refuse anything but a finite number that is not negative."""
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number that is not negative, not {value!r}.")


def check_rank(n_factors: int, n_cells: int, n_features: int) -> None:
    """Refuse more factors than a matrix of this shape can have."""
    if n_factors > (most := min(n_cells, n_features)):
        raise ValueError(
            f"n_factors={n_factors} is above the rank that the data allows: {n_cells:,} cells and {n_features:,} "
            f"usable features have at most {most:,} factors. Use n_factors={most} or fewer."
        )
