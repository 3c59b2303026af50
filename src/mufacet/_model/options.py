"""The options of ``tl.scmcs`` and ``tl.scmnmf``: unknown ones, and those that a trained model cannot take."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from inspect import signature
from typing import Any

import numpy as np

from mufacet._data.lookup import as_list
from mufacet._model.base import MultiomeModel


def defaults_of(*functions: Callable[..., Any]) -> dict[str, Any]:
    """Give the default of each optional parameter of some functions."""
    parameters = [parameter for function in functions for parameter in signature(function).parameters.values()]
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def check_known(call: str, options: Iterable[str], known: Iterable[str]) -> None:
    """Refuse an option that nothing would take, naming the nearest that exists."""
    known = list(known)
    for name in options:
        if name not in known:
            hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, known, n=1))
            raise TypeError(f"{call} has no option {name!r}.{hint}")


def settings_of(model: MultiomeModel) -> dict[str, Any]:
    """Give the arguments with which a model was set up, built and trained."""
    return {**model.registry_["setup_args"], **model.init_params_, **getattr(model, "train_params_", {})}


def check_applicable(model: MultiomeModel, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuse training options that are neither at their default nor what a trained model has."""
    own = settings_of(model) | {"n_clusters": getattr(model, "n_clusters", None)}
    for name, value in options.items():
        if any(name in settings and _agree(model, value, settings[name]) for settings in (defaults, own)):
            continue
        held = f"{own[name]} clusters" if name == "n_clusters" else f"{name}={own.get(name, defaults.get(name))!r}"
        raise ValueError(
            f"{name}={value!r} cannot apply: `model` has {held} and is not trained again. "
            f"Leave out {name} to map these cells, or `model` to train on them."
        )


def _agree(model: MultiomeModel, given: Any, held: Any) -> bool:
    if isinstance(held, Mapping):
        if isinstance(given, Mapping):
            return {model.schema.resolve(name): weight for name, weight in given.items()} == held
        return all(np.array_equal(given, weight) for weight in held.values())
    if isinstance(held, list) or isinstance(given, list | tuple):
        return isinstance(held, list | None) and as_list(given) == as_list(held)
    return np.array_equal(given, held)
