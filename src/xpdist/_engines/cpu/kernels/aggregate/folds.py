"""Turns a strip's values into scores, and folds those into the running totals of its queries.

A strip's terms are added up in the working dtype, and those sums in float64.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from xpdist._engines.cpu.kernels.aggregate.allowed import Allowed
from xpdist._engines.cpu.kernels.aggregate.call import AggregateCall, Strip, StripScratch
from xpdist._engines.cpu.kernels.printer import Printer, maximum, minimum
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.reductions.aggregate import kernel_scalar
from xpdist._engines.reductions.partial import FIELDS, Op, no_peak
from xpdist._ir.nodes import Node
from xpdist._ir.tiled_vjp import VALUE
from xpdist._llvm import elementary
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import RecordView
from xpdist._llvm.values import BOOL, F64, I64, Pointer, Size, Value, Variable


class Fold(NamedTuple):
    """What the kernels of an `Aggregate` are compiled for."""

    op: Op
    kernel: Node
    scalars: int
    has_bias: bool
    has_labels: bool
    is_filtered: bool
    columns_at_once: int
    """How many columns of `values` are summed in registers, or 0 if there are none."""
    width: int
    """The queries in a strip."""
    rows_at_once: int
    """So many rows are scored together, which fills the vectors and hides the latency of a long kernel."""

    @property
    def lanes(self) -> int:
        return self.rows_at_once * self.width

    @property
    def fields(self) -> tuple[str, ...]:
        """Those of the `Partial`. A panel's totals are (labels, fields, lanes), with sums last."""
        return FIELDS[self.op][::-1]


def totals_of(op: Op, columns: Size) -> Size:
    """Returns how many totals a query has for each label, given the columns of `values`, or else 1."""
    return columns + (len(FIELDS[op]) - 1)


@cached
def fold_kernel(program: Program, fold: Fold) -> Kernel:
    """Takes a `Strip`, what `allowed_kernel` returned, a `StripScratch`, and the totals of the panel.

    The totals are addressed as if they began with label 0.
    """
    builder = Builder(program.machine, "fold")
    call, strip, found = (
        RecordView(AggregateCall, builder.pointer()),
        Strip.declare(builder),
        builder.integer(),
    )
    scratch, totals = StripScratch(builder.pointer(program.real), fold.width), builder.pointer(F64)
    is_partial = found.equals(Allowed.SOME) if fold.is_filtered else builder.constant(0, BOOL)
    run = partial(_Run, fold, Printer(program, call.end()), call, scratch, is_partial)
    if fold.has_labels:
        with _each_run(call.pointer("by", I64) + strip.row, strip) as (some, label):
            run(some).add_to(totals + label * (totals_of(fold.op, 1) * fold.width))
    else:
        run(strip).add_to(totals)
    return builder.finish()


@contextmanager
def _each_run(labels: Pointer, strip: Strip) -> Iterator[tuple[Strip, Value]]:
    """Loops over the runs of rows that have the same label."""
    builder, row, final = labels.builder, Variable(strip.first), strip.last - 1
    with builder.repeat(lambda: row.value <= final):
        first, label = row.value, labels[row.value]
        row.value += 1
        with builder.repeat(lambda: (row.value <= final) & labels[row.value.at_most(final)].equals(label)):
            row.value += 1
        yield strip._replace(first=first, last=row.value), label


