"""Reading the next piece while the current one is being used."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Request = TypeVar("Request")
Piece = TypeVar("Piece")


def read_ahead(read: Callable[[Request], Piece], requests: Sequence[Request]) -> Iterator[Piece]:
    """Do ``map(read, requests)``, one step ahead on a second thread."""
    if len(requests) < 2:
        yield from map(read, requests)
        return
    with ThreadPoolExecutor(1, thread_name_prefix="mufacet-read") as pool:
        pending = pool.submit(read, requests[0])
        for request in requests[1:]:
            piece = pending.result()
            pending = pool.submit(read, request)
            yield piece
        yield pending.result()
