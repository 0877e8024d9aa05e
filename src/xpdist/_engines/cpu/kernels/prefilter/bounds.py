"""The screened scan: products of 8-bit codes rule out most pairs, and the rest are computed exactly."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from xpdist._engines.cpu.kernels.prefilter.codes import (
    Table,
    rounding,
)
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.search.streaming import reach
from xpdist._llvm.values import F32, F64, Pointer, Value


class Test(NamedTuple):
    """A query's factors for the table of another row. A pair is ruled out if they add up to over `most`."""

    product: Value
    error: Value
    most: Value
    size: Value | None = None
    """The estimate of a gap includes the size, so this is for the length in its second bound."""
    second_error: Value | None = None
    second_most: Value | None = None

    @staticmethod
    def factor(program: Program, scale: Value) -> Value:
        """For the product, from the query's scale."""
        return -scale if program.tiling.geometry == "product" else -2 * scale

    @staticmethod
    def of(printer: Printer, d: Value, settings: Pointer, own: Table, limit: Value, twice: bool) -> Test:
        """A gap may be bounded `twice`, if the tables have lengths."""
        program, slack, factor = printer.program, rounding(d), Test.factor(printer.program, own.scale)
        if program.tiling.geometry == "product":
            bound = reach(printer, limit).to(F32)
            return Test(factor, -own.size, -bound, -(own.error + 2 * slack * own.size))
        if program.tiling.is_length:
            least, zoom = float(np.finfo(program.graph.dtype).smallest_normal), settings.cast(F64)[3]
            radius = ((limit.at_least(0) + least) * zoom.to(program.real)).to(F32)
        else:
            radius = reach(printer, limit).to(F32).at_least(0).sqrt()
        radius *= 1 + 2 * slack
        # The query's size has had the square of its error taken off, which leaves the cross term.
        most = radius.fma(radius + 2 * own.error, -own.size)
        first = factor, -2 * (radius + own.error), most
        if not twice or own.length is None:
            return Test(*first)
        weight, second_most = -2 * (1 + 2 * slack), radius * radius - own.length * own.length
        return Test(*first, weight * own.error, weight * (own.length + 3 * own.error), second_most)

    @staticmethod
    def read(program: Program, fields: Pointer, pitch: int, twice: bool) -> Test:
        used = 6 if twice else 4 if program.tiling.geometry == "product" else 3
        return Test(*(fields.load_volatile(pitch * field, 1) for field in range(used)))

    def passes(self, other: Table, estimate: Value) -> Value:
        total = other.error.fma(self.error, estimate)
        if self.size is None:
            return ~(total > self.most)
        if self.second_error is None or self.second_most is None or other.length is None:
            return ~(other.size.fma(self.size, total) > self.most)
        second = other.length.fma(
            other.length + self.size, other.error.fma(self.second_error, estimate - other.size)
        )
        return ~((total > self.most) | (second > self.second_most))


def estimated(program: Program, factor: Value, other: Table, product: Value) -> Value:
    """From the product of two codes, what ranks one query's pairs about as their values do."""
    scaled = product.to(F32) * other.scale
    return scaled * factor if program.tiling.geometry == "product" else scaled.fma(factor, other.size)
