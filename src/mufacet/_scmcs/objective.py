"""The training loss of one minibatch (equation 17)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mufacet._data.chunk import Chunk
from mufacet._imputation.basis import design_of
from mufacet._runtime.devices import pick
from mufacet._scmcs.decoder import Decoder
from mufacet._scmcs.losses import contrastive_loss, discriminator_loss
from mufacet._scmcs.module import SCMCSModule
from mufacet._scmcs.restoration import Restoration
from mufacet._scmcs.shards import Shard

# Noise added in training, as a share of the standard deviation of the noise that a component already holds.
NOISE = 0.5

# Takes jobs that are independent of one another and the tensors that they read, and gives their results.
Runner = Callable[[Sequence[Callable[[], Tensor]], Sequence[Tensor]], list[Tensor]]


def in_turn(jobs: Sequence[Callable[[], Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run jobs one after another."""
    return [job() for job in jobs]


class Objective(nn.Module):
    """The network under training, with the decoders that only training needs."""

    def __init__(self, module: SCMCSModule, cells: Chunk, points: Tensor, restorations: dict[str, Restoration]) -> None:
        super().__init__()
        settings, joint = module.settings, module.joint
        self.fusion = module.fusion
        design = design_of(cells, points.device)
        self.n_design_columns = design.n_columns
        with torch.no_grad():
            embedding = self.fusion.linear(points)
        self.decoders: Any = nn.ModuleList(
            Decoder(name, cells, design, embedding, pca.normalizer, count_likelihood=settings.count_likelihoods)
            for name, pca in joint.pcas.items()
        )
        weights = {f"reconstruction_{name}": settings.likelihood_weights.get(name, 1.0) for name in joint.names}
        if len(joint.names) > 1:
            extra = {"discriminator": settings.discriminator_weight, "contrastive": settings.contrastive_weight}
            weights |= {name: weight for name, weight in extra.items() if weight > 0}
        # Restoration alone trains the count encoders, so its weight only sets the unit of the held-out loss.
        shares = joint.modality_weights()
        weights |= {f"restoration_{name}": shares[name] for name in restorations}
        self.restorations: Any = nn.ModuleList(restorations.values())
        self.settled: list[Tensor] | None = None
        self.terms = list(weights)
        self.fusion.discriminator.requires_grad_("discriminator" in self.terms)
        self.weights: Tensor
        self.register_buffer("weights", points.new_tensor(list(weights.values())))
        self.noise_scale: Tensor
        self.register_buffer("noise_scale", NOISE * joint.weights * (1 - joint.reliability).sqrt())

    @property
    def blocks(self) -> list[np.ndarray]:
        """Each modality's blocks of features."""
        return [decoder.blocks for decoder in self.decoders]

    def held_out(self) -> Tensor:
        """Give the count encoders' weighted error on disturbed copies of cells that they do not train on."""
        errors = torch.stack([restoration.held_out() for restoration in self.restorations])
        return errors @ self.weights[-len(errors) :]

    def forward(self, shard: Shard, minibatch: Tensor, step: Tensor, turn: Tensor, run: Runner = in_turn) -> Tensor:
        """Give each term of the loss. Shapes are fixed and no value is read, so a GPU can replay it as a graph.

        ``turn`` counts the minibatches of all processes. Once the count encoders have finished, their terms are the
        ``settled`` ones.
        """
        jobs, inputs = self.fusion_jobs(shard, minibatch, step)
        return torch.stack([*run([*jobs, *self.encoder_jobs(turn)], [*inputs, turn]), *(self.settled or ())])

    def encoder_jobs(self, turn: Tensor) -> list[Callable[[], Tensor]]:
        """List the count encoders' terms, which share no parameter with the others."""
        return [partial(restoration, turn) for restoration in self.restorations if self.settled is None]

    def fusion_jobs(
        self, shard: Shard, minibatch: Tensor, step: Tensor
    ) -> tuple[list[Callable[[], Tensor]], list[Tensor]]:
        """Run the fusion, and list the terms that follow from it, with the tensors that they read."""
        points = pick(shard.points, minibatch)
        # With noise added, the network gains by removing noise, not by passing it on.
        fused = self.fusion(torch.addcmul(points, torch.randn_like(points), self.noise_scale))
        design = points.new_zeros(len(points), self.n_design_columns)
        design.scatter_(1, pick(shard.design_columns, minibatch), pick(shard.design_values, minibatch))
        terms: list[Callable[[], Tensor]] = [
            partial(decoder, fused.embedding, design, observed, minibatch, step)
            for decoder, observed in zip(self.decoders, shard.observed, strict=True)
        ]
        measured = torch.stack([pick(observed.panel, minibatch) > 0 for observed in shard.observed]).to(points)
        if "discriminator" in self.terms:
            terms.append(lambda: discriminator_loss(self.fusion.discriminator(fused.individual), measured))
        if "contrastive" in self.terms:
            terms.append(lambda: contrastive_loss(fused.shared, measured))
        return terms, [*fused, design, measured, minibatch]
