"""The part of a modality's encoder that reads its counts (equation 1)."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from mufacet._data.chunk import Counts
from mufacet._embedding.pca import PCA
from mufacet._linalg.sparse import SparseMatrix
from mufacet._scmcs.disturbance import MAX_DRIFT

N_HIDDEN = 128
# The components hold all features. The hidden layer reads at most this many, so a step costs the same at any width.
MAX_READ = 2_048
# The lengths of a typical cell's values and of its scores as the hidden layer gets them.
VALUE_LENGTH = 4.0
SCORE_LENGTH = 4.0
# The strength of the correction for cells that lack nothing and have not drifted.
MIN_STRENGTH = 0.1


class Reading(NamedTuple):
    """What an encoder is given of some cells.

    ``values`` is cells by the features that it reads, and ``centers`` panels by those: the means, or zero where a
    feature was not measured. ``scores`` is cells by components. ``context`` holds each cell's log coverage of the
    components, its log relative depth and its drift.
    """

    values: SparseMatrix
    centers: Tensor
    panel: Tensor
    scores: Tensor
    context: Tensor


class CountEncoder(nn.Module):
    """Gives a cell's clean scores in all modalities from the counts of one, which has the joint columns ``own``.

    It adds a perceptron's correction to the linear scores, and starts out adding nothing.
    """

    read: Tensor
    emphasis: Tensor
    value_scale: Tensor

    def __init__(self, own: slice, n_columns: int) -> None:
        super().__init__()
        self.own, width = own, own.stop - own.start
        self.register_buffer("read", torch.zeros(0, dtype=torch.long))
        self.register_buffer("emphasis", torch.zeros(width))
        self.register_buffer("value_scale", torch.ones(()))
        self.from_values = nn.Parameter(torch.zeros(0, N_HIDDEN))
        self.from_scores = nn.Linear(width + 3, N_HIDDEN)
        self.hidden = nn.Linear(N_HIDDEN, N_HIDDEN)
        self.stretch = nn.Linear(3, width)
        self.output = nn.Linear(N_HIDDEN, n_columns)
        for parameter in (*self.stretch.parameters(), *self.output.parameters()):
            nn.init.zeros_(parameter)

    def start_from(self, pca: PCA, weights: Tensor) -> None:
        """Choose to read the features on which the components lean most, given the ``weights`` of the joint columns."""
        emphasis = weights[self.own] + 1e-12
        emphasis = emphasis / emphasis.norm()
        read = (pca.loadings * emphasis).square().sum(1).argsort(descending=True, stable=True)[:MAX_READ]
        self._resize(len(read))
        self.read, self.emphasis = read.sort().values, emphasis
        variance = pca.loadings[read].square().sum(0) @ pca.variances + len(read) * pca.noise
        self.value_scale = VALUE_LENGTH / variance.clamp_min(1e-12).sqrt()

    def _resize(self, n_read: int) -> None:
        self.read = self.read.new_zeros(n_read)
        self.from_values = nn.Parameter(self.emphasis.new_zeros(n_read, N_HIDDEN))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if len(read := state_dict.get(f"{prefix}read", self.read)) != len(self.read):
            self._resize(len(read))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def reading(self, pca: PCA, counts: Counts, drift: np.ndarray) -> Reading:
        """Normalise some cells' counts. ``drift`` is the standard deviation of the log gains of each cell's study."""
        normalizer, device = pca.normalizer, self.read.device
        values = normalizer.transform(counts)
        scores = pca.transform(counts, values)
        panels = scores.new_tensor(counts.panels[:, normalizer.features.numpy(force=True)])
        panel = torch.as_tensor(counts.panel.clip(min=0).astype(np.int64), device=device)
        leverage = (pca.loadings * self.emphasis).square().sum(1)
        coverage = (panels @ leverage / leverage.sum().clamp_min(1e-30)).clamp(0.01, 1)
        depth = scores.new_tensor(normalizer.depth(counts)) / normalizer.abundance.sum()
        context = [coverage[panel].log(), depth.clamp(0.02, 50).log(), scores.new_tensor(drift.clip(max=MAX_DRIFT))]
        read = values.take_columns(self.read.numpy(force=True)).stored()
        return Reading(read, (panels * pca.mean)[:, self.read], panel, scores, torch.stack(context, dim=1))

    def encode(self, pca: PCA, counts: Counts, drift: np.ndarray) -> Tensor:
        """Give cells by joint columns, with zeros for the cells that lack this modality."""
        if not counts.measured.any():
            return self.emphasis.new_zeros(len(drift), self.output.out_features)
        values, centers, panel, scores, context = self.reading(pca, counts, drift)
        product = values @ self.from_values - (centers @ self.from_values)[panel]
        return self(product, scores, context) * scores.new_tensor(counts.measured)[:, None]

    def forward(self, product: Tensor, scores: Tensor, context: Tensor) -> Tensor:
        """Encode cells whose centred values have been multiplied by ``from_values``."""
        coverage, drift = context[:, :1].exp(), context[:, 2:]
        hidden = self.from_scores(torch.cat([scores * (SCORE_LENGTH * self.emphasis), context / 2], dim=1))
        hidden = silu(layer_norm(torch.addcmul(hidden, product, self.value_scale * coverage.rsqrt()), (N_HIDDEN,)))
        output = 0.5 * self.output(hidden + silu(self.hidden(hidden)))
        strength = (MIN_STRENGTH + 1 - coverage + drift / MAX_DRIFT).clamp_max(1)
        own = scores + strength * torch.addcmul(output[:, self.own], scores, self.stretch(context / 2))
        return torch.cat([output[:, : self.own.start], own, output[:, self.own.stop :]], dim=1)


def columns_of(widths: list[int]) -> list[slice]:
    """Give each modality's columns in the joint space."""
    ends = np.cumsum(widths).tolist()
    return [slice(end - width, end) for end, width in zip(ends, widths, strict=True)]
