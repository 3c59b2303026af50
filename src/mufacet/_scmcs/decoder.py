"""The decoder that training fits to one modality's counts (equations 9-16)."""

import torch
from torch import Tensor, nn

from mufacet._data.chunk import Chunk
from mufacet._embedding.design import DesignMatrix
from mufacet._embedding.features import cells_per_feature
from mufacet._embedding.normalization import Normalizer
from mufacet._imputation.hidden import N_UNITS, hidden_units, start_layer
from mufacet._imputation.readout import targets
from mufacet._runtime.devices import pick
from mufacet._scmcs.likelihoods import BERNOULLI, NEGATIVE_BINOMIAL, SQUARED_ERROR, ZINB
from mufacet._scmcs.shards import Observed, exposure
from mufacet._scmcs.tiles import deal_features

LIKELIHOODS = {"rna": ZINB, "atac": BERNOULLI, "adt": NEGATIVE_BINOMIAL}
BLOCK_WIDTH = {"rna": 512, "atac": 1_024, "adt": 512}
# A block is met too seldom to learn if there are more. Blocks are alike, so these stand for all selected features.
MAX_BLOCKS = 8
# Learning rates as multiples of the encoders'. A peak is open in so few cells of a minibatch that long steps are noise.
SPEED = {"rna": 20.0, "atac": 4.0, "adt": 20.0}
# Counts' worth of doubt in a feature's first slopes.
PRIOR_COUNTS = 20.0


class Decoder(nn.Module):
    """A hidden layer on the embedding, and heads from both to each parameter of a likelihood.

    A step decodes one block of features. The mean also follows the cell's depth and covariates, so that the embedding
    need not.
    """

    def __init__(
        self,
        name: str,
        cells: Chunk,
        design: DesignMatrix,
        embedding: Tensor,
        normalizer: Normalizer,
        *,
        count_likelihood: bool,
    ) -> None:
        super().__init__()
        counts = cells.counts[name]
        self.speed = SPEED[counts.kind]
        self.likelihood = LIKELIHOODS[counts.kind] if count_likelihood else SQUARED_ERROR
        features, detected = normalizer.features.numpy(force=True), counts.on(embedding.device).column_lengths()
        blocks = deal_features(features, detected[features], BLOCK_WIDTH[counts.kind])
        self.blocks, self.n_all_blocks = blocks[:MAX_BLOCKS], len(blocks)
        matrix = targets(counts, embedding.device, self.blocks.ravel())

        # For Gaussian embeddings and Poisson counts these moments are the maximum likelihood, so few steps remain.
        depth = exposure(counts, normalizer)
        totals = embedding.new_tensor(matrix.column_sums() + 1e-3)[:, None]
        rates = totals / embedding.new_tensor(cells_per_feature(counts, depth)[self.blocks.ravel()] + 1e-3)[:, None]
        weights = embedding.new_tensor(depth / depth.sum())
        center = weights @ embedding
        centered = embedding - center
        covariance = (centered.T * weights) @ centered + 0.01 * torch.eye(len(center), device=center.device)
        slopes = torch.linalg.solve(covariance, (matrix.T @ centered).T).T / (totals + PRIOR_COUNTS)
        spread = ((slopes @ covariance) * slopes).sum(1, keepdim=True)
        # A marker of a rare type is far from Gaussian, and its slopes would overshoot.
        slopes = slopes / (1 + spread / 4).sqrt()
        intercepts = rates.log() - (slopes @ center)[:, None] - 0.5 * spread / (1 + spread / 4)

        self.hidden = nn.Parameter(start_layer(embedding))
        heads = [torch.cat([slopes, slopes.new_zeros(len(slopes), N_UNITS), intercepts], dim=1)]
        for start in self.likelihood.starts:
            heads.append(torch.zeros_like(heads[0]))
            heads[-1][:, -1] = start
        # Blocks by parameters by inputs by features.
        self.heads = nn.Parameter(torch.stack(heads).unflatten(1, self.blocks.shape).permute(1, 0, 3, 2).contiguous())
        shape = (len(self.blocks), design.n_columns, self.blocks.shape[1])
        self.effects = nn.Parameter(embedding.new_zeros(shape)) if design.n_columns else None

    def forward(self, embedding: Tensor, design: Tensor, observed: Observed, minibatch: Tensor, step: Tensor) -> Tensor:
        """Estimate the negative log likelihood of a cell from the block of features whose turn it is."""
        block = step % len(self.blocks)
        inputs = nn.functional.pad(
            torch.cat([embedding, hidden_units(embedding, self.hidden)], dim=1), (0, 1), value=1.0
        )
        first, *others = (inputs @ head for head in pick(self.heads, block))
        first = first + pick(observed.log_depth, minibatch)[:, None]
        if self.effects is not None:
            first = torch.addmm(first, design, pick(self.effects, block))
        mask = pick(observed.panels, block).index_select(0, pick(observed.panel, minibatch))
        # A clamp whose gradient takes one pass, not four.
        parameters = [first, *(nn.functional.hardtanh(other, -12, 8) for other in others)]
        total = self.likelihood.log_likelihood(parameters, *observed.tiles.entries(minibatch, block), mask)
        return total * (-self.n_all_blocks / len(embedding))
