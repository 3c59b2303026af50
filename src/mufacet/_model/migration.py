"""Bringing a model that was saved in an earlier format to the present one."""

from typing import Any

import torch
from torch import Tensor

from mufacet._cluster.clustering import Clustering


def migrate(description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Change a manifest and its tensors in place, so that the model gives the results that it gave."""
    if description["format_version"] == 1:
        _from_version_1(description, tensors)


def _from_version_1(description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    if description["class"] == "SCMCS":
        for settings in (description["module"]["settings"], description["attributes"]["init_params_"]):
            settings["count_encoders"] = False
    for name in [name for name in tensors if name.endswith("centre")]:
        tensors[name.removesuffix("centre") + "center"] = tensors.pop(name)
    # No gene was capped.
    for name in [name for name in tensors if name.endswith("normalizer.scale")]:
        tensors[name.removesuffix("scale") + "max_share"] = tensors[name].new_ones(())
    # There was no tree. Each cluster of scMCs is its own leaf, and scMNMF needs none.
    rule = {name: tensors.get(f"module.clusters.{name}", empty) for name, empty in Clustering().state_dict().items()}
    rule["leaf_weights"], rule["leaf_biases"] = rule["weights"].clone(), rule["biases"].clone()
    rule["branch_of"], rule["cluster_of"] = torch.arange(len(rule["biases"])), torch.arange(len(rule["biases"]))
    rule["softness"] = torch.tensor(0.05)
    tensors |= {f"module.clusters.{name}": tensor for name, tensor in rule.items()}
