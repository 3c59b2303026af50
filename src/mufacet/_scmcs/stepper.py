"""Optimisation steps that need nothing from the host."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mufacet._scmcs.cuda import StepGraph, side_by_side
from mufacet._scmcs.objective import Objective, Runner, in_turn
from mufacet._scmcs.shards import Shard

WARM_UP_SHARE = 0.05
# From here on, the time saved by fusing the likelihoods is more than compiling them takes.
STEPS_THAT_REPAY_COMPILING = 40_000


class Stepper:
    """Takes steps whose minibatch, block of features and learning rate all follow from counters on the device.

    Process ``rank`` of ``n_ranks`` takes every ``n_ranks``-th minibatch, and ``shared_backward`` averages the
    gradients. Its hooks cannot be recorded, so only a process on its own replays its steps.
    """

    def __init__(
        self,
        objective: Objective,
        n_steps: int,
        lr: float,
        *,
        rank: int = 0,
        n_ranks: int = 1,
        shared_backward: Callable[[Tensor], object] | None = None,
    ) -> None:
        device = objective.weights.device
        self.objective, self.n_steps = objective, n_steps
        self.rank, self.n_ranks, self.backward = rank, n_ranks, shared_backward or Tensor.backward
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
        self.graph = None
        if device.type == "cuda" and shared_backward is None:
            self.graph = StepGraph(partial(self.take_step, run=side_by_side), device)
            for decoder in objective.decoders if n_steps >= STEPS_THAT_REPAY_COMPILING else ():
                decoder.compile()

    def run(self, shard: Shard) -> Tensor:
        """Go through a shard's minibatches, and give the mean of each term of the loss."""
        n_steps = -(-len(shard) // self.n_ranks)
        self.sums.zero_()
        # Each pass starts one minibatch further on, so that a minibatch does not always meet the same features.
        self.turn += 1
        for _ in range(n_steps):
            (self.graph or self.take_step)(shard)
        return self.sums / n_steps

    def take_step(self, shard: Shard, run: Runner = in_turn) -> None:
        """Update the weights from one minibatch."""
        progress = (self.step[0] + 0.5) / self.n_steps
        factor = torch.minimum(progress / WARM_UP_SHARE, 1 - progress).clamp_min(0)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"].copy_(peak * factor)
        self.optimizer.zero_grad()
        minibatch = (self.step * self.n_ranks + self.rank + self.turn) % len(shard)
        terms = self.objective(shard, minibatch, self.step, run)
        self.backward((terms * self.objective.weights).sum())
        self.optimizer.step()
        self.sums += terms.detach()
        self.step += 1
