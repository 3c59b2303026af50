"""The package's log lines. Nothing is configured here: that is left to the application."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("mufacet")


@contextmanager
def timed(task: str) -> Iterator[list[str]]:
    """Log how long a task took, with the fields that the caller appends to the yielded list."""
    start = time.perf_counter()
    written: list[str] = []
    yield written
    added = f"; added {', '.join(written)}" if written else ""
    logger.info("%s finished in %.1f s%s", task, time.perf_counter() - start, added)


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Quote the first few names for a message."""
    quoted = [repr(str(name)) for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more if quoted else "none"
