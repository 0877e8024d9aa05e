"""The driver of `paired`, whose operands broadcast along every axis but the last."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from xpdist._base.arrays import Array, contiguous
from xpdist._engines.pairs import Extent, Pairs, Shape
from xpdist._engines.reductions.base import Block, Reduction
from xpdist._inputs.reading import paired_shape
from xpdist._inputs.rows import Rows
from xpdist._run.batches import cut_batches, own_batches
from xpdist._run.driver import Driver, Operands, array_of
from xpdist._run.segments import Segment
from xpdist._run.staging import Staged

# The two row numbers of a listed pair take this many bytes, with the arrays from which they are made.
BYTES_A_LISTED_PAIR = 32


class PairedDriver(Driver):
    """Its `lead` is the shape of the result, any axis of which may be cut."""

    def _shape(self, queries: Sequence[Rows], segments: Sequence[Segment]) -> tuple[Shape, Extent]:
        shape = paired_shape(queries[0], segments[0].rows)
        return shape, Extent(1, math.prod(shape), 1)

    def _fits(self, queries: Sequence[Rows], segments: Sequence[Segment]) -> bool:
        return self._scratch(queries[0], segments[0].rows, self.lead) <= self.bound.block_bytes

    def _scratch(self, x: Rows, y: Rows, block: Shape) -> int:
        encoding = max(own_batches(rows.shape[:-1], block) * self.bound.row_bytes(rows) for rows in (x, y))
        return max(encoding, (x.shape != y.shape) * math.prod(block) * BYTES_A_LISTED_PAIR)

    def one_block(self, reduction: Reduction, operands: Operands) -> Pairs | None:
        if not self._in_one_block or self._rounds:
            return None
        if self._as_given and operands.queries.shape == operands.corpus.shape:
            return Pairs("listed", array_of(operands.queries), array_of(operands.corpus))
        (x,), (segment,) = self.rows(operands)
        return self._listed(x, segment.rows, self.lead)

    def _cut(self, reduction: Reduction, operands: Operands) -> Iterator[Staged]:
        (x,), (segment,) = self.rows(operands)
        for some in cut_batches(self.lead, partial(self._scratch, x, segment.rows), self.bound.block_bytes):
            parts = (rows.in_batches(some.box[:-1]) for rows in (x, segment.rows))
            left, right = (rows if rows.count == 1 else rows.window(some.box[-1]) for rows in parts)
            block = Block(slice(0, 1), some.flat, slice(0, 1))
            yield Staged(block, self.bound, self._listed(left, right, some.shape))

    def _listed(self, x: Rows, y: Rows, shape: Shape) -> Pairs:
        """Rows that broadcast to `shape` are not copied, but listed by their numbers."""
        xp = x.xp

        def numbers(rows: Rows) -> Array:
            own = xp.arange(math.prod(rows.shape[:-1]), dtype=xp.int64, device=x.device)
            return contiguous(xp.reshape(xp.broadcast_to(xp.reshape(own, rows.shape[:-1]), shape), (-1,)))

        def flat(rows: Rows) -> Array:
            encoded = self.bound.encode(rows)
            count = math.prod(encoded.shape[:-1])
            return encoded if encoded.ndim == 2 else xp.reshape(encoded, (count, encoded.shape[-1]))

        return Pairs(
            "listed", flat(x), flat(y), numbers=None if x.shape == y.shape else (numbers(x), numbers(y))
        )
