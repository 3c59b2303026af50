"""Sizes at which behaviour changes, and the refusal of work that cannot fit in memory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from mufacet._runtime.devices import free_gpu_memory

# A matrix on disk with at most this many stored values is read once instead of streamed.
RESIDENT_VALUES = 2**24
# Values read at a time while checking, converting or estimating.
BLOCK_VALUES = 2**22
# The non-zero values, at 8 bytes each, in a chunk of a pass over the cells, and by default in the sample of a fit.
CHUNK_VALUES = 2**23
SAMPLE_VALUES = 75_000_000
SAMPLE_CELLS = 20_000
# Beside its counts, a fit takes at most this: whatever the data, for each cell of its sample, and for each value, which
# is normalised and transposed.
FIT_BYTES, FIT_BYTES_PER_CELL, FIT_BYTES_PER_VALUE = 2e8, 1e4, 16
# A larger layer of estimates is computed on demand.
DENSE_LAYER_BYTES = 2**31
# Reference cells that vote on the labels of a query.
REFERENCE_CELLS = 20_000
# Levels of a batch or categorical covariate, and categories of a label to transfer.
MAX_LEVELS = 5_000
# What a fit takes on a GPU for each non-zero count of its sample, and whatever the data.
GPU_BYTES_PER_VALUE = 64
GPU_BYTES = 5e8

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller, which cgroup v2 leaves unnamed: the files of the limit and the use, and what the kernel can reclaim.
_CGROUP_FIELDS = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def available_memory() -> int:
    """Give the bytes that can be allocated without swapping, and within the limit of a container or SLURM job."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    """Yield the bytes left under each memory limit on this process's cgroups and their ancestors."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FIELDS:
            continue
        limit_file, use_file, reclaimable = _CGROUP_FIELDS[controller]
        own = Path(path.lstrip("/"))
        for folder in (_CGROUP_ROOT / controller / group for group in (own, *own.parents)):
            # A container sees only some of these folders, and one with no limit has no such file or says "max".
            with suppress(OSError, ValueError):
                room = int((folder / limit_file).read_text()) - int((folder / use_file).read_text())
                usage = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield room + sum(int(usage.get(name, 0)) for name in reclaimable)


def require_memory(n_bytes: float, what: str, way_out: str) -> None:
    """Refuse work that needs more memory than is free."""
    available = available_memory()
    if n_bytes > available:
        raise MemoryError(
            f"{what} needs about {n_bytes / 1e9:.3g} GB, and {available / 1e9:.3g} GB of memory is free. {way_out}"
        )


def require_gpu_memory(n_cells: int, n_values: int, device: torch.device) -> None:
    """Refuse to fit a sample on a CUDA device that has no room for it."""
    needed = GPU_BYTES + GPU_BYTES_PER_VALUE * n_values
    if device.type == "cuda" and needed > (free := free_gpu_memory(device)):
        raise MemoryError(
            f"Fitting {n_cells:,} cells at once needs about {needed / 1e9:.3g} GB on the GPU, and {free / 1e9:.3g} GB "
            "is free there. Lower sample_size, free the GPU, or use accelerator='cpu'."
        )
