"""How far each modality can be trusted in each batch, by whether it follows what the other modalities predict."""

from copy import deepcopy
from typing import Self

import torch
from torch import Tensor

from mufacet._fitted import Fitted

MIN_CELLS = 30
RIDGE = 0.1
# The slope of a modality on its prediction is 1 in an average batch. Trust falls from the first slope on, and the
# modality is set aside below the second.
FULL_SLOPE = 0.5
FAILED_SLOPE = 0.25
# A batch is judged only if the other modalities show this share of the usual variety. A sorted library shows none.
MIN_VARIETY = 0.4
# A modality is judged only if the others predict this share of it in an average batch.
MIN_PREDICTABLE = 0.02


class SampleQuality(Fitted):
    """Each batch's trust in each modality, from 0 to 1, and its usual log depth there.

    Points are cells by dimensions, ``measured`` and ``log_depth`` are cells by modalities, and ``batch`` holds codes.
    """

    blocks: Tensor  # dimensions x modalities
    noise: Tensor  # each column's variance of noise
    covariance: Tensor  # within batches
    usual_depth: Tensor
    trust: Tensor  # batches x modalities
    depths: Tensor  # batches x modalities

    def __init__(self) -> None:
        super().__init__("blocks", "noise", "covariance", "usual_depth", "trust", "depths")

    def fit(
        self,
        points: Tensor,
        blocks: Tensor,
        noise: Tensor,
        measured: Tensor,
        log_depth: Tensor,
        batch: Tensor,
        *,
        judge: bool,
    ) -> None:
        """Learn how the modalities vary together within batches, and ``judge`` each batch by that."""
        self.blocks, self.noise = blocks, noise
        known = measured.float() @ blocks.T
        centered = torch.zeros_like(points)
        for level in batch.unique().tolist():
            rows = batch == level
            centered[rows] = _centered(points[rows], known[rows])
        # Dividing by the root of each column's cells keeps the matrix positive where cells lack modalities.
        centered /= known.sum(0).clamp_min(1).sqrt()
        # A covariance of zero predicts nothing, so that every batch is trusted, here and in queries.
        self.covariance = centered.T @ centered * judge
        self.usual_depth = (log_depth * measured).sum(0) / measured.sum(0).clamp_min(1)
        self.trust = self.depths = points.new_zeros(0, blocks.shape[1])
        self._add_batches(points, measured, log_depth, batch)
        # A modality that is set aside must be left in some batch, from which it can be filled in.
        self.trust[:, ~(measured & (self.trust[batch] > 0)).any(0)] = 1

    def adapted(self, points: Tensor, measured: Tensor, log_depth: Tensor, batch: Tensor, n_seen: int) -> Self:
        """Give a copy that has also judged the batches from ``n_seen`` on."""
        if not len(self.covariance):
            return self
        copy = deepcopy(self)
        copy.trust, copy.depths = self.trust[:n_seen], self.depths[:n_seen]
        copy._add_batches(points, measured, log_depth, batch)
        return copy

    def of(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Give each cell's trust and usual log depth. A batch that was not judged is taken to be an average one."""
        rows = batch.clamp_max(len(self.trust))
        trust = torch.cat([self.trust, torch.ones_like(self.usual_depth)[None]])
        return trust[rows], torch.cat([self.depths, self.usual_depth[None]])[rows]

    def _add_batches(self, points: Tensor, measured: Tensor, log_depth: Tensor, batch: Tensor) -> None:
        trust, depths = [*self.trust], [*self.depths]
        maps: dict[tuple[bool, ...], list[tuple[Tensor, Tensor]]] = {}
        for level in range(len(trust), int(batch.max()) + 1):
            rows = batch == level
            n_cells, own = measured[rows].sum(0), torch.ones_like(self.usual_depth)
            # One average cell is added, so that a batch of one shallow cell is still seen to be shallow.
            depths.append(((log_depth[rows] * measured[rows]).sum(0) + self.usual_depth) / (n_cells + 1))
            present = n_cells >= MIN_CELLS
            rows &= measured[:, present].all(1)
            if present.sum() > 1 and rows.sum() >= MIN_CELLS:
                key = tuple(present.tolist())
                maps[key] = maps.get(key) or self._regressions(present.cpu())
                own[present] = self._judge(points[rows], maps[key]).to(own)
            trust.append(own)
        self.trust, self.depths = torch.stack(trust), torch.stack(depths)

    def _regressions(self, present: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Give each present modality's columns, and the map (dimensions by those columns) that predicts it."""
        covariance, blocks = self.covariance.cpu().double(), self.blocks.cpu().T.bool()
        maps = []
        for own in blocks[present]:
            others = blocks[present].any(0) & ~own
            gram = covariance[others][:, others]
            coefficients = torch.zeros_like(covariance[:, own])
            penalty = (RIDGE * gram.diagonal().mean() + 1e-20) * torch.eye(len(gram))
            coefficients[others] = torch.linalg.solve(gram + penalty, covariance[others][:, own])
            maps.append((own, coefficients))
        return maps

    def _judge(self, points: Tensor, maps: list[tuple[Tensor, Tensor]]) -> Tensor:
        points, covariance, noise = (x.cpu().double() for x in (points - points.mean(0), self.covariance, self.noise))
        slopes, varieties = [], []
        for own, coefficients in maps:
            predicted = points @ coefficients
            products, energy = (predicted * points[:, own]).sum(1), predicted.square().sum(1).mean().clamp_min(1e-30)
            # The slope gets the benefit of three standard errors.
            slopes.append((products.mean() + 3 * products.std() / len(points) ** 0.5) / energy)
            by_noise, usual = noise @ coefficients.square().sum(1), (coefficients * (covariance @ coefficients)).sum()
            is_predictable = usual > MIN_PREDICTABLE * covariance.diagonal()[own].sum() + 1e-10
            varieties.append(
                is_predictable * (energy - by_noise) / (usual - by_noise).maximum(usual / 4).clamp_min(1e-30)
            )
        slope, variety = torch.stack(slopes), torch.stack(varieties)
        # Disagreement is mutual. The modality that has failed shows little variety, so the one that is predicted to
        # vary least is the sound one.
        judged = (variety > MIN_VARIETY) & (variety > variety.min())
        return torch.where(judged, (slope / FULL_SLOPE).clamp_max(1).square() * (slope >= FAILED_SLOPE), 1).float()


def _centered(points: Tensor, known: Tensor) -> Tensor:
    return (points - (points * known).sum(0) / known.sum(0).clamp_min(1)) * known
