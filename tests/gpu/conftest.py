"""A CUDA device: the real one where there is one, and otherwise a simulated one.

The simulated device computes on the host, but knows which tensors would be on the GPU and refuses what CUDA refuses:
mixing them with the host's, or reading them as arrays. It runs the GPU's branches of the code. It cannot show faults of
graph capture, of the order of streams, or of rounding.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mufacet._runtime.devices import HOST, resolve_device
from mufacet._scmcs import cuda, model, training_plan

GPU = torch.device("cuda", 0)
TAKE_ANY_DEVICE = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "copy_", "device"}


def on_gpu(value):
    return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "on_gpu")


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def marked(result, is_on_gpu=True):
    for tensor in tensors_in(result) if is_on_gpu else ():
        tensor.untyped_storage().on_gpu = True
    return result


def moved(tensor, *args, **kwargs):
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        wanted = on_gpu(args[0])
    else:
        wanted = on_gpu(tensor) if device is None else device.type == "cuda"
    return marked(tensor.to(dtype or tensor.dtype, copy=wanted != on_gpu(tensor)), wanted)


class SimulatedDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name in ("to", "cpu"):
            return moved(*args, **kwargs) if name == "to" else moved(args[0], HOST)
        if kwargs.get("device") is not None:
            wanted = torch.device(kwargs["device"]).type == "cuda"
            result = function(*args, **kwargs | {"device": HOST})
            return marked(result.clone() if name == "as_tensor" and wanted != on_gpu(args[0]) else result, wanted)
        tensors = tensors_in((args, kwargs))
        if name in TAKE_ANY_DEVICE or not any(map(on_gpu, tensors)):
            return function(*args, **kwargs)
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cuda"):
            return GPU if function.__self__.__name__ == "device" else True
        if name in ("numpy", "__array__"):
            assert kwargs.get("force"), "a tensor on the GPU was read as an array"
            return function(*args, **kwargs).copy()
        if name in ("__getitem__", "__setitem__"):
            is_slice = not any(hasattr(index, "shape") for index in tree_leaves(args[1]))
            assert on_gpu(args[0]), "a tensor on the host was indexed or filled from the GPU"
            tensors = [] if is_slice else tensors_in(args[2:])
        elif name in ("new_tensor", "__deepcopy__"):
            return marked(function(*args, **kwargs), on_gpu(args[0]))
        else:
            assert not any(isinstance(value, np.ndarray) for value in args), f"{name} mixes an array with the GPU"
        assert all(on_gpu(tensor) or not tensor.dim() for tensor in tensors), f"{name} mixes devices"
        return marked(function(*args, **kwargs))


@pytest.fixture(autouse=True)
def _cuda_device(monkeypatch):
    if torch.cuda.is_available():
        yield
        return
    seeded, fit = model._seeded, training_plan.TrainingPlan.fit

    def fit_in_place(plan, device, **options):
        plan.to = lambda *_, **__: type(plan).to(plan, device)
        return fit(plan, HOST, **options)

    def record(graph, shard):
        return SimpleNamespace(replay=lambda: graph.step(shard))

    stream = SimpleNamespace(wait_stream=lambda other: None)
    fakes = {"current_stream": lambda: stream, "stream": nullcontext, "mem_get_info": lambda device: (8e9, 8e9)}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr(cuda, "_stream", lambda device, number: stream)
    monkeypatch.setattr(cuda.StepGraph, "_record", record)
    monkeypatch.setattr(model, "_seeded", lambda seed, device: seeded(seed, HOST))
    monkeypatch.setattr(training_plan.TrainingPlan, "fit", fit_in_place)
    for name in ("_scmcs.model", "_scmnmf.model", "_model.base", "tl._alternative_clusterings", "tl._select_rank"):
        monkeypatch.setattr(
            f"mufacet.{name}.resolve_device", lambda name, *_: GPU if name == "cuda" else resolve_device(name)
        )
    with SimulatedDevice():
        yield
