"""The seed of a model: its own ``random_state`` or, where none is given, scvi-tools' global one."""

import scvi


class _NotGiven(int):
    """Reads as 0 in a signature, and can still be told from a 0 that was passed."""


DEFAULT_SEED: int = _NotGiven(0)


def resolve_seed(random_state: int) -> int:
    """Give the seed to use."""
    return (scvi.settings.seed or 0) if isinstance(random_state, _NotGiven) else random_state
