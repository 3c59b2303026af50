"""Bringing a model that was saved in an earlier format to the present one."""

from typing import Any

from torch import Tensor


def migrate(description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Change a manifest and its tensors in place, so that the model gives the results that it gave."""
    if description["format_version"] == 1:
        _from_version_1(description, tensors)


def _from_version_1(description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    for name in [name for name in tensors if name.endswith("centre")]:
        tensors[name.removesuffix("centre") + "center"] = tensors.pop(name)
    # No gene was capped.
    for name in [name for name in tensors if name.endswith("normalizer.scale")]:
        tensors[name.removesuffix("scale") + "max_share"] = tensors[name].new_ones(())
