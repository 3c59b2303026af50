"""What a saved model holds, and how it becomes a model again."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any, TypeVar

import anndata
import mudata
import torch

from mufacet._data.lookup import Data
from mufacet._data.reading import read_query
from mufacet._data.schema import Schema
from mufacet._io.model_folder import ModelFolder
from mufacet._model.migration import migrate
from mufacet._model.reference import Reference

if TYPE_CHECKING:
    from mufacet._model.base import MultiomeModel

Model = TypeVar("Model", bound="MultiomeModel")

_DATA_FILES = {"mdata.h5mu": mudata.read_h5mu, "adata.h5ad": anndata.read_h5ad}
_DATA_ATTRIBUTES = ("_adata", "_dataset", "_projection")


def save_model(model: "MultiomeModel", reference: Reference, folder: ModelFolder, data: Data | None) -> None:
    """Write a trained model and, if given, its data."""
    model.fit_imputation()
    voters, arrays = reference.to_saved()
    data_file = None if data is None else "mdata.h5mu" if isinstance(data, mudata.MuData) else "adata.h5ad"
    description = {
        "class": model.registry_["model_name"],
        "n_cells": model.summary_stats.n_cells,
        "fingerprint": model._fingerprint(),
        "setup_args": model.registry_["setup_args"],
        "data_file": data_file,
        "module": model.module.config,
        "attributes": {name: getattr(model, name) for name in model._saved_attributes},
        "reference": voters,
        "schema": model.schema.to_json(),
    }
    tensors = {f"module.{name}": tensor for name, tensor in model.module.state_dict().items()}
    tensors |= {f"reference.{name}": torch.tensor(array) for name, array in arrays.items()}
    if data is not None:
        _check_savable(data, model.schema)
    folder.write(description, tensors, None if data is None else data.write)


def _check_savable(data: Data, schema: Schema) -> None:
    if data.isbacked:
        raise ValueError("save_anndata=True cannot copy a backed file. Keep that file, and pass it to `load`.")
    try:
        read_query(data, schema, copy=False)
    except ValueError as error:
        raise ValueError(f"With save_anndata=True, `load` could not read this data back. {error}") from error


def load_model(cls: type[Model], folder: ModelFolder, data: Data | None) -> Model:
    """Rebuild a model on the CPU, attached to ``data`` or else to the data that was saved with it."""
    saved = folder.read_description()
    if "class" in saved and saved["class"] != cls.__name__:
        raise ValueError(f"{folder.path} holds a model of another class. Load it with {saved['class']}.load.")
    tensors = folder.read_tensors(saved)
    model = cls.__new__(cls)
    with folder.reporting_damage():
        migrate(saved, tensors)
        model._initialize(Schema.from_json(saved["schema"]), saved["setup_args"], saved["n_cells"])
        # Building layers draws their initial weights from the global generator.
        with torch.random.fork_rng(devices=[]):
            model.module = cls._module_cls(**saved["module"])
        model.module.load_state_dict(_part(tensors, "module."))
        for name in cls._saved_attributes:
            setattr(model, name, saved["attributes"][name])
        arrays = {name: tensor.numpy() for name, tensor in _part(tensors, "reference.").items()}
        model._saved_reference = Reference.from_saved(saved["reference"], arrays)
        model._saved_fingerprint = saved["fingerprint"]
        if data is None and saved["data_file"] is not None:
            data = _DATA_FILES[saved["data_file"]](folder.data_file(saved))
    model.module.eval()
    model.is_trained_ = True
    if data is not None:
        model.adata = data
    return model


def pickled_state(model: "MultiomeModel") -> dict[str, Any]:
    """Give what a saved model holds, so that a pickled one is like one loaded without data."""
    state = vars(model) | dict.fromkeys(_DATA_ATTRIBUTES)
    state |= {"_has_training_data": False, "_saved_fingerprint": model._fingerprint()}
    if model.is_trained_:
        model.fit_imputation()
        state |= {"_saved_reference": model.reference(), "_summary_is_due": False}
    return state


def copy_model(model: Model, memo: dict[int, Any] | None = None) -> Model:
    """Give a model with its own learned state, on the same data."""
    twin = type(model).__new__(type(model))
    data = {name: getattr(model, name) for name in _DATA_ATTRIBUTES}
    twin.__dict__.update(deepcopy(vars(model) | dict.fromkeys(data), memo) | data)
    return twin


def _part(tensors: dict[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
