"""The driver of `paired` for pairs that are listed by their row numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, contiguous, to_library
from xpdist._base.spans import spans
from xpdist._engines.pairs import Extent, Pairs, Shape
from xpdist._engines.reductions.base import Block, Reduction
from xpdist._engines.reductions.listed import where_present
from xpdist._engines.reductions.store import STORE
from xpdist._inputs.rows import Rows
from xpdist._run.arguments import Metric
from xpdist._run.call import Call, Request, read_call
from xpdist._run.driver import Driver, Operands
from xpdist._run.filters import row_numbers
from xpdist._run.keys import key_of
from xpdist._run.paired import BYTES_A_LISTED_PAIR
from xpdist._run.segments import Segment
from xpdist._run.selection import Selection
from xpdist._run.staging import Staged


def listed(x: Any, y: Any, pairs: Any, metric: Metric, similarity: bool, params: dict[str, Any]) -> Array:
    request = Request("paired", "listed", similarity)
    call, rows = read_call(request, key_of(request, x, y, metric, params), x, y, metric, params)
    xp, sides = call.xp, (rows[0], rows[-1])
    given = [to_library(each, xp, call.device, xp.int64) for each in _read_pairs(pairs, sides)]
    shape = np.broadcast_shapes(*(each.shape for each in given))
    # Numbers that could not be checked without waiting for a GPU count as absent if they are out of range.
    known = [(numbers >= 0) & (numbers < own.count) for numbers, own in zip(given, sides, strict=True)]
    safe = [xp.where(flags, numbers, 0) for flags, numbers in zip(known, given, strict=True)]
    present, left, right = (
        xp.reshape(xp.broadcast_to(each, shape), (-1,)) for each in (known[0] & known[1], *safe)
    )

    def values_of(left: Array, right: Array) -> Array:
        driver = ListedDriver(call, sides, left.shape[0])
        return driver.guarded(driver.reduce, STORE, Operands(*sides, selection=Selection(left, right)))

    if not (sides[0].count and sides[1].count):
        return xp.full(shape, math.nan, dtype=getattr(xp, call.dtype), device=call.device)
    is_traced = ListedDriver(call, sides, 1).bound.job.graph is not None
    return xp.reshape(where_present(present, values_of, left, right, is_traced=is_traced), shape)


def _read_pairs(pairs: Any, sides: Sequence[Rows]) -> list[Array]:
    if not isinstance(pairs, tuple) or len(pairs) != 2:
        raise TypeError(
            f"pairs must be a tuple (i, j) of row numbers, not {type(pairs).__name__}; for an array of "
            "shape (2, E), pass tuple(pairs)"
        )
    for rows in sides:
        if len(rows.shape) > 2:
            raise ValueError(f"with pairs, {rows.name} must have shape (rows, features), not {rows.shape}")
    left, right = (row_numbers(f"pairs[{side}]", pairs[side], sides[side].count) for side in (0, 1))
    try:
        np.broadcast_shapes(left.shape, right.shape)
    except ValueError:
        raise ValueError(
            f"pairs has shapes {tuple(left.shape)} and {tuple(right.shape)}, which do not broadcast; "
            "for a list of rows j for each i, pass i[:, None]"
        ) from None
    return [left, right]


class ListedDriver(Driver):
    """The `Selection` of its operands holds the two flat row numbers of each of its `count` pairs."""

    def __init__(self, call: Call, sides: Sequence[Rows], count: int) -> None:
        self._listed_count = count
        super().__init__(call, sides[:1], [Segment(sides[1], keep=False)])

    def _shape(self, queries: Sequence[Rows], segments: Sequence[Segment]) -> tuple[Shape, Extent]:
        return (), Extent(1, self._listed_count, 1)

    def _fits(self, queries: Sequence[Rows], segments: Sequence[Segment]) -> bool:
        return False

    def _cut(self, reduction: Reduction, operands: Operands) -> Iterator[Staged]:
        bound, sides, numbers = self.bound, operands[:2], operands.selection[:2]
        # Rows that have to be encoded or sent are gathered pair by pair, unless all of them are less to do.
        is_whole = not bound.remote and all(
            rows.count * bound.row_bytes(rows) <= min(bound.block_bytes, self.count * bound.row_bytes(rows))
            for rows in sides
        )
        each = 0 if is_whole else max(bound.row_bytes(rows, gathered=True) for rows in sides)
        whole = [bound.encode(rows) for rows in sides] if is_whole else []
        for some in spans(self.count, bound.result_bytes // (BYTES_A_LISTED_PAIR + each)):
            left, right = (contiguous(own[some]) for own in numbers)
            if is_whole:
                pairs = Pairs("listed", whole[0], whole[1], numbers=(left, right))
            else:
                pairs = Pairs("listed", bound.encode(sides[0].take(left)), bound.encode(sides[1].take(right)))
            yield Staged(Block(slice(0, 1), some, slice(0, 1)), bound, pairs)
