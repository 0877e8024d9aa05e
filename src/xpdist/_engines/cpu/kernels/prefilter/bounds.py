"""Proves from two int8 codes that a pair misses a threshold, by the inequalities of docs/prefilter.md."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from xpdist._engines.cpu.kernels.prefilter.codes import CodeInfo, rounding
from xpdist._engines.cpu.kernels.printer import Printer
from xpdist._engines.cpu.kernels.program import Program
from xpdist._llvm.values import F32, F64, Pointer, Value


def estimate_factor(program: Program, query_scale: Value) -> Value:
    return -query_scale if program.tiling.geometry == "product" else -2 * query_scale


def estimated(program: Program, factor: Value, other: CodeInfo, product: Value) -> Value:
    """Turns the dot product of two codes into a number that ranks a query's pairs about as values do."""
    scaled = product.to(F32) * other.scale
    return scaled * factor if program.tiling.geometry == "product" else scaled.fma(factor, other.size)


class BoundTest(NamedTuple):
    """The parts of an inequality that depend only on the query and its threshold.

    A pair is ruled out if its estimate, plus the other row's metadata times these weights, exceeds `cutoff`.
    """

    factor: Value
    error_weight: Value
    cutoff: Value
    size_weight: Value | None = None
    """For differences the estimate already includes the size, and this weighs the second bound's norm."""
    second_error_weight: Value | None = None
    second_cutoff: Value | None = None

    @staticmethod
    def of(
        printer: Printer, d: Value, quantiser: Pointer, own: CodeInfo, threshold: Value, twice: bool
    ) -> BoundTest:
        """`twice` adds the second bound for differences, if the metadata has norms."""
        program, slack, factor = printer.program, rounding(d), estimate_factor(printer.program, own.scale)
        if program.tiling.geometry == "product":
            bound = printer.surrogate_bound(threshold).to(F32)
            return BoundTest(factor, -own.size, -bound, -(own.error + 2 * slack * own.size))
        if program.tiling.is_length:
            least, scale = float(np.finfo(program.graph.dtype).smallest_normal), quantiser.cast(F64)[3]
            radius = ((threshold.at_least(0) + least) * scale.to(program.real)).to(F32)
        else:
            radius = printer.surrogate_bound(threshold).to(F32).at_least(0).sqrt()
        radius *= 1 + 2 * slack
        # The query's size has had the square of its error taken off, which leaves the cross term.
        cutoff = radius.fma(radius + 2 * own.error, -own.size)
        first = factor, -2 * (radius + own.error), cutoff
        if not twice or own.norm is None:
            return BoundTest(*first)
        weight, second_cutoff = -2 * (1 + 2 * slack), radius * radius - own.norm * own.norm
        return BoundTest(*first, weight * own.error, weight * (own.norm + 3 * own.error), second_cutoff)

    def write(self, fields: Pointer, pitch: int) -> None:
        for field, value in enumerate(self):
            if value is not None:
                fields[pitch * field] = value

    @staticmethod
    def read(program: Program, fields: Pointer, pitch: int, twice: bool) -> BoundTest:
        used = 6 if twice else 4 if program.tiling.geometry == "product" else 3
        return BoundTest(*(fields.load_volatile(pitch * field, 1) for field in range(used)))

    def passes(self, other: CodeInfo, estimate: Value) -> Value:
        """Returns the pairs that cannot be ruled out, which include all that involve a NaN."""
        first = other.error.fma(self.error_weight, estimate)
        if self.size_weight is None:
            return ~(first > self.cutoff)
        if self.second_error_weight is None or self.second_cutoff is None or other.norm is None:
            return ~(other.size.fma(self.size_weight, first) > self.cutoff)
        factor = other.norm + self.size_weight
        second = other.norm.fma(factor, other.error.fma(self.second_error_weight, estimate - other.size))
        return ~((first > self.cutoff) | (second > self.second_cutoff))
