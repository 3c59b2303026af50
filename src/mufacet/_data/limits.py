"""Sizes at which behaviour changes, and the refusal of work that cannot fit in memory."""

import psutil

# A matrix on disk with at most this many stored values is read once instead of streamed.
RESIDENT_VALUES = 2**24
# Values read at a time while checking, converting or estimating.
BLOCK_VALUES = 2**22
# A larger layer of estimates is computed on demand.
DENSE_LAYER_BYTES = 2**31
# Reference cells that vote on the labels of a query.
REFERENCE_CELLS = 20_000
# Levels of a batch or categorical covariate, and categories of a label to transfer.
MAX_LEVELS = 5_000


def available_memory() -> int:
    """Give the bytes that can be allocated without swapping."""
    return psutil.virtual_memory().available


def require_memory(n_bytes: float, what: str, way_out: str) -> None:
    """Refuse work that needs more memory than is free."""
    available = available_memory()
    if n_bytes > available:
        raise MemoryError(
            f"{what} needs about {n_bytes / 1e9:.3g} GB, and {available / 1e9:.3g} GB of memory is free. {way_out}"
        )
