"""Reading the next pieces while the current one is being used."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from joblib import cpu_count

Request = TypeVar("Request")
Piece = TypeVar("Piece")

# Each reader holds a piece in memory, and HDF5 serves one at a time, so more would gain nothing.
MAX_READERS = 3


def read_ahead(
    read: Callable[[Request], Piece], requests: Sequence[Request], max_readers: int = MAX_READERS
) -> Iterator[Piece]:
    """Do ``map(read, requests)`` on other threads, a piece ahead on each."""
    if len(requests) < 2:
        yield from map(read, requests)
        return
    n_readers = min(max_readers, cpu_count())
    with ThreadPoolExecutor(n_readers, thread_name_prefix="mufacet-read") as pool:
        pending: deque[Future[Piece]] = deque()
        for request in requests:
            pending.append(pool.submit(read, request))
            if len(pending) > n_readers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
