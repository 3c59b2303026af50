"""The randomised SVD of a matrix that is known only through its products."""

from collections.abc import Callable

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]


def randomized_svd(times: Product, transposed_times: Product, start: Tensor, n_iter: int) -> tuple[Tensor, Tensor]:
    """Approximate a matrix A (n by m) by ``left @ right.T``, with the largest singular value first.

    ``times`` multiplies A by m rows and ``transposed_times`` multiplies its transpose by n. ``start`` (n by k) is
    random. ``left`` (n by k) is orthonormal, and ``right`` (m by k) has the singular values as its columns' lengths.

    References
    ----------
    Halko, Martinsson and Tropp (2011), Finding structure with randomness, SIAM Review 53: subspace iteration.
    """
    basis = start
    for _ in range(n_iter):
        basis = _orthonormal(times(transposed_times(basis)))
    span = transposed_times(basis)
    rotation = torch.linalg.eigh((span.T @ span).cpu().double()).eigenvectors.flip(1).to(span)
    return basis @ rotation, span @ rotation


def _orthonormal(columns: Tensor) -> Tensor:
    # MPS has no QR.
    return torch.linalg.qr(columns.cpu() if columns.is_mps else columns).Q.to(columns.device)
