"""Learned state whose shapes depend on the data."""

from typing import Any

import torch
from torch import nn


class Fitted(nn.Module):
    """A module whose named buffers start empty and take their shapes from fitting or from a saved state.

    One that an older saved state lacks stays empty.
    """

    def __init__(self, *buffers: str) -> None:
        super().__init__()
        self._resizable = buffers
        for name in buffers:
            self.register_buffer(name, torch.empty(0))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in self._resizable:
            saved = state_dict.setdefault(prefix + name, torch.empty(0))
            setattr(self, name, torch.empty_like(saved, device=getattr(self, name).device))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
