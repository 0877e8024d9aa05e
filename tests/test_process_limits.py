"""The default threads and memory obey the environment, torch and control groups."""

import os
import subprocess
import sys

import numpy as np
import pytest

import xpdist as xd
from xpdist._base import cgroups as _cgroups
from xpdist._run import call

V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "31 25 0:27 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 25 0:28 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
)
V2 = "0::/pod/job\n", V2_MOUNT
V1_GROUPS = "3:cpuset:/other\n2:cpu,cpuacct:/pod/job\n1:memory:/pod/job\n"
V1, V1_CONTAINER = (V1_GROUPS, V1_MOUNTS.format(top="/")), (V1_GROUPS, V1_MOUNTS.format(top="/pod"))


@pytest.fixture(autouse=True)
def cgroups(tmp_path, monkeypatch):
    """A machine of 8 cores with no limits, and the function that gives it some."""
    monkeypatch.setattr(_cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr("xpdist._base.options._OMP_NUM_THREADS", "")

    def write(layout, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in {"proc/self/cgroup": layout[0], "proc/self/mountinfo": layout[1], **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".strip() + "\n")

    _cgroups.cpu_quota.cache_clear()
    yield write
    _cgroups.cpu_quota.cache_clear()


@pytest.fixture
def threads_of(monkeypatch):
    """Gives the threads of the job that the latest call to make one handed to its engine."""
    jobs, choose = [], call.choose
    monkeypatch.setattr(call, "choose", lambda job, *rest: jobs.append(job) or choose(job, *rest))

    def threads(rows, **options):
        xd.cdist(rows, **options)
        return jobs[-1].threads

    return threads


@pytest.mark.parametrize(
    ("value", "expected"), [("1", 1), (" 3,2", 3), ("64", 8), ("0", 8), ("", 8), ("many", 8), ("-2", 8)]
)
def test_threads_obey_omp_num_threads(threads_of, monkeypatch, value, expected):
    monkeypatch.setattr("xpdist._base.options._OMP_NUM_THREADS", value)
    assert threads_of(np.eye(2)) == expected
    assert threads_of(np.eye(2), threads=5) == 5


def test_omp_num_threads_is_read_at_import(threads_of, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert threads_of(np.eye(2)) == 8
    code = "from xpdist._base.options import usable_cores; print(usable_cores())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "1"


def test_tensors_follow_torch_from_call_to_call(threads_of):
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    try:
        for count in (2, 1, 3):
            torch.set_num_threads(count)
            assert [threads_of(torch.eye(2)) for _ in range(3)] == [count] * 3
        assert threads_of(np.eye(2)) == 8
    finally:
        torch.set_num_threads(before)


def v1_quota(folder, quota):
    return {f"cpu,cpuacct/{folder}/cpu.cfs_{name}_us": n for name, n in (("quota", quota), ("period", 1000))}


@pytest.mark.parametrize(
    ("layout", "files", "expected"),
    [
        (V2, {"pod/job/cpu.max": "250000 100000"}, 3),
        (V2, {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}, 1),
        (V2, {"pod/job/cpu.max": "max 100000", "pod/other/cpu.max": "50000 100000"}, 8),
        (("0::/", V2_MOUNT), {"cpu.max": "200000 100000"}, 2),
        (V1, v1_quota("pod/job", -1) | v1_quota("pod", 4000), 4),
        (V1_CONTAINER, v1_quota("job", 2000) | v1_quota(".", 4000), 2),
    ],
)
def test_threads_obey_the_cpu_quota(threads_of, cgroups, layout, files, expected):
    cgroups(layout, files)
    assert threads_of(np.eye(2)) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("layout", "limit", "stat", "used"),
    [
        (V2, "pod/job/memory.max", "pod/job/memory.stat", "anon"),
        (V2, "pod/memory.max", "pod/memory.stat", "anon"),
        (V1, "memory/pod/job/memory.limit_in_bytes", "memory/pod/job/memory.stat", "total_rss"),
        (V1_CONTAINER, "memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ],
)
def test_free_memory_is_what_the_cgroup_has_left(cgroups, layout, limit, stat, used):
    cgroups(layout, {"memory.max": "max", limit: 2**40, stat: f"file {2**39}\n{used} {2**40 - 2**24}"})
    with pytest.raises(ValueError, match="and 16 MiB is free"):
        xd.cdist(np.zeros((10_000, 1)))
