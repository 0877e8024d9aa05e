"""What an engine is given: the job, the corpus, and the pairs that a search may return."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from xpdist._base.arrays import ITEM_BYTES, Array, Device, Namespace, Precision
from xpdist._base.cache import keep
from xpdist._ir.formula import Formula
from xpdist._ir.graph import Graph

T = TypeVar("T")

# One job serves calls on any numbers of rows, and an index that grows has another each time.
MOST_DECIDED = 64
Form = tuple[Hashable, Hashable, int | None]
"""The shapes of a filter's mask and of its labels, where it has them, and its diagonal."""


def ignore_progress(pairs: int) -> None:
    """Stands in where no progress bar is shown."""


@dataclass(frozen=True)
class Job:
    """A formula, and where and within what limits it is to run."""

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
    advance: Callable[[int], object] = ignore_progress
    """To be told, from any thread, how many more pairs are finished."""
    tracked: bool = False
    """Whether the result must carry gradients back to the rows or parameters."""
    _decided: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def decided(self, key: Hashable, decide: Callable[[], T]) -> T:
        """How the engine cut up this job for rows of some shape, which a repeat need not work out again."""
        found = self._decided.get(key)
        return keep(self._decided, key, decide(), MOST_DECIDED) if found is None else found

    @property
    def real(self) -> Any:
        """`dtype` as the library spells it."""
        return getattr(self.xp, self.dtype)

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]


@dataclass(eq=False)
class Corpus:
    """Rows to be searched, with whatever an engine has derived from them."""

    rows: Array
    keep: bool = False
    """It will be searched again with the same formula, so derived data may outlast a call and max_memory."""
    _derived: dict[Hashable, Any] = field(default_factory=dict)
    _locks: dict[int, threading.RLock] = field(default_factory=dict)
    """One for each process, as a forked child may inherit a lock without the thread that holds it."""

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """The result of `build`, which runs once even if several threads ask. If it fails, none is kept."""
        if key not in self._derived:
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                if key not in self._derived:
                    self._derived[key] = build()
        return self._derived[key]


@dataclass(frozen=True)
class Filter:
    """Which pairs of query i and corpus row j a search may return. All of its conditions must hold."""

    mask: Array | None = None
    """Booleans (batches, n, m), true where allowed. Any axis may have length 1, and any stride."""
    labels: tuple[Array, Array] | None = None
    """int64 (batches, n) and (batches, m), with any strides and perhaps one batch. Equals are left out."""
    diagonal: int | None = None
    """Leaves out the pairs with j == i + diagonal: the rows themselves."""

    @property
    def is_active(self) -> bool:
        return not (self.mask is None and self.labels is None and self.diagonal is None)

    @property
    def form(self) -> Form:
        """All of it but its values and strides."""
        mask = None if self.mask is None else self.mask.shape
        return mask, self.labels and (self.labels[0].shape, self.labels[1].shape), self.diagonal

    def window(self, queries: slice, corpus: slice, batches: slice = slice(None)) -> Filter:
        """The filter for some of the queries against some of the corpus, each counted from 0."""
        mask, labels, diagonal = self.mask, self.labels, self.diagonal
        if mask is not None:
            mask = broadcast_window(mask, batches, queries, corpus)
        if labels is not None:
            labels = (
                broadcast_window(labels[0], batches, queries),
                broadcast_window(labels[1], batches, corpus),
            )
        if diagonal is not None:
            diagonal += (queries.start or 0) - (corpus.start or 0)
        return Filter(mask, labels, diagonal)

    def allowed(self, job: Job, n: int, m: int) -> Array:
        """Booleans that broadcast to (batches, n, m)."""
        xp = job.xp
        allowed = xp.ones((1, 1, 1), dtype=xp.bool, device=job.device) if self.mask is None else self.mask
        if self.labels is not None:
            allowed = allowed & (self.labels[0][:, :, None] != self.labels[1][:, None, :])
        if self.diagonal is not None:
            own = xp.arange(n, device=job.device)[:, None] + self.diagonal
            allowed = allowed & (own != xp.arange(m, device=job.device))
        return allowed


def broadcast_window(array: Array, *cuts: slice) -> Array:
    """Slices the leading axes, except those of length 1, which broadcast."""
    kept = (slice(None) if size == 1 else cut for size, cut in zip(array.shape, cuts, strict=False))
    return array[(*kept, ...)]
