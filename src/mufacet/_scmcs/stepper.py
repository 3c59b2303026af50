"""Optimisation steps that need nothing from the host."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mufacet._scmcs.cuda import StepGraph, side_by_side
from mufacet._scmcs.objective import Objective, Runner, in_turn
from mufacet._scmcs.shards import Shard

WARM_UP_STEPS = 15
# The learning rate falls to zero over this many steps.
COOL_DOWN_STEPS = 150
# The count encoders' learning rate, as a multiple of the fusion's.
ENCODER_SPEED = 4.0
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
        groups = [(list(objective.fusion.parameters()), 1.0, 0.0)]
        groups += [(list(decoder.parameters()), decoder.speed, 0.0) for decoder in objective.decoders]
        if objective.restorations:
            readers = [restoration.encoder.from_values for restoration in objective.restorations]
            others = [weight for name, weight in objective.restorations.named_parameters() if "from_values" not in name]
            groups += [(readers, ENCODER_SPEED, WEIGHT_DECAY), (others, ENCODER_SPEED, 0.0)]
        self.peak_rates = [lr * speed for _, speed, _ in groups]
        self.optimizer = torch.optim.AdamW(
            [
                {"params": weights, "lr": torch.zeros((), device=device), "weight_decay": decay}
                for weights, _, decay in groups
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
        self.n_taken += n_steps
        return self.sums / n_steps

    def take_step(self, shard: Shard, run: Runner = in_turn) -> None:
        """Update the weights from one minibatch."""
        now, cool_down = self.step + 0.5, min(COOL_DOWN_STEPS, self.n_steps)
        of_encoders, of_rest = torch.minimum(
            now / min(WARM_UP_STEPS, self.n_steps / 10), (self.ends - now) / cool_down
        ).clamp(0, 1)
        for number, (group, peak) in enumerate(zip(self.optimizer.param_groups, self.peak_rates, strict=True)):
            group["lr"].copy_(peak * (of_rest if number <= len(self.objective.decoders) else of_encoders))
        self.optimizer.zero_grad()
        turn = self.step * self.n_ranks + self.rank
        terms = self.objective(shard, (turn + self.turn) % len(shard), self.step, turn, run)
        self.backward((terms * self.objective.weights).sum())
        self.optimizer.step()
        self.sums += terms.detach()
        self.step += 1
