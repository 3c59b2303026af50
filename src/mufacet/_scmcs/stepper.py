"""One optimisation step, and its replay as a CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .objective import Objective
from .shards import Shard

WARM_UP_SHARE = 0.05
STEPS_BEFORE_CAPTURE = 3


class Stepper:
    """Takes steps whose minibatch, block of features and learning rate all follow from counters on the device.

    Process ``rank`` of ``n_ranks`` takes every ``n_ranks``-th minibatch, and ``backward`` averages the gradients.
    """

    def __init__(
        self,
        objective: Objective,
        n_steps: int,
        lr: float,
        *,
        rank: int = 0,
        n_ranks: int = 1,
        backward: Callable[[Tensor], object] = Tensor.backward,
    ) -> None:
        device = objective.weights.device
        self.objective, self.n_steps = objective, n_steps
        self.rank, self.n_ranks, self.backward = rank, n_ranks, backward
        self.step = torch.zeros(1, dtype=torch.long, device=device)
        self.turn = torch.zeros_like(self.step)
        self.sums = torch.zeros_like(objective.weights)
        self.peak_rates = [lr, *(lr * decoder.speed for decoder in objective.decoders)]
        self.optimizer = torch.optim.Adam(
            [
                {"params": list(part.parameters()), "lr": torch.zeros((), device=device)}
                for part in (objective.fusion, *objective.decoders)
            ],
            betas=(0.9, 0.99),
            fused=device.type != "mps",
            capturable=device.type == "cuda",
        )
        self.graph = StepGraph(self.take_step) if device.type == "cuda" and n_ranks == 1 else None

    def run(self, shard: Shard) -> Tensor:
        """Go through a shard's minibatches, and give the mean of each term of the loss."""
        n_steps = -(-len(shard) // self.n_ranks)
        self.sums.zero_()
        # Each pass starts one minibatch further on, so that a minibatch does not always meet the same features.
        self.turn += 1
        for _ in range(n_steps):
            (self.graph or self.take_step)(shard)
        return self.sums / n_steps

    def take_step(self, shard: Shard) -> None:
        """Update the weights from one minibatch."""
        progress = (self.step[0] + 0.5) / self.n_steps
        factor = torch.minimum(progress / WARM_UP_SHARE, 1 - progress).clamp_min(0)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"].copy_(peak * factor)
        self.optimizer.zero_grad()
        minibatch = (self.step * self.n_ranks + self.rank + self.turn) % len(shard)
        terms = self.objective(shard, minibatch, self.step)
        self.backward((terms * self.objective.weights).sum())
        self.optimizer.step()
        self.sums += terms.detach()
        self.step += 1


class StepGraph:
    """Takes a step as one CUDA graph. A graph holds a shard's addresses, so each shard has its own while it lives."""

    def __init__(self, step: Callable[[Shard], None]) -> None:
        self.step, self.n_eager = step, 0
        self.stream = torch.cuda.Stream()
        self.graphs: WeakKeyDictionary[Shard, torch.cuda.CUDAGraph] = WeakKeyDictionary()
        self.latest: torch.cuda.CUDAGraph | None = None

    def __call__(self, shard: Shard) -> None:
        if self.n_eager < STEPS_BEFORE_CAPTURE:
            # The optimiser's state and the libraries' workspaces must exist before recording.
            self.n_eager += 1
            with self._aside():
                self.step(shard)
            return
        if shard not in self.graphs:
            self.graphs[shard] = self.latest = self._record(shard)
        self.graphs[shard].replay()

    def _record(self, shard: Shard) -> torch.cuda.CUDAGraph:
        """Record as ``torch.cuda.graph`` does, without emptying the allocator's cache, which takes many steps' time."""
        graph = torch.cuda.CUDAGraph()
        with self._aside():
            # No intermediate result outlives its step, so the graphs can share their memory.
            graph.capture_begin(self.latest.pool() if self.latest else None, capture_error_mode="thread_local")
            try:
                self.step(shard)
            finally:
                graph.capture_end()
        return graph

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Work on a stream of our own, since the default one cannot be recorded."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)
