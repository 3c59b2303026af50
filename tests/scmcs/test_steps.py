from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mufacet as mf
from mufacet._scmcs import cuda, shards
from mufacet._scmcs.objective import Objective
from mufacet._scmcs.restoration import restorations
from mufacet._scmcs.shards import Shard
from mufacet._scmcs.stepper import Stepper


@pytest.fixture
def training():
    mdata = mf.datasets.simulate(200, n_genes=600, n_peaks=300, n_batches=2)
    mf.SCMCS.setup_mudata(mdata, batch_key="batch")
    model = mf.SCMCS(mdata)
    cells = model.dataset.sample(200, 0)
    module, scores, points = model._starting_point(cells, torch.device("cpu"))
    objective = Objective(module, cells, points, restorations(module, cells, scores, 3, 0))
    shard = Shard.of(cells, points, module.joint, objective.blocks, 64, 0)
    return SimpleNamespace(dataset=model.dataset, joint=module.joint, objective=objective, shard=shard)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        plain = [
            a.shape if isinstance(a, torch.Tensor) else a for a in args if isinstance(a, torch.Tensor | float | int)
        ]
        self.calls.append((str(function), plain))
        return function(*args, **(kwargs or {}))


def test_every_step_is_the_same_calls_and_reads_nothing_on_the_host(training):
    """This is what recording a step as a CUDA graph requires."""
    stepper = Stepper(training.objective, 10, 1e-3)
    stepper.take_step(training.shard)
    steps = []
    for _ in range(3):
        with Recorder() as recorder:
            stepper.take_step(training.shard)
        steps.append(recorder.calls)
    assert steps[0] == steps[1] == steps[2]
    names = {name.split(".")[1] for name, _ in steps[0]}
    assert "lgamma" in names
    assert not names & {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "_unique2", "bincount"}


def test_a_graph_takes_each_step_once_and_is_recorded_once_for_each_shard(monkeypatch, training):
    taken, recorded = [], []

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            assert pool == ("shared" if recorded else None)

        def capture_end(self):
            self.shard = taken.pop()[1]
            recorded.append(self.shard)

        def pool(self):
            return "shared"

        def replay(self):
            taken.append(("replayed", self.shard))

    stream = SimpleNamespace(wait_stream=lambda other: None)
    fakes = {"current_stream": lambda: stream, "stream": nullcontext, "CUDAGraph": Graph}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(cuda, "_stream", lambda device, number: stream)
    shards = {"a": training.shard, "b": replace(training.shard)}
    step = cuda.StepGraph(lambda shard: taken.append(("eager", "a" if shard is training.shard else "b")), None)
    for name in "aaabba":
        step(shards[name])
    assert taken == list(zip(["eager", "replayed", "replayed"] * 2, "aaabba"))
    assert recorded == ["a", "b"]
    del shards["b"]
    assert list(step.graphs) == [training.shard]


@pytest.mark.parametrize("resident", [True, False])
def test_an_epoch_of_shards_holds_every_cell_and_is_kept_only_if_it_fits(training, monkeypatch, resident):
    monkeypatch.setattr(shards, "RESIDENT_BYTES", 10**9 if resident else 1)
    source = shards.stream(training.dataset, training.joint, training.objective.blocks, 100, 50, range(2))
    first, second, third = next(source), next(source), next(source)
    seen = torch.cat([first.points, second.points]).flatten(0, 1)
    np.testing.assert_allclose(seen[:, 0].sort().values, training.shard.points[..., 0].ravel().sort().values, atol=1e-5)
    assert (third is first) == resident


def test_a_long_run_goes_on_uncompiled_where_there_is_no_compiler(training, monkeypatch):
    def no_compiler(graph, inputs):
        attempts.append(graph)
        raise FileNotFoundError("cc")

    attempts, first = [], torch.zeros(1, dtype=torch.long)
    monkeypatch.setattr(training.objective, "noise_scale", torch.zeros_like(training.objective.noise_scale))
    expected = training.objective(training.shard, first, first, first)
    training.objective.decoders[2].compile(backend=no_compiler)
    with cuda._quick_arithmetic():
        torch.testing.assert_close(training.objective(training.shard, first, first, first), expected, rtol=1e-3, atol=0)
    assert attempts
