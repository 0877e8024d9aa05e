"""The measure of a call as an engine is given it, with the limits within which it must run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from xpdist._base.arrays import ITEM_BYTES, Device, Namespace, Precision
from xpdist._base.options import PlanFields
from xpdist._ir.formula import Formula
from xpdist._ir.graph import Graph


def ignore_progress(pairs: int) -> None:
    """Stands in where no progress bar is shown."""


@dataclass(frozen=True)
class Job:
    formula: Formula
    """Its array parameters are contiguous, in `dtype` and on `device`."""
    graph: Graph | None
    """None if the formula cannot be traced, which only the portable engine accepts."""
    xp: Namespace
    device: Device
    dtype: Precision
    max_memory: int
    """Bytes of scratch for the whole call, over all threads. Inputs and the result do not count."""
    threads: int
    tracked: bool = False
    """Whether the result must carry gradients back to the rows or parameters."""
    forced: PlanFields = ()
    """The caller's `plan` option."""
    advance: Callable[[int], object] = ignore_progress
    """It is told, from any thread, how many more pairs are finished."""
    compact: bool = False
    """Whether rows may come as float16, bfloat16, int8 or uint8, which stand for their values in `dtype`."""

    @property
    def real(self) -> Any:
        """`dtype` as the library spells it."""
        return getattr(self.xp, self.dtype)

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @cached_property
    def untracked(self) -> Job:
        return replace(self, tracked=False)

    def halved(self) -> Job:
        """The job with half of its memory, which leaves the rest to whoever holds its results."""
        return replace(self, max_memory=self.max_memory // 2 + 1)
