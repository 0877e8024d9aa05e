"""Choosing the engine for a job."""

from __future__ import annotations

import itertools
import sys
import traceback
import warnings
from typing import NamedTuple

from xpdist._base.arrays import Device, Namespace, is_cuda, is_host, library
from xpdist._engines.base import Engine
from xpdist._engines.job import Job
from xpdist._engines.portable import PORTABLE

# Pairs times features, from which the portable engine takes seconds.
LARGE_JOB = 10**9


class Choice(NamedTuple):
    engine: Engine
    reason: str


def fused_engine(xp: Namespace, device: Device) -> Engine | str:
    """The fused engine for arrays of that library and device, or the reason why there is none."""
    # These imports load compilers, so they wait until a call needs one.
    if is_host(xp, device):
        from xpdist._engines import cpu

        return cpu.load()
    if is_cuda(xp, device):
        from xpdist._engines import gpu

        return gpu.load(xp, device)
    return f"fused kernels run on NumPy, torch (CPU, CUDA) and CuPy arrays, not on {library(xp)} on {device}"


def choose(job: Job, wanted: str, untraceable: str | None, idle: bool) -> Choice:
    """The engine for the `engine` option `wanted`. An `idle` job has no pair to compute."""
    dense = _for_dense_rows(job, wanted, untraceable, idle)
    if not job.formula.sparse:
        return dense
    from xpdist._engines.sparse import beside

    index = "the rows are sparse, and are compared through an inverted index"
    return Choice(beside(dense.engine), dense.reason if dense.engine is PORTABLE else index)


def _for_dense_rows(job: Job, wanted: str, untraceable: str | None, idle: bool) -> Choice:
    if wanted == "portable":
        return Choice(PORTABLE, "engine='portable' was asked for")
    if idle:
        return Choice(PORTABLE, "there is nothing to compute")
    if untraceable is not None:
        found: Engine | str = f"the measure cannot be traced: {untraceable}"
    else:
        found = fused_engine(job.xp, job.device)
    if isinstance(found, Engine):
        return Choice(found, f"the measure traces, and the rows are {library(job.xp)} arrays on {job.device}")
    if wanted == "fused":
        raise ValueError(f"engine='fused' cannot run because {found}; engine='auto' would run it portably")
    return Choice(PORTABLE, found)


_warned: set[str] = set()


def warn_if_slow(reason: str, wanted: str, work: int) -> None:
    """For a job on the portable engine. `work` is the number of pairs times features."""
    if work >= LARGE_JOB and wanted == "auto" and reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"xpdist is using its slower portable engine because {reason}. "
            "Pass engine='portable' to accept that without this warning.",
            RuntimeWarning,
            stacklevel=_levels_to_caller(),
        )


def _levels_to_caller() -> int:
    """The `stacklevel` of the nearest frame outside this package."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    inside = itertools.takewhile(lambda frame: frame.f_globals["__name__"].startswith("xpdist."), frames)
    return 1 + len(list(inside))
