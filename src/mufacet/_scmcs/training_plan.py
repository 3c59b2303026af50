"""Training through Lightning, which sees one shard of minibatches as one batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Self

import pandas as pd
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy
from scvi.train import Trainer
from torch import Tensor

from mufacet._checks import check_count, check_weight
from mufacet._data.chunk import Chunk
from mufacet._data.dataset import Dataset
from mufacet._embedding.joint import JointSpace
from mufacet._runtime import limits
from mufacet._runtime.progress import report
from mufacet._scmcs.objective import Objective
from mufacet._scmcs.shards import Shard, stream
from mufacet._scmcs.stepper import COOL_DOWN_STEPS, Stepper
from mufacet._scmcs.trainer import run_trainer

MAX_STEPS = 225
# Training ends when the held-out loss has fallen by less than this share in so many steps.
MIN_IMPROVEMENT = 0.02
PATIENCE_STEPS = 25
# The decoders need about this many steps, whatever the encoders do.
MIN_STEPS = 150
BATCH_SIZE = 256
# A GPU takes this many cells in less than twice the time.
CUDA_BATCH_SIZE = 2_048
MAX_BATCH_SIZE = 8_192
MIN_SAMPLE_SIZE = 100
MAX_EPOCHS = 100_000


@dataclass(frozen=True)
class TrainingOptions:
    """The arguments of :meth:`mufacet.SCMCS.train` that shape the result, and the cells in a shard."""

    max_epochs: int | None
    batch_size: int
    lr: float
    sample_size: int
    shard_size: int

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        device: torch.device,
        max_epochs: int | None,
        batch_size: int | None,
        lr: float,
        sample_size: int | None,
    ) -> Self:
        """Fill in the defaults. A GPU records a graph for each shard, so there they are as large as the sample."""
        if sample_size is not None:
            check_count("sample_size", sample_size, MIN_SAMPLE_SIZE)
        sample_size, is_cuda = max(dataset.sample_size(sample_size), MIN_SAMPLE_SIZE), device.type == "cuda"
        is_whole = is_cuda or dataset.n_cells <= sample_size
        shard_size = sample_size if is_whole else min(sample_size, dataset.cells_holding(limits.CHUNK_VALUES))
        default = CUDA_BATCH_SIZE if is_cuda else BATCH_SIZE
        return cls(max_epochs, default if batch_size is None else batch_size, lr, sample_size, shard_size)

    def __post_init__(self) -> None:
        if self.max_epochs is not None:
            check_count("max_epochs", self.max_epochs, 1, MAX_EPOCHS)
        check_count("batch_size", self.batch_size, 2, MAX_BATCH_SIZE)
        check_weight("lr", self.lr)

    def n_shards(self, n_cells: int) -> int:
        """Give the number of shards in an epoch."""
        return math.ceil(n_cells / self.shard_size)

    def steps_per_epoch(self, n_cells: int, n_ranks: int = 1) -> int:
        """Give the number of steps in an epoch."""
        n_shards = self.n_shards(n_cells)
        return n_shards * math.ceil(n_cells / n_shards / self.batch_size / n_ranks)

    def n_epochs(self, n_cells: int, n_steps: int = MAX_STEPS) -> int:
        """Give ``max_epochs``, or by default the fewest that make ``n_steps``: what a fit needs is steps."""
        return self.max_epochs or math.ceil(n_steps / self.steps_per_epoch(n_cells))


class TrainingPlan(LightningModule):
    """Runs the steps of each shard in turn, keeps the losses, and ends training when the held-out loss levels off."""

    def __init__(
        self,
        objective: Objective,
        joint: JointSpace,
        source: Dataset,
        sample: tuple[Chunk, Tensor],
        schedule: TrainingOptions,
        seed: int,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.objective, self.joint, self.source, self.sample = objective, joint, source, sample
        self.schedule, self.seed = schedule, seed
        # A buffer, because only the state comes back from the processes that Lightning spawns.
        n_epochs = schedule.n_epochs(source.n_cells, MAX_STEPS if objective.restorations else MIN_STEPS)
        shape = (n_epochs, schedule.n_shards(source.n_cells), len(objective.terms))
        self.losses: Tensor
        self.register_buffer("losses", objective.weights.new_full(shape, torch.nan))
        self.held_out: Tensor
        self.register_buffer("held_out", objective.weights.new_full((n_epochs,), torch.nan))
        self.last_epoch, self.checked = n_epochs - 1, (0, math.inf)
        self.encoders_end: int | None = None

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        """Build the stepper, now that the process and its device are known."""
        n_ranks = self.trainer.world_size
        n_steps = len(self.losses) * self.schedule.steps_per_epoch(self.source.n_cells, n_ranks)
        backward = None if isinstance(self.trainer.strategy, SingleDeviceStrategy) else self.manual_backward
        self.stepper = Stepper(
            self.objective, n_steps, self.schedule.lr, rank=self.global_rank, n_ranks=n_ranks, shared_backward=backward
        )
        return self.stepper.optimizers

    def on_train_start(self) -> None:
        """Put the data on the device."""
        (cells, points), blocks, batch_size = self.sample, self.objective.blocks, self.schedule.batch_size
        self.shards: Iterator[Shard]
        if len(cells) == self.source.n_cells:
            self.shards = repeat(Shard.of(cells, points.to(self.device), self.joint, blocks, batch_size, self.seed))
        else:
            epochs = range(self.seed, self.seed + len(self.losses))
            self.shards = stream(self.source, self.joint, blocks, self.schedule.shard_size, batch_size, epochs)
        self.train()

    def training_step(self, _: object, shard_number: int) -> None:
        """Train on the next shard."""
        terms = self.losses[self.current_epoch, shard_number] = self.stepper.run(next(self.shards))
        loss = terms @ self.objective.weights
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=1)
        if self.objective.restorations:
            self._validate(terms)
        if self.current_epoch >= self.last_epoch and shard_number == self.losses.shape[1] - 1:
            self.trainer.should_stop = True
        report("training", self.stepper.n_taken * len(self.losses) / self.stepper.n_steps / (self.last_epoch + 1))

    def _validate(self, terms: Tensor) -> None:
        """Record the held-out loss, and have the learning rate cool down once it has levelled off."""
        stepper, objective = self.stepper, self.objective
        loss = self.held_out[self.current_epoch] = objective.held_out()
        self.log("validation_loss", loss, on_step=False, on_epoch=True, batch_size=1)
        step, (checked_at, before) = stepper.n_taken, self.checked
        if self.encoders_end is not None:
            # Several processes must all give every parameter a gradient.
            if step >= self.encoders_end and self.trainer.world_size == 1:
                objective.settled = list(terms[-len(objective.restorations) :])
        elif step - checked_at >= PATIENCE_STEPS:
            self.checked = step, float(loss)
            if self.checked[1] > (1 - MIN_IMPROVEMENT) * before:
                self._finish_at(max(step + COOL_DOWN_STEPS, MIN_STEPS))

    def _finish_at(self, step: int) -> None:
        """Stop the count encoders at a step, and by default all training at the end of its epoch."""
        per_epoch = self.stepper.n_steps // len(self.losses)
        self.encoders_end = min(step, self.stepper.n_steps)
        if self.schedule.max_epochs is None:
            wanted = max(math.ceil(self.encoders_end / per_epoch), self.trainer.min_epochs or 0)
            self.last_epoch = min(wanted - 1, self.last_epoch)
        self.stepper.ends.copy_(torch.tensor([self.encoders_end, (self.last_epoch + 1) * per_epoch]))

    def on_train_end(self) -> None:
        """Average the processes' losses, and free the device: Lightning's objects linger until they are collected."""
        self.losses.copy_(self.trainer.strategy.reduce(self.losses))
        self.stepper.graph = None
        del self.shards, self.sample

    def history(self) -> pd.DataFrame:
        """Give each finished epoch's mean of the loss and of its terms, a cell, and its last held-out loss."""
        means = self.losses.nanmean(1).cpu()
        table = pd.DataFrame(means.numpy(), columns=self.objective.terms).rename_axis("epoch")
        table.insert(0, "train_loss", (means @ self.objective.weights.cpu()).numpy())
        if self.objective.restorations:
            table.insert(1, "validation_loss", self.held_out.cpu().numpy())
        return table.dropna(how="all")

    def fit(self, device: torch.device, **trainer_kwargs: Any) -> Trainer:
        """Train. An interrupt ends training early and keeps the weights that were reached."""
        trainer = run_trainer(self, device, len(self.losses), self.losses.shape[1], trainer_kwargs)
        # Lightning leaves the weights on the host.
        self.to(device)
        return trainer
