"""One progress bar for a whole call, which the steps inside it move on."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from logging import LogRecord
from typing import TypeVar

from tqdm.auto import tqdm

from mufacet._runtime.log import logger

# The steps of a fit, and the part of the bar that each takes.
STEPS = {
    "reading": (0, 10),
    "components": (10, 30),
    "training": (30, 80),
    "clustering": (80, 90),
    "embedding all cells": (90, 100),
}

Cells = TypeVar("Cells", bound=Sized)

_bar: ContextVar[tqdm | None] = ContextVar("bar", default=None)


@contextmanager
def progress(title: str, is_shown: bool) -> Iterator[None]:
    """Show a bar for a while, unless the caller has one already."""
    if not is_shown or _bar.get() is not None:
        yield
        return
    with tqdm(desc=title, total=100, bar_format="{l_bar}{bar}| {elapsed}{postfix}", miniters=0) as bar:

        def make_room(_: LogRecord) -> bool:
            # Otherwise a warning continues the bar's line.
            bar.clear()
            return True

        token = _bar.set(bar)
        logger.addFilter(make_room)
        try:
            yield
            bar.set_postfix_str("", refresh=False)
            bar.update(bar.total - bar.n)
        finally:
            logger.removeFilter(make_room)
            _bar.reset(token)


def report(step: str, share_done: float = 0.0) -> None:
    """Move the bar, if there is one, to some point of a step. It never moves back."""
    if (bar := _bar.get()) is not None:
        start, end = STEPS[step]
        position = round(start + min(share_done, 1) * (end - start))
        if position >= bar.n:
            bar.set_postfix_str(step, refresh=step != bar.postfix)
            bar.update(position - bar.n)


def counted(chunks: Iterable[Cells], n_cells: int) -> Iterator[Cells]:
    """Report on the last pass over all cells."""
    n_done = 0
    for chunk in chunks:
        report("embedding all cells", n_done / n_cells)
        yield chunk
        n_done += len(chunk)
