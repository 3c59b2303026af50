"""Where tensors live, and how much is worked on at once."""

from collections.abc import Iterator

import torch

BLOCK_ELEMENTS = 2**22


def resolve_device(accelerator: str) -> torch.device:
    """Turn an accelerator's name, as scvi-tools spells it, into a device."""
    if accelerator == "auto":
        # As in scvi-tools, Apple's MPS is used only on request.
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    available = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    name = ("mps" if available["mps"] else "cuda") if accelerator == "gpu" else accelerator
    if name not in available:
        raise ValueError(f"accelerator={accelerator!r} is unknown. Use 'auto', 'cpu', 'gpu', 'cuda' or 'mps'.")
    if not available[name]:
        raise ValueError(f"accelerator={accelerator!r}, but PyTorch finds no such device. Use accelerator='cpu'.")
    return torch.device(name)


def row_blocks(n_rows: int, row_size: int) -> Iterator[slice]:
    """Split rows into blocks whose dense form takes a few megabytes."""
    step = max(1, BLOCK_ELEMENTS // max(1, row_size))
    for start in range(0, n_rows, step):
        yield slice(start, min(start + step, n_rows))
