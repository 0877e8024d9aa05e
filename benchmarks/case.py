"""What a benchmark is made of.

Each file in `cases/` lists its own in `CASES`, and is found by being there. A `Case` builds a `Work` only
when it is run. The work and each `Peer` then set up a `Contender`, whose call alone is timed.
"""

from __future__ import annotations

import fnmatch
import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from benchmarks.bench import Bench


@dataclass(frozen=True)
class Contender:
    call: Callable[[], Any]
    read: Callable[[Any], Any] | None = lambda result: result
    """Puts the result in the form of xpdist's, off the clock. None if it is not to be checked."""
    compiles: bool = False
    """Whether the first call never counts, however long it takes."""
    times_itself: bool = False
    """Whether the call returns the seconds to report, paired with its result."""
    build_seconds: float | None = None
    """How long its index took to build, off the clock."""


class Accuracy(NamedTuple):
    error: float
    """The largest error of a value: absolute for bounded measures, and otherwise relative."""
    passed: bool
    right: float | None = None
    """The share of the sampled neighbour lists that are float64's, up to near ties."""


class Demand(NamedTuple):
    """What a computation needs at the very least, unless it can pass over pairs."""

    moved_bytes: int
    """Its rows and its result."""
    multiply_adds: int
    dtype: str


class Work(ABC):
    """One computation on data that is already built."""

    @abstractmethod
    def ours(self, bench: Bench) -> Contender: ...

    @abstractmethod
    def check(self, result: Any) -> Accuracy: ...

    def rounds(self) -> int:
        """How many calls, or rounds of calls, it is made of."""
        return 1

    def demand(self, result: Any) -> Demand | None:
        return None


class Peer(NamedTuple):
    name: str
    set_up: Callable[[Any, Bench], Contender]
    """Imports its library itself, so that a missing one is only reported."""


def peer(name: str) -> Callable[[Callable[[Any, Bench], Contender]], Peer]:
    return lambda set_up: Peer(name, set_up)


@dataclass(frozen=True)
class Case:
    name: str
    """As "topic/detail". The topic names its table."""
    title: str
    build: Callable[[Bench], Work]
    peers: Sequence[Peer] = ()
    target: float | None = None
    """The least ratio of the fastest correct peer's time to ours."""
    limit: float | None = None
    """The most seconds, where the target is a time."""
    on: Literal["cpu", "gpu"] = "cpu"
    scratch: bool = False
    """Whether to report the peak memory of each contender too."""
    charted: bool = False
    by_size: bool = False
    """Whether its target follows from how long the peers take: see `results.target`."""

    def runs_on(self, device: str) -> bool:
        return (self.on == "cpu") == (device == "cpu")


def all_cases() -> list[Case]:
    from benchmarks import cases

    names = [found.name for found in pkgutil.iter_modules(cases.__path__)]
    return [case for name in names for case in importlib.import_module(f"{cases.__name__}.{name}").CASES]


def matching(cases: Sequence[Case], pattern: str) -> list[Case]:
    """The case of exactly that name, or else all that have `pattern`, which may hold wildcards, in theirs."""
    exact = [case for case in cases if case.name == pattern]
    return exact or [case for case in cases if fnmatch.fnmatchcase(case.name, f"*{pattern}*")]