@dataclass(frozen=True)
class _Run:
    """Emits the fold of some rows of a strip that go to the same totals."""

    fold: Fold
    printer: Printer
    call: RecordView
    scratch: StripScratch
    is_partial: Value
    """Whether the filter bars any pair. Only then does the scratch say which are allowed."""
    strip: Strip

    def add_to(self, totals: Pointer) -> None:
        fold, op, width = self.fold, self.fold.op, self.fold.width
        sums = totals + (len(fold.fields) - 1) * width
        if op in ("min", "max"):
            join, peak = minimum if op == "min" else maximum, self._running(no_peak(op))
            for _, scores in self._scores(no_peak(op)):
                peak.value = join(peak.value, scores)
            totals[0] = join(totals.load(0, width), self._merged(peak.value, join).to(F64))
        elif op in ("logsumexp", "softmax"):
            self._add_exponentials(totals)
        elif fold.columns_at_once:
            for place, scores in self._scores(0):
                self.scratch.scores[place] = scores
        else:
            total = self._running(0)
            for _, scores in self._scores(0):
                total.value += scores
            self._add(sums, total.value)
        if op == "mean":
            self._add(totals, self._count())
        if fold.columns_at_once:
            for is_partial in (False, True)[: 1 + fold.is_filtered]:
                with self.printer.builder.when(self.is_partial.equals(is_partial)):
                    self._add_values(sums, is_partial)

    def _running(self, initial: float, lanes: int = 0) -> Variable:
        return self.printer.builder.variable(initial, self.printer.program.real, lanes or self.fold.lanes)

    def _merged(self, vector: Value, join: Callable[[Value, Value], Value]) -> Value:
        """Joins the rows of a vector that holds several."""
        return vector if vector.lanes <= self.fold.width else self._merged(join(*vector.halves()), join)

    def _add(self, total: Pointer, amount: Value) -> None:
        total[0] = total.load(0, self.fold.width) + self._merged(amount, operator.add).to(F64)

    def _scores(self, barred: float) -> Iterator[tuple[Value, Value]]:
        """Emits loops over the scores, a few rows at a time, and yields those with their place in the strip.

        The body of the Python `for` runs twice. In the second loop, which takes the last rows or all of a
        filtered strip, a pair that is barred or lies beyond the run has the score `barred`.
        """
        fold, call, strip, builder = self.fold, self.call, self.strip, self.printer.builder
        real, rows, lanes = self.printer.program.real, fold.rows_at_once, fold.lanes
        known = {kernel_scalar(place): call.pointer("scalars", real)[place] for place in range(fold.scalars)}
        bias = call.pointer("bias", real) + (strip.batch * call["bias_batch_step"] + strip.row)

        def scores(row: Value, present: Value | None) -> Value:
            values = self.scratch.values.load(row * fold.width, lanes)
            (found,) = self.printer([fold.kernel], known | {VALUE: values})
            if fold.has_bias:
                found += _spread(bias.load(row, rows, present), [i // fold.width for i in range(lanes)])
            return found.splat(lanes)

        whole = self.is_partial.select(strip.first, strip.last - ((strip.last - strip.first) & (rows - 1)))
        with builder.loop(strip.first, whole, rows) as row:
            yield row * fold.width, scores(row, None)
        allowed = self.scratch.allowed
        is_whole = self.is_partial.select(0, -1).to(allowed.kind)
        with builder.loop(whole, strip.last, rows) as row:
            # The conditions are joined as sign bits, since LLVM would pack and unpack so many booleans.
            kept, present = allowed.load(row * fold.width, lanes) | is_whole, None
            if rows > 1:
                kept &= builder.lane_numbers(lanes).to(allowed.kind) - ((strip.last - row) * fold.width).to(
                    allowed.kind
                )
                present = builder.first_lanes(strip.last - row, rows)
            yield row * fold.width, (kept < 0).select(scores(row, present), barred)

    def _count(self) -> Value:
        """Returns how many pairs each query has."""
        builder, allowed, width = self.printer.builder, self.scratch.allowed, self.fold.width
        first, last = self.strip.first, self.strip.last
        count = Variable(self.is_partial.select(0, last - first).to(allowed.kind).splat(width))
        with builder.when(self.is_partial), builder.loop(first, last) as row:
            count.value -= allowed.load(row * width, width)
        return count.value

    def _add_exponentials(self, totals: Pointer) -> None:
        """Raises the peak, rescales the other totals to it, and leaves the weights in place of the scores."""
        builder, fold, width, stored = self.printer.builder, self.fold, self.fold.width, self.scratch.scores
        highest, weight = self._running(-math.inf), self._running(0)
        for place, scores in self._scores(-math.inf):
            stored[place], highest.value = scores, highest.value.at_least(scores)
        before = totals.load(0, width).to(stored.kind)
        peak = before.at_least(self._merged(highest.value, Value.at_least))
        shift = (abs(peak) < math.inf).select(peak, 0)
        with builder.when((peak > before).any()):
            totals[0], factor = peak.to(F64), elementary.quick_exp(before.to(F64) - shift.to(F64))
            with builder.loop(1, totals_of(fold.op, self.call["columns"])) as place:
                totals[place * width] = totals.load(place * width, width) * factor
        shift = _spread(shift, [lane % width for lane in range(fold.lanes)])
        with builder.loop(self.strip.first * width, self.strip.last * width, fold.lanes) as place:
            terms = elementary.quick_exp(stored.load(place, fold.lanes) - shift)
            weight.value += terms
            if fold.columns_at_once:
                stored[place] = terms
        self._add(totals + width, weight.value)

    def _add_values(self, sums: Pointer, is_partial: bool) -> None:
        """Multiplies the scores by their rows of `values`, a few columns at a time."""
        builder, call, strip, width = self.printer.builder, self.call, self.strip, self.fold.width
        count, real, at_once = call["columns"], self.printer.program.real, self.fold.columns_at_once
        values = call.pointer("values", real) + (strip.batch * call["values_batch_step"] + strip.row * count)
        with builder.loop(0, count, at_once) as column:
            # The last columns overlap those before them, whose sums are not added again.
            left, running = column.at_most(count - at_once), [self._running(0, width) for _ in range(at_once)]
            with builder.loop(strip.first, strip.last) as row:
                weights, line = self.scratch.scores.load(row * width, width), values + (row * count + left)
                for place, total in enumerate(running):
                    value = line[place].splat(width)
                    if is_partial:
                        # A weight of 0 would not keep out a value that is NaN or infinite.
                        value = (value.bits() & self.scratch.allowed.load(row * width, width)).view(real)
                    total.value = weights.fma(value, total.value)
            for place, total in enumerate(running):
                with builder.when(left + place >= column):
                    self._add(sums + (left + place) * width, total.value)


def _spread(vector: Value, order: list[int]) -> Value:
    return vector.splat(len(order)) if vector.lanes == 1 else vector.shuffle(vector, order)


def clear_totals(fold: Fold, call: RecordView, totals: Pointer) -> None:
    """Sets the totals of one panel and label to those over no pairs."""
    builder = totals.builder
    totals[0] = builder.constant(no_peak(fold.op) if fold.fields[0] == "peaks" else 0, F64, fold.width)
    with builder.loop(1, totals_of(fold.op, call["columns"])) as place:
        totals[place * fold.width] = builder.constant(0, F64, fold.width)
