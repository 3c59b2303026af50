"""scvi-tools' model interface, without its ``AnnDataManager``.

That manager pairs cells by position and rejects cells that lack a modality, so a ``Dataset`` takes its place.
"""

import os
from typing import Any, NoReturn

import scvi
import torch
from scvi.model.base import BaseModelClass
from torch import nn

from mufacet._data.schema import Schema
from mufacet._io.model_folder import ModelFolder


def registry_of(model_name: str, setup_args: dict[str, Any], schema: Schema, n_cells: int) -> dict[str, Any]:
    """Describe the training data in the layout of a scvi-tools registry."""
    # scvi-tools reads these keys as attributes, and refuses a dot in one.
    fields = {
        name: ({f"n_{name.replace('.', '_')}": len(names)}, {"column_names": names})
        for name, names in schema.var_names.items()
    }
    batches = schema.design.levels[schema.batch_key] if schema.batch_key else [""]
    fields["batch"] = (
        {"n_cells": n_cells, "n_batch": len(batches)},
        {"categorical_mapping": batches, "original_key": schema.batch_key},
    )
    return {
        "scvi_version": scvi.__version__,
        "model_name": model_name,
        "setup_method_name": "setup_mudata",
        "setup_args": setup_args,
        "field_registries": {
            name: {"summary_stats": stats, "state_registry": state} for name, (stats, state) in fields.items()
        },
    }


def _needs_manager(name: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"`{name}` works on scvi-tools' AnnDataManager, which mufacet's models do not use. Pass new data "
            "straight to `predict` or `get_latent_representation`, and see the setup with `view_anndata_setup`."
        )

    refuse.__name__, refuse.__doc__ = name, "Not available: these models have no ``AnnDataManager``."
    return refuse


class ManagerlessModel(BaseModelClass):
    """Makes each public method of ``BaseModelClass`` either work or say what to use instead."""

    schema: Schema
    module: Any

    data_registry = _needs_manager("data_registry")
    deregister_manager = _needs_manager("deregister_manager")
    get_anndata_manager = _needs_manager("get_anndata_manager")
    get_from_registry = _needs_manager("get_from_registry")
    register_manager = _needs_manager("register_manager")
    transfer_fields = _needs_manager("transfer_fields")
    update_setup_method_args = _needs_manager("update_setup_method_args")

    def __repr__(self) -> str:
        return self.summary_string

    @property
    def summary_string(self) -> str:
        """The model's class, data and training status."""
        features = ", ".join(f"{name} ({len(names):,} features)" for name, names in self.schema.var_names.items())
        lines = [
            f"{type(self).__name__} model of {self.summary_stats.n_cells:,} cells: {features}",
            self._model_summary_string,
            f"Training status: {'Trained' if self.is_trained_ else 'Not Trained'}",
        ]
        return "\n".join(line for line in lines if line)

    @property
    def device(self) -> torch.device:
        """The device that holds the learned state."""
        tensors = self.module.buffers() if isinstance(self.module, nn.Module) else []
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    def to_device(self, device: str | int | torch.device) -> None:
        """Move the learned state to a device."""
        self._require_trained()
        self.module.to(torch.device(device))

    def get_var_names(self, legacy_mudata_format: bool = False) -> dict[str, Any]:
        """Give the names of the training features of each modality."""
        return self.schema.var_names

    def view_anndata_setup(self, adata: Any = None, hide_state_registries: bool = False) -> None:
        """Print the modalities and covariates of the training data."""
        self.view_registry(hide_state_registries)

    def view_registry(self, hide_state_registries: bool = False) -> None:
        """Print the modalities and covariates of the training data."""
        self.view_setup_method_args()
        for name, features in self.schema.features.items():
            values = "counts" if features.is_counts else "normalised values"
            print(f"{name}: {features.kind}, {values} of {len(features.names):,} features")
        for key, levels in self.schema.design.levels.items():
            print(f"{key}: {len(levels)} levels" + ("" if hide_state_registries else f", {levels}"))
        for key, (mean, spread) in self.schema.design.scales.items():
            print(f"{key}: continuous, mean {mean:.4g}, standard deviation {spread:.4g}")

    def view_setup_method_args(self) -> None:
        """Print the arguments of ``setup_mudata``."""
        _print_setup(self.registry_)

    @staticmethod
    def view_setup_args(dir_path: str | os.PathLike[str], prefix: str | None = None) -> None:
        """Print the arguments of ``setup_mudata`` for a saved model."""
        _print_setup(ManagerlessModel.load_registry(dir_path, prefix))

    @staticmethod
    def load_registry(dir_path: str | os.PathLike[str], prefix: str | None = None) -> dict[str, Any]:
        """Give the registry of a saved model without reading its weights."""
        folder = ModelFolder(dir_path, prefix)
        saved = folder.read_description()
        with folder.reporting_damage():
            return registry_of(saved["class"], saved["setup_args"], Schema.from_json(saved["schema"]), saved["n_cells"])

    @classmethod
    def convert_legacy_save(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """Not available: no version of mufacet saved models as pickles."""
        raise NotImplementedError("No version of mufacet saved models in scvi-tools' legacy format. Use `load`.")

    def _require_trained(self) -> None:
        if not self.is_trained_:
            raise RuntimeError(f"This {type(self).__name__} model has not been trained. Call `model.train()` first.")


def _print_setup(registry: dict[str, Any]) -> None:
    arguments = ", ".join(f"{name}={value!r}" for name, value in registry["setup_args"].items())
    print(f"{registry['model_name']}.setup_mudata({arguments})")
