"""The processes among which cells are shared out: one, or those of a ``torch.distributed`` group."""

from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, distributed, nn

Value = TypeVar("Value")


@dataclass(frozen=True)
class Processes:
    """A process's ``rank`` among ``size``. With one process, every method leaves things as they are."""

    rank: int = 0
    size: int = 1

    @classmethod
    def joined(cls, fingerprint: object) -> Self:
        """Use the default process group, whose members must all hold the same data and settings."""
        if not (distributed.is_available() and distributed.is_initialized()):
            raise RuntimeError(
                "distributed=True needs a process group. Launch with torchrun, and call "
                "torch.distributed.init_process_group before training."
            )
        fingerprints: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(fingerprints, fingerprint)
        if any(other != fingerprint for other in fingerprints):
            raise ValueError(
                "The processes were given different cells or settings. Open the same whole data set in each: "
                "the model shares the cells out itself."
            )
        return cls(distributed.get_rank(), len(fingerprints))

    def from_first(self, value: Value) -> Value:
        """Give the first process's value."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def copy_first(self, module: nn.Module) -> None:
        """Give a module the state that it has in the first process."""
        if self.size > 1:
            module.load_state_dict(self.from_first({name: part.cpu() for name, part in module.state_dict().items()}))

    def add_up(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Sum a tensor over the processes, by way of the ``device`` on which they communicate."""
        if self.size == 1:
            return tensor
        total = tensor.to(device).contiguous()
        distributed.all_reduce(total)
        return total.to(tensor.device)
