"""Refusing numbers that make no sense."""

import math
from numbers import Integral, Real


def check_count(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    """Refuse anything but an integer in a range."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        upper = "" if most == math.inf else f" and at most {most:,}"
        raise ValueError(f"{name} must be an integer of at least {least}{upper}, not {value!r}.")


def check_weight(name: str, value: object) -> None:
    """Refuse anything but a finite number that is not negative."""
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number that is not negative, not {value!r}.")
