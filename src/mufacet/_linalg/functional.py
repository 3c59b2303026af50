"""Small functions of dense tensors."""

from torch import Tensor


def floored_softmax(scores: Tensor) -> Tensor:
    """Take the softmax of the last axis, keeping clear of subnormal numbers, on which a CPU is many times slower."""
    shifted = scores - scores.detach().amax(-1, keepdim=True)
    # Unseen by autograd, which loses nothing: the gradient of a floored entry is as small as its weight.
    shifted.detach().clamp_min_(-30)
    return shifted.softmax(-1)


def on_sphere(points: Tensor) -> Tensor:
    """Scale centred points of unit mean square to about unit length: their distance from the centre follows depth."""
    return points / (points.square().sum(1, keepdim=True) + 0.05).sqrt()
