"""What makes a step quick on a CUDA device, where its time goes into launching some 400 small kernels in turn."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mufacet._runtime.devices import matmul_precision
from mufacet._scmcs.shards import Shard


class StepGraph:
    """Takes a step as one CUDA graph. A graph holds a shard's addresses, so each shard has its own while it lives."""

    def __init__(self, step: Callable[[Shard], None], device: torch.device) -> None:
        self.step, self.stream = step, _stream(device, -1)
        self.graphs: WeakKeyDictionary[Shard, torch.cuda.CUDAGraph | None] = WeakKeyDictionary()
        self.latest: torch.cuda.CUDAGraph | None = None

    def __call__(self, shard: Shard) -> None:
        if shard not in self.graphs:
            # The optimiser's state, the libraries' workspaces and compiled kernels cannot be made while recording.
            with self._aside():
                self.step(shard)
            self.graphs[shard] = None
            return
        graph = self.graphs[shard] = self.graphs[shard] or self._record(shard)
        graph.replay()

    def _record(self, shard: Shard) -> torch.cuda.CUDAGraph:
        """Record as ``torch.cuda.graph`` does, without emptying the allocator's cache, which takes many steps' time."""
        graph = torch.cuda.CUDAGraph()
        with self._aside(), _no_garbage_collection():
            # No intermediate result outlives its step, so the graphs can share their memory.
            graph.capture_begin(self.latest.pool() if self.latest else None, capture_error_mode="thread_local")
            try:
                self.step(shard)
            finally:
                graph.capture_end()
        self.latest = graph
        return graph

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Work on a stream of our own, since the default one cannot be recorded."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), _quick_arithmetic():
            yield
        torch.cuda.current_stream().wait_stream(self.stream)


def side_by_side(jobs: Sequence[Callable[[], Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run jobs that share only ``inputs``, each on its own stream. Autograd then does the same with their gradients."""
    main = torch.cuda.current_stream()
    streams, results = [_stream(inputs[0].device, number) for number in range(len(jobs))], []
    for stream, job in zip(streams, jobs, strict=True):
        stream.wait_stream(main)
        for tensor in inputs:
            tensor.record_stream(stream)
        with torch.cuda.stream(stream):
            results.append(job())
    for stream in streams:
        main.wait_stream(stream)
    return results


@cache
def _stream(device: torch.device, number: int) -> torch.cuda.Stream:
    """Give the same streams to every step, because memory and cuBLAS's workspaces belong to the one that took them."""
    return torch.cuda.Stream(device)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Keep an earlier graph from being destroyed, which would spoil a recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _quick_arithmetic() -> Iterator[None]:
    """Multiply on the tensor cores, and run uncompiled what cannot be compiled, as on a machine with no C compiler."""
    with matmul_precision("high"), torch._dynamo.config.patch(suppress_errors=True):
        yield
