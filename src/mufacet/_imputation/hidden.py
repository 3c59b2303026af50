"""The hidden layer of a decoder: non-linear units of the embedding, which all features of a modality share."""

import torch
from torch import Tensor
from torch.nn.functional import silu

N_UNITS = 32


def start_layer(embedding: Tensor) -> Tensor:
    """Give dimensions by units, with a last row of biases. Each unit responds to cells like a random one."""
    center = embedding.mean(0)
    directions = embedding[torch.randint(len(embedding), (N_UNITS,))] - center
    weight = directions.T / ((embedding - center) @ directions.T).std(0).clamp_min(1e-3)
    return torch.cat([weight, -(center @ weight)[None] - 0.5])


def hidden_units(embedding: Tensor, layer: Tensor) -> Tensor:
    """Give cells by units."""
    return silu(torch.addmm(layer[-1], embedding, layer[:-1]))
