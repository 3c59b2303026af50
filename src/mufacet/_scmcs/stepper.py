"""Optimisation steps that need nothing from the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mufacet._runtime.threads import parallel_map
from mufacet._scmcs.cuda import StepGraph, side_by_side
from mufacet._scmcs.objective import Objective, Runner, in_turn
from mufacet._scmcs.shards import Shard

WARM_UP_STEPS = 15
# The learning rate falls to zero over this many steps.
COOL_DOWN_STEPS = 75
# The count encoders' learning rate, as a multiple of the fusion's.
ENCODER_SPEED = 8.0
# Without this decay of the weights that read counts, an encoder learns a few thousand cells by heart.
WEIGHT_DECAY = 10.0
# From here on, the time saved by fusing the likelihoods is more than compiling them takes.
STEPS_THAT_REPAY_COMPILING = 40_000


class Stepper:
    """Takes steps whose minibatch, block of features and learning rate all follow from counters on the device.

    Process ``rank`` of ``n_ranks`` takes every ``n_ranks``-th minibatch, and ``shared_backward`` averages the
    gradients. Its hooks cannot be recorded, so only a process on its own replays its steps.

    ``ends`` holds the steps at which the count encoders, and all else, stop learning.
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
        self.n_taken = 0
        self.turn = torch.zeros_like(self.step)
        self.sums = torch.zeros_like(objective.weights)
        self.ends = torch.full((2,), n_steps, device=device)
        # Each group has its parameters, its multiple of the learning rate, and its weight decay.
        of_fusion = [(list(objective.fusion.parameters()), 1.0, 0.0)]
        of_fusion += [(list(decoder.parameters()), decoder.speed, 0.0) for decoder in objective.decoders]
        self.optimizers = [_optimizer(of_fusion, lr, device)]
        if objective.restorations:
            readers = [restoration.encoder.from_values for restoration in objective.restorations]
            others = [weight for name, weight in objective.restorations.named_parameters() if "from_values" not in name]
            of_encoders = [(readers, ENCODER_SPEED, WEIGHT_DECAY), (others, ENCODER_SPEED, 0.0)]
            self.optimizers.append(_optimizer(of_encoders, lr, device))
        self.is_threaded = device.type == "cpu" and shared_backward is None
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
        if self.is_threaded:
            # The fusion and the count encoders share nothing, so each takes all its steps on a thread of its own.
            list(parallel_map(partial(self._run_part, shard, n_steps), range(len(self.optimizers))))
            self.step += n_steps
        else:
            for _ in range(n_steps):
                (self.graph or self.take_step)(shard)
        self.n_taken += n_steps
        return self.sums / n_steps

    def take_step(self, shard: Shard, run: Runner = in_turn) -> None:
        """Update all weights from one minibatch."""
        for part in range(len(self.optimizers)):
            self._prepare(part, self.step)
        turn = self.step * self.n_ranks + self.rank
        terms = self.objective(shard, (turn + self.turn) % len(shard), self.step, turn, run)
        self.backward((terms * self.objective.weights).sum())
        for optimizer in self.optimizers:
            optimizer.step()
        self.sums += terms.detach()
        self.step += 1

    def _run_part(self, shard: Shard, n_steps: int, part: int) -> None:
        """Take the steps of the fusion (part 0) or of the count encoders (part 1)."""
        objective, n_fused = self.objective, len(self.sums) - len(self.objective.restorations)
        own = slice(n_fused, None) if part else slice(n_fused)
        if part and objective.settled is not None:
            self.sums[own] = n_steps * torch.stack(objective.settled)
            return
        for step in self.step + torch.arange(n_steps)[:, None]:
            self._prepare(part, step)
            minibatch = (step + self.turn) % len(shard)
            jobs = objective.encoder_jobs(step) if part else objective.fusion_jobs(shard, minibatch, step)[0]
            terms = torch.stack([job() for job in jobs])
            (terms @ objective.weights[own]).backward()
            self.optimizers[part].step()
            self.sums[own] += terms.detach()

    def _prepare(self, part: int, step: Tensor) -> None:
        """Clear a part's gradients, and set its learning rates, which warm up and cool down."""
        now, end = step[0] + 0.5, self.ends[1 - part]
        warm, cool = now / min(WARM_UP_STEPS, self.n_steps / 10), (end - now) / min(COOL_DOWN_STEPS, self.n_steps)
        factor = torch.minimum(warm, cool).clamp(0, 1)
        for group in self.optimizers[part].param_groups:
            group["lr"].copy_(group["peak"] * factor)
        self.optimizers[part].zero_grad()


def _optimizer(groups: list[tuple[list[Any], float, float]], lr: float, device: torch.device) -> torch.optim.Optimizer:
    settings = [
        {"params": weights, "lr": torch.zeros((), device=device), "peak": lr * speed, "weight_decay": decay}
        for weights, speed, decay in groups
    ]
    return torch.optim.AdamW(settings, betas=(0.9, 0.99), fused=device.type != "mps", capturable=device.type == "cuda")
