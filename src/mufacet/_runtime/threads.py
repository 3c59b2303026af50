"""Threads that share a machine: one for each operation, and several over blocks of cells.

The thread pools of OpenMP and BLAS spin while they wait for one another, so on a busy machine a run of small operations
takes many times as long. Threads that each take the next block of work only slow down in proportion.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
from joblib import cpu_count
from threadpoolctl import ThreadpoolController

Request = TypeVar("Request")
Piece = TypeVar("Piece")

# Each reader holds a piece in memory, and HDF5 serves one at a time, so more would gain nothing.
MAX_READERS = 3


class _State(threading.local):
    # How many threads this one may start, once ``one_thread_an_operation`` has taken over the user's setting.
    n_threads: int | None = None


_state = _State()
_blas_lock = threading.Lock()
_blas_users: list[Callable[[], None]] = []


@contextmanager
def one_thread_an_operation() -> Iterator[None]:
    """Keep torch and BLAS to one thread for a while, and give the threads that torch had to :func:`parallel_map`."""
    if _state.n_threads is not None:
        yield
        return
    users_threads = torch.get_num_threads()
    _state.n_threads = min(users_threads, _cpu_count())
    # BLAS has one setting for the process, so the first thread in sets it, and the last one out restores it.
    with _blas_lock:
        _blas_users.append(_blas_users[0] if _blas_users else _blas().limit(limits=1).restore_original_limits)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(users_threads)
        _state.n_threads = None
        with _blas_lock:
            restore = _blas_users.pop()
            if not _blas_users:
                restore()


def parallel_map(work: Callable[[Request], Piece], blocks: Iterable[Request]) -> Iterator[Piece]:
    """Do ``map(work, blocks)`` on as many threads as the user allows torch, in order and in bounded memory."""
    n_threads = _state.n_threads or 1
    return map(work, blocks) if n_threads == 1 else read_ahead(work, blocks, n_threads)


def parallel_each(work: Callable[[Request], object], blocks: Iterable[Request]) -> None:
    """Do as :func:`parallel_map` does, for work that writes its result in place."""
    deque(parallel_map(work, blocks), maxlen=0)


def read_ahead(
    read: Callable[[Request], Piece], requests: Iterable[Request], max_readers: int = MAX_READERS
) -> Iterator[Piece]:
    """Do ``map(read, requests)`` on other threads, a piece ahead on each."""
    if isinstance(requests, Sized) and len(requests) < 2:
        yield from map(read, requests)
        return
    n_readers = min(max_readers, _cpu_count())
    with ThreadPoolExecutor(n_readers, "mufacet", _start_worker, (torch.is_grad_enabled(),)) as pool:
        pending: deque[Future[Piece]] = deque()
        for request in requests:
            pending.append(pool.submit(read, request))
            if len(pending) > n_readers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _start_worker(is_grad_enabled: bool) -> None:
    _state.n_threads = 1
    torch.set_grad_enabled(is_grad_enabled)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def _cpu_count() -> int:
    """Count the cores that this process may use, within a container's quota."""
    return cpu_count()
