"""Free memory under the limits of containers and jobs, on made-up cgroup folders."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from mufacet._data.reading import read_dataset
from mufacet._runtime import limits

MACHINE = 10_000


def v2(limit, used, active=0, inactive=0, shared=0):
    stat = f"file {active + inactive + shared}\nshmem {shared}\nactive_file {active}\ninactive_file {inactive}\n"
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


def v1(limit, used, active=0, inactive=0):
    stat = f"inactive_file 1\ntotal_active_file {active}\ntotal_inactive_file {inactive}\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


@pytest.fixture
def join(tmp_path, monkeypatch):
    monkeypatch.setattr(limits.psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE))
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path / "cgroup")

    def make(membership, folders):
        if membership is not None:
            (tmp_path / "own").write_text(membership + "\n")
        for folder, files in folders.items():
            (tmp_path / "cgroup" / folder).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (tmp_path / "cgroup" / folder / name).write_text(f"{text}".strip() + "\n")

    return make


CASES = {
    "not Linux": (None, {}, MACHINE),
    "v2 container": ("0::/", {"": v2(1000, 300)}, 700),
    "v2 without a limit": ("0::/user", {"user": v2("max", 300)}, MACHINE),
    "v2 page cache is free, shared memory is not": ("0::/", {"": v2(1000, 1000, 200, 400, shared=100)}, 600),
    "v2 limit on the job": ("0::/job/step/task", {"job": v2(1000, 800), "job/step/task": v2("max", 100)}, 200),
    "v2 tightest limit": ("0::/job/step", {"job": v2(5000, 4900), "job/step": v2(1000, 100)}, 100),
    "v2 limit above the machine": ("0::/", {"": v2(10 * MACHINE, 0)}, MACHINE),
    "v2 over its limit": ("0::/", {"": v2(1000, 1100)}, 0),
    "v1 job": ("5:cpu,cpuacct:/a\n4:memory:/slurm/job:1\n0::/", {"memory/slurm/job:1": v1(1000, 900, 100, 300)}, 500),
    "v1 container that sees only its own group": ("4:memory:/docker/abc", {"memory": v1(1000, 300)}, 700),
    "v1 without a limit": ("4:memory:/", {"memory": v1(2**63 - 4096, 300)}, MACHINE),
}


@pytest.mark.parametrize(("membership", "folders", "free"), CASES.values(), ids=CASES)
def test_free_memory(join, membership, folders, free):
    join(membership, folders)
    assert limits.available_memory() == free


def test_work_that_fits_the_machine_but_not_the_job_is_refused(join):
    join("0::/job", {"job": v2(1000, 300)})
    limits.require_memory(700, "This", "Ask for more.")
    with pytest.raises(MemoryError, match="Ask for more"):
        limits.require_memory(701, "This", "Ask for more.")


@pytest.mark.parametrize("free", [5e8, 1e9])
def test_a_sample_that_a_gpu_cannot_hold_is_refused(mdata, monkeypatch, free):
    monkeypatch.setattr(limits, "free_gpu_memory", lambda device: free)
    with pytest.raises(MemoryError, match=r"0\.5 GB is free") if free == 5e8 else nullcontext():
        assert len(read_dataset(mdata).sample(50, 0, torch.device("cuda"))) == 50
