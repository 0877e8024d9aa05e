"""What a reduction is, and how a set of pairs is cut into blocks whose results it can merge."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from xpdist._base.arrays import Array, contiguous, is_writable, to_numpy
from xpdist._base.spans import broadcast_window, concatenated, length, spans
from xpdist._engines.job import Job
from xpdist._engines.pairs import Extent, Filter, PairKind, Pairs

Compute: TypeAlias = Callable[[Job, Pairs, "Reduction"], Any]
"""An engine's `run`, or something that stands for it."""


class Block(NamedTuple):
    """Some rows of x against some rows of y. Blocks with the same batches and queries make a band."""

    batches: slice
    queries: slice
    rows: slice

    def of(self, pairs: Pairs) -> Pairs:
        """All the pairs of this block. Its rows are numbered from 0."""
        x, y = (
            contiguous(broadcast_window(array, self.batches)[:, span, :])
            for array, span in ((pairs.x, self.queries), (pairs.y, self.rows))
        )
        return Pairs("all", x, y, pairs.allow.window(self.queries, self.rows, self.batches))


class Whole(NamedTuple):
    """The set of pairs whose blocks are being merged."""

    job: Job
    """It says in what library, on what device and in what dtype the result is wanted."""
    kind: PairKind
    extent: Extent
    symmetric: bool = False
    """Whether the value of row i with row j is that of row j with row i."""
    deliver: Callable[[Array], Array] = lambda array: array
    """Brings an array of a block's result to the job's device."""

    @property
    def is_upper(self) -> bool:
        """Whether the blocks from the diagonal upwards are enough."""
        return self.symmetric or self.kind == "triangle"

    def blocks(self, steps: Extent) -> Iterator[Block]:
        (batches, n, m), upper = self.extent, self.is_upper
        for some, queries in itertools.product(spans(batches, steps.batches), spans(n, steps.n)):
            yield from (Block(some, queries, rows) for rows in spans(m, steps.m, queries.start * upper))


def needed(allow: Filter, blocks: Iterable[Block]) -> Iterator[Block]:
    """The blocks, each cut down to the corpus rows in its queries' groups. Each band keeps at least one."""
    if allow.groups is None:
        yield from blocks
        return
    starts, stops = map(to_numpy, allow.spans())
    for (batches, queries), same in itertools.groupby(blocks, lambda block: block[:2]):
        first, last = (
            (int(starts[queries.start]), int(stops[queries.stop - 1])) if length(queries) else (0, 0)
        )
        rows = [block.rows for block in same]
        kept = [slice(max(each.start, first), min(each.stop, last)) for each in rows]
        spare = slice(rows[0].start, min(rows[0].start + 1, rows[0].stop))
        yield from (Block(batches, queries, each) for each in [r for r in kept if length(r) > 0] or [spare])


Parts: TypeAlias = Iterable[tuple[Block, Any]]
"""Blocks in the order of `Whole.blocks`, each with its result."""


class Reduction(ABC):
    """An engine computes it for one block of pairs, and `merge` joins the blocks."""

    name: ClassVar[str]
    setting: Hashable = None
    """What a plan may depend on. An executable reads all else from the reduction when it runs."""
    is_empty = False
    """Whether it keeps nothing, so that no pair need be computed."""
    needs_tiles = False
    """Whether no engine's kernels can compute it, so that `from_tiles` must."""
    tracked = False
    """Whether the result must carry gradients back to arrays of the reduction's own."""

    @abstractmethod
    def merge(self, whole: Whole, parts: Parts) -> Any:
        """The result of the whole. Parts are computed as they are drawn, so few need be held at a time."""

    def from_tiles(self, compute: Compute, job: Job, pairs: Pairs) -> Any:
        """The result by array operations on stored tiles, for an engine with no kernels of its own for it."""
        raise NotImplementedError

    def from_candidates(self, compute: Compute, job: Job, pairs: Pairs) -> Any:
        """The result by array operations on listed pairs, for a filter that names each query's candidates."""
        raise NotImplementedError

    def suits_one_block(self, rounded: bool) -> bool:
        """Whether an engine's result, which may have to be `rounded` to float32, can be returned as it is."""
        return True

    def batch_bytes(self, whole: Whole) -> int:
        """The scratch that the result of a whole batch takes until it is merged."""
        return 0

    def steps(self, whole: Whole, most: Extent, room: int) -> Extent:
        """The size of blocks whose results each take at most `room` bytes of scratch."""
        return most

    def for_block(self, block: Block) -> Self:
        """The reduction that a block needs, with its part of any arrays."""
        return self

    def converted(self, convert: Callable[[Array], Array]) -> Self:
        """The reduction with its arrays in another library, or on another device."""
        return self

    def widened(self) -> Self:
        """The reduction in float64 from whose result `rounded` can make this one's in float32."""
        return self

    @abstractmethod
    def rounded(self, xp: Any, result: Any) -> Any:
        """The float32 result from that of `widened`."""


def bands(parts: Parts) -> Iterator[tuple[tuple[slice, slice], Parts]]:
    return itertools.groupby(parts, lambda part: part[0][:2])


def stacked(whole: Whole, results: Iterable[tuple[tuple[slice, slice], Array]]) -> Array:
    """One array (batches, n, ...) from that of each band."""
    xp, groups = whole.job.xp, itertools.groupby(results, lambda band: band[0][0])
    return concatenated(xp, [concatenated(xp, [array for _, array in same], 1) for _, same in groups])


def assembled(
    whole: Whole, results: Iterable[tuple[tuple[slice, slice], Sequence[Array]]], *, tracked: bool = False
) -> list[Array]:
    """The fields (batches, n, c) of a result from those of each band. Some fields may be None throughout."""
    job, size, out = whole.job, whole.extent[:2], list[Array]()
    done = ((band, [a if a is None else whole.deliver(a) for a in fields]) for band, fields in results)
    if tracked or job.tracked or not is_writable(job.xp):
        places, each = zip(*done, strict=True)
        columns = zip(*each, strict=True)
        return [None if f[0] is None else stacked(whole, zip(places, f, strict=True)) for f in columns]
    for band, fields in done:
        if tuple(map(length, band)) == size:
            return fields
        out = out or [
            a if a is None else job.xp.empty((*size, a.shape[2]), dtype=a.dtype, device=job.device)
            for a in fields
        ]
        for target, field in zip(out, fields, strict=True):
            if field is not None:
                target[(*band, ...)] = field
    return out
