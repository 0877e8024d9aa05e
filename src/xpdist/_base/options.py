"""The options that every call takes, and their defaults for a `with` block."""

from __future__ import annotations

import contextlib
import contextvars
import math
import numbers
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from xpdist._base.arrays import Namespace, Precision, dtype_name, is_array, library, to_numpy
from xpdist._base.cgroups import cpu_quota
from xpdist._base.devices import device_name

PlanFields = tuple[tuple[str, Hashable], ...]


class Options(NamedTuple):
    dtype: Precision | None = None
    max_memory: int | None = None
    engine: Literal["auto", "portable", "fused"] = "auto"
    threads: int | None = None
    progress: bool = False
    device: str | None = None
    plan: PlanFields = ()

    @property
    def cores(self) -> int:
        """How many threads to use."""
        return self.threads or usable_cores()

    def for_library(self, xp: Namespace) -> Options:
        """These options for arrays of `xp`. Tensors take torch's number of threads by default."""
        if self.threads or library(xp) != "torch":
            return self
        threads = min(sys.modules["torch"].get_num_threads(), granted_cores())
        return self if threads == usable_cores() else self._replace(threads=threads)


def _check_dtype(value: Any) -> str:
    try:
        name = dtype_name(np.dtype(value) if value is float or isinstance(value, str) else value)
    except TypeError:
        name = value
    if name not in ("float32", "float64"):
        raise ValueError(
            f"dtype must be float32 or float64, not {value!r}; cast the result if you need another"
        )
    return name


def plain_number(name: str, value: Any, meaning: str = "a plain number") -> Any:
    """A real number, which may have come as a 0-d array of any library."""
    if type(value) is not float and is_array(value) and value.ndim == 0:
        value = value if getattr(value, "requires_grad", False) else to_numpy(value)[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {meaning}, not {value!r}")
    return value


def whole_number(name: str, value: Any, least: int, meaning: str) -> int:
    value = value if type(value) is int else plain_number(name, value, meaning)
    if not (least <= value < math.inf and value % 1 == 0):
        raise ValueError(f"{name} must be {meaning}, at least {least}, not {value!r}")
    return int(value)


def _check_engine(value: Any) -> str:
    if value not in ("auto", "portable", "fused"):
        raise ValueError(f"engine must be 'auto', 'portable' or 'fused', not {value!r}")
    return value


def _check_plan(value: Any) -> PlanFields:
    try:
        fields = tuple((value._asdict() if hasattr(value, "_asdict") else dict(value)).items())
        hash(fields)
        return fields
    except (TypeError, ValueError):
        raise TypeError(
            f"plan must be xd.explain(...).plan, or a dict of its fields, not {value!r}"
        ) from None


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "dtype": _check_dtype,
    "max_memory": lambda value: whole_number(
        "max_memory", value, 1, "a whole number of bytes, such as 2**30"
    ),
    "engine": _check_engine,
    "threads": lambda value: whole_number("threads", value, 1, "a whole number (None for the default)"),
    "progress": lambda value: flag("progress", value),
    "device": device_name,
    "plan": _check_plan,
}

OPTIONS = contextvars.ContextVar("xpdist options", default=Options())  # noqa: B039


def split_options(params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A call's keywords as the checked options that it sets, and the rest, which are the measure's."""
    options = {k: _CHECKS[k](v) for k, v in params.items() if k in _CHECKS and v is not None}
    return options, {k: v for k, v in params.items() if k not in _CHECKS}


def only_options(params: dict[str, Any], taker: str) -> dict[str, Any]:
    options, rest = split_options(params)
    if rest:
        raise TypeError(f"{taker} has no option {next(iter(rest))!r}; its options are {', '.join(_CHECKS)}")
    return options


def current_options(overrides: dict[str, Any] | None = None) -> Options:
    return OPTIONS.get()._replace(**overrides) if overrides else OPTIONS.get()


@contextlib.contextmanager
def config(**options: Any) -> Iterator[None]:
    """Sets options for the calls that this thread makes inside a `with` block. A call's own take precedence.

    Parameters
    ----------
    dtype
        float32 or float64: the precision of the work and of the result.
    max_memory
        Bytes of scratch. By default at most 1 GiB on the CPU and 4 GiB on a GPU, less when less is free.
    engine
        ``"auto"``, ``"portable"``, or ``"fused"``, which raises with the reason where it cannot run.
    threads
        CPU threads. By default, one for each core that this process may use under its CPU quota, and at most
        ``OMP_NUM_THREADS``, or for tensors ``torch.get_num_threads()``.
    progress
        Whether to show a progress bar.
    device
        Runs host data (NumPy arrays, data frames, `Bits`) on ``"cuda"`` or ``"cuda:N"``, or with ``"auto"``
        on a GPU if there is one. Results come back as NumPy arrays.
    plan
        For testing and tuning: a plan from `explain`, or a dict of some of its fields, to be followed
        wherever it can be. The fields of plans may change in any release.
    """
    token = OPTIONS.set(current_options(only_options(options, "config()")))
    try:
        yield
    finally:
        OPTIONS.reset(token)


def for_passes(options: Options) -> Options:
    """The current options with a call's own memory, threads and engine, for its passes over the rows."""
    return OPTIONS.get()._replace(
        max_memory=options.max_memory, threads=options.threads, engine=options.engine
    )


# It is read once, as OpenMP reads it. Starting a Dask cluster sets it to 1 for the workers' sake, and that
# must not slow this process down. OpenMP allows a list, with a number for each level of nesting.
_OMP_NUM_THREADS = os.environ.get("OMP_NUM_THREADS", "")


def usable_cores() -> int:
    """The default number of threads."""
    asked, granted = _OMP_NUM_THREADS.partition(",")[0].strip(), granted_cores()
    return min(int(asked) or granted, granted) if asked.isdecimal() else granted


def granted_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))
