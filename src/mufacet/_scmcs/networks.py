"""The networks that turn each modality's components into one co-embedding (equations 1-8)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mufacet._fitted import Fitted
from mufacet._linalg.functional import floored_softmax
from mufacet._scmcs.options import NetworkOptions

# The root mean square length of an embedding at the start.
SPREAD = 4.0


def two_layers(n_in: int, n_hidden: int, n_out: int, *, silent: bool = False) -> nn.Sequential:
    """Build a two-layer perceptron; a silent one starts out giving zeros."""
    last = nn.Linear(n_hidden, n_out)
    if silent:
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(n_in, n_hidden), nn.SiLU(), last)


class Encoder(nn.Module):
    """A linear map with a learned non-linear correction (equation 1)."""

    def __init__(self, n_in: int, n_hidden: int, n_latent: int) -> None:
        super().__init__()
        self.linear = nn.Linear(n_in, n_latent, bias=False)
        self.correction = two_layers(n_in, n_hidden, n_latent, silent=True)

    def forward(self, components: Tensor) -> Tensor:
        return self.linear(components) + self.correction(components)


class CellAttention(Fitted):
    """Attention across cells within each modality (equations 2 and 3), mixed into the cell's own embedding.

    In training a cell attends to its minibatch. Afterwards it attends to itself and to a fixed bank of cells, which
    together weigh as much as a minibatch did.
    """

    bank: Tensor
    bank_log_weight: Tensor

    def __init__(self, n_modalities: int) -> None:
        super().__init__("bank", "bank_log_weight")
        self.log_sharpness = nn.Parameter(torch.ones(n_modalities, 1, 1))
        self.gate = nn.Parameter(torch.full((n_modalities, 1, 1), -1.0))

    def remember(self, encoded: Tensor, batch_size: int) -> None:
        """Store the bank."""
        self.bank = encoded.detach().contiguous()
        self.bank_log_weight = encoded.new_tensor(math.log(max(batch_size - 1, 1) / encoded.shape[1]))

    def forward(self, encoded: Tensor) -> Tensor:
        keys = encoded if self.training else self.bank
        sharpness = self.log_sharpness.exp()
        # Less half the key's squared length, a dot product ranks cells by distance; alone it favours extreme cells.
        scores = torch.baddbmm(-0.5 * sharpness * keys.square().sum(2)[:, None], encoded * sharpness, keys.mT)
        if self.training:
            attended = (scores.softmax(2) if scores.is_cuda else floored_softmax(scores)) @ keys
        else:
            own = 0.5 * sharpness * encoded.square().sum(2, keepdim=True) - self.bank_log_weight
            weights = floored_softmax(torch.cat([own, scores], dim=2))
            attended = weights[..., :1] * encoded + weights[..., 1:] @ keys
        return torch.lerp(encoded, attended, self.gate.sigmoid())


class Fused(NamedTuple):
    """The co-embedding, and its individual and shared parts as modalities by cells by dimensions."""

    embedding: Tensor
    individual: Tensor
    shared: Tensor


class Fusion(nn.Module):
    """Encoders, attention, the shared perceptron and their sum, with the modality discriminator."""

    def __init__(self, widths: list[int], scales: list[float], settings: NetworkOptions) -> None:
        super().__init__()
        n_modalities, n_hidden, n_latent = len(widths), settings.n_hidden, settings.n_latent
        self.widths = widths
        self.encoders = nn.ModuleList(Encoder(width, n_hidden, n_latent) for width in widths)
        self.attention = CellAttention(n_modalities) if settings.attention else None
        self.shared = two_layers(n_latent, n_hidden, n_latent)
        self.common = two_layers(n_modalities * n_latent, n_hidden, n_latent, silent=True)
        self.discriminator = two_layers(n_latent, n_hidden, n_modalities)
        self.scales: Tensor
        self.register_buffer("scales", torch.tensor(scales)[:, None, None])

    @torch.no_grad()
    def start_from(self, points: Tensor) -> None:
        """Set the linear maps so that their sum gives the points' principal components."""
        _, axes = torch.linalg.eigh((points.T @ points).cpu().double())
        for encoder, part in zip(self.encoders, axes.flip(1).split(self.widths), strict=True):
            weight = encoder.get_parameter("linear.weight").zero_()
            weight[: part.shape[1]] = part.T[: len(weight)]

    def linear(self, points: Tensor) -> Tensor:
        """Give the co-embedding without attention or commonality."""
        return (self.scales * self.encode(points)).sum(0)

    def encode(self, points: Tensor) -> Tensor:
        """Give each modality's own embedding, as modalities by cells by dimensions."""
        parts = (SPREAD * points).split(self.widths, dim=1)
        return torch.stack([encoder(part) for encoder, part in zip(self.encoders, parts, strict=True)])

    def forward(self, points: Tensor) -> Fused:
        encoded = self.encode(points)
        individual = encoded if self.attention is None else self.attention(encoded)
        shared = self.shared(encoded).softmax(2)
        common = self.common(shared.transpose(0, 1).flatten(1))
        return Fused(common + (self.scales * individual).sum(0), individual, shared)
