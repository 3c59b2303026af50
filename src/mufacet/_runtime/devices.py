"""Where tensors live, and how much is worked on at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from mufacet._runtime.threads import Piece, Request, one_thread_an_operation, parallel_map

HOST = torch.device("cpu")
BLOCK_ELEMENTS = 2**22
# A GPU is idle while small blocks are being launched.
CUDA_BLOCK_ELEMENTS = 2**25


def resolve_device(accelerator: str, device: int | str = "auto") -> torch.device:
    """Turn an accelerator's name and a device's number or name, as scvi-tools spells them, into a device."""
    if isinstance(device, str) and device != "auto":
        named, _, number = device.rpartition(":") if device[-1:].isdigit() else (device, "", "")
        return resolve_device(named or accelerator, int(number) if number else "auto")
    available = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    # Apple's MPS is used only when it is asked for by name.
    name = {"auto": "cuda" if available["cuda"] else "cpu", "gpu": "cuda"}.get(accelerator, accelerator)
    if name not in available:
        raise ValueError(f"accelerator={accelerator!r} is unknown. Use 'auto', 'cpu', 'gpu', 'cuda' or 'mps'.")
    if not available[name]:
        raise ValueError(f"accelerator={accelerator!r}, but PyTorch finds no such device. Use accelerator='cpu'.")
    if name != "cuda" or device == "auto":
        return torch.device(name)
    if device not in range(torch.cuda.device_count()):
        raise ValueError(f"device={device!r}, but PyTorch finds {torch.cuda.device_count()} GPUs, numbered from 0.")
    return torch.device(name, int(device))


@contextmanager
def matmul_precision(level: str) -> Iterator[None]:
    """Multiply float32 matrices at a level of torch's for a while.

    scvi-tools' users often lower it for the whole process, which would stop a factorisation early.
    """
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    by_backend = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"  # torch gives its overall setting only while no backend contradicts it.
    overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, setting in zip(backends, by_backend, strict=True):
            backend.fp32_precision = setting


@contextmanager
def computing() -> Iterator[None]:
    """Set the precision and the threads that all fitting and mapping run with, and restore the user's afterwards."""
    with matmul_precision("highest"), one_thread_an_operation():
        yield


def map_blocks(
    work: Callable[[slice], Piece], n_rows: int, row_size: int, device: torch.device = HOST
) -> Iterator[Piece]:
    """Work on each of the :func:`row_blocks`."""
    return map_on(device, work, list(row_blocks(n_rows, row_size, device)))


def map_on(device: torch.device, work: Callable[[Request], Piece], requests: Sequence[Request]) -> Iterator[Piece]:
    """Do ``map(work, requests)``: in turn on a GPU, and side by side on the host."""
    return parallel_map(work, requests) if device.type == "cpu" else map(work, requests)


def free_gpu_memory(device: torch.device) -> int:
    """Give the bytes that a CUDA device can still allocate, with those that torch has cached."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def row_blocks(n_rows: int, row_size: int, device: torch.device = HOST) -> Iterator[slice]:
    """Split rows into blocks whose dense form takes a bounded part of the memory of a device."""
    n_elements = CUDA_BLOCK_ELEMENTS if device.type == "cuda" else BLOCK_ELEMENTS
    step = max(1, n_elements // max(1, row_size))
    for start in range(0, n_rows, step):
        yield slice(start, min(start + step, n_rows))


def widened(values: Tensor) -> Tensor:
    """Make values ready for a sum that a GPU takes in a new order each time.

    In float64 the difference is lost when the result is rounded back, so a seed still repeats a run.
    """
    return values.double() if values.is_cuda else values


def sum_by(groups: Tensor, values: Tensor, n_groups: int) -> Tensor:
    """Add up the rows of ``values`` within each group."""
    exact = widened(values)
    return exact.new_zeros((n_groups, *values.shape[1:])).index_add_(0, groups, exact).to(values.dtype)


def pick(table: Tensor, index: Tensor) -> Tensor:
    """Give ``table[index]`` for a one-element index, without reading the index on the host."""
    return table.index_select(0, index).squeeze(0)
