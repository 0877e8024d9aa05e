"""Turns a strip's values into scores, and folds those into the running totals of its queries.

A strip's terms are added up in the working dtype, and those sums in float64.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from xpdist._engines.cpu.kernels.aggregate.call import AggregateCall, Strip
from xpdist._engines.cpu.kernels.printer import Printer, maximum, minimum
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.reductions.aggregate import kernel_scalar
from xpdist._engines.reductions.partial import Op, no_peak
from xpdist._ir.nodes import Node
from xpdist._ir.tiled_vjp import VALUE
from xpdist._llvm import elementary
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import RecordView
from xpdist._llvm.values import F64, I64, Pointer, Size, Value, Variable, integers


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
    """The lanes of a strip."""

    @property
    def fields(self) -> tuple[str, ...]:
        """Those of the `Partial`. A panel's totals are (labels, fields, lanes), with sums last."""
        return _FIELDS[self.op]

    def totals(self, columns: Size) -> Size:
        """Returns how many totals a query has for each label, given the columns of `values`, or else 1."""
        return columns + (len(self.fields) - 1)


_FIELDS = {
    "sum": ("sums",),
    "mean": ("weights", "sums"),
    "min": ("peaks",),
    "max": ("peaks",),
    "logsumexp": ("peaks", "weights"),
    "softmax": ("peaks", "weights", "sums"),
}


@cached
def fold_kernel(program: Program, fold: Fold) -> Kernel:
    """Takes a `Strip`, its values, which it overwrites, what `allowed_kernel` wrote, and a panel's totals.

    `allowed` is null if all pairs are. The totals are those of label 0, which need not exist.
    """
    builder, real = Builder(program.machine, "fold"), program.real
    call, strip = RecordView(AggregateCall, builder.pointer()), Strip.declare(builder)
    scores, allowed, totals = builder.pointers(real, integers(real.bits), F64)
    printer = Printer(program, call.end())
    for mask in (None, allowed) if fold.is_filtered else (None,):
        with builder.when(allowed.exists().equals(mask is not None)):
            if not fold.has_labels:
                _Run(fold, printer, call, strip, scores, mask).add_to(totals)
                continue
            with _each_run(call.pointer("by", I64) + strip.row, strip) as (run, label):
                _Run(fold, printer, call, run, scores, mask).add_to(
                    totals + label * (fold.totals(1) * fold.width)
                )
    return builder.finish()


@contextmanager
def _each_run(labels: Pointer, strip: Strip) -> Iterator[tuple[Strip, Value]]:
    """Loops over the runs of rows that have the same label."""
    builder, row = labels.builder, Variable(strip.first)
    with builder.repeat(lambda: row.value < strip.last):
        first, label = row.value, labels[row.value]
        row.value += 1
        with builder.repeat(
            lambda: (row.value < strip.last) & labels[row.value.at_most(strip.last - 1)].equals(label)
        ):
            row.value += 1
        yield strip._replace(first=first, last=row.value), label


class _Run:
    """Emits the fold of some rows of a strip that go to the same totals."""

    def __init__(
        self,
        fold: Fold,
        printer: Printer,
        call: RecordView,
        strip: Strip,
        scores: Pointer,
        allowed: Pointer | None,
    ) -> None:
        self._fold, self._printer, self._call, self._strip = fold, printer, call, strip
        self._scores, self._allowed, self._builder, self._width = scores, allowed, printer.builder, fold.width

    def add_to(self, totals: Pointer) -> None:
        op, width = self._fold.op, self._width
        if op in ("min", "max"):
            join, peak = minimum if op == "min" else maximum, self._running(no_peak(op))
            with self._each_score(no_peak(op)) as (_, score):
                peak.value = join(peak.value, score)
            totals[0] = join(totals.load(0, width), peak.value.to(F64))
        elif op in ("logsumexp", "softmax"):
            self._add_exponentials(totals)
        elif self._fold.columns_at_once:
            with self._each_score(0) as (row, score):
                self._scores[row * width] = score
        else:
            total = self._running(0)
            with self._each_score(0) as (_, score):
                total.value += score
            self._add(totals + self._fold.fields.index("sums") * width, total.value)
        if op == "mean":
            self._add(totals, self._count())
        if self._fold.columns_at_once:
            self._add_values(totals + self._fold.fields.index("sums") * width)

    def _running(self, initial: float) -> Variable:
        return self._builder.variable(initial, self._scores.kind, self._width)

    def _add(self, total: Pointer, amount: Value) -> None:
        total[0] = total.load(0, self._width) + amount.to(F64)

    @contextmanager
    def _each_score(self, barred: float) -> Iterator[tuple[Value, Value]]:
        """Loops over the rows with their scores. A pair that is not allowed has the score `barred`."""
        fold, call, strip, real = self._fold, self._call, self._strip, self._scores.kind
        known = {kernel_scalar(place): call.pointer("scalars", real)[place] for place in range(fold.scalars)}
        bias = call.pointer("bias", real) + (strip.batch * call["bias_batch_step"] + strip.row)
        with self._builder.loop(strip.first, strip.last) as row:
            (score,) = self._printer(
                [fold.kernel], known | {VALUE: self._scores.load(row * fold.width, fold.width)}
            )
            score = (score + bias[row] if fold.has_bias else score).splat(fold.width)
            if self._allowed is not None:
                score = (self._allowed.load(row * fold.width, fold.width) < 0).select(score, barred)
            yield row, score

    def _count(self) -> Value:
        first, last = self._strip.first, self._strip.last
        if self._allowed is None:
            return last - first
        count = self._builder.variable(0, self._allowed.kind, self._width)
        with self._builder.loop(first, last) as row:
            count.value -= self._allowed.load(row * self._width, self._width)
        return count.value

    def _add_exponentials(self, totals: Pointer) -> None:
        """Raises the peak, rescales the other totals to it, and leaves the weights in the strip."""
        builder, width, scores = self._builder, self._width, self._scores
        before = totals.load(0, width).to(scores.kind)
        peak, weight = Variable(before), self._running(0)
        with self._each_score(no_peak("max")) as (row, score):
            scores[row * width], peak.value = score, peak.value.at_least(score)
        shift = (abs(peak.value) < -no_peak("max")).select(peak.value, 0)
        with builder.when((peak.value > before).any()):
            totals[0], factor = peak.value.to(F64), elementary.normal_exp(before.to(F64) - shift.to(F64))
            with builder.loop(1, self._fold.totals(self._call["columns"])) as place:
                totals[place * width] = totals.load(place * width, width) * factor
        with builder.loop(self._strip.first, self._strip.last) as row:
            term = elementary.normal_exp(scores.load(row * width, width) - shift)
            weight.value += term
            if self._fold.columns_at_once:
                scores[row * width] = term
        self._add(totals + width, weight.value)

    def _add_values(self, sums: Pointer) -> None:
        """Multiplies the strip by its rows of `values`, a few columns at a time."""
        builder, call, strip, width = self._builder, self._call, self._strip, self._width
        count, real, at_once = call["columns"], self._scores.kind, self._fold.columns_at_once
        values = call.pointer("values", real) + (strip.batch * call["values_batch_step"] + strip.row * count)
        with builder.loop(0, count, at_once) as column:
            # The last columns overlap those before them, whose sums are not added again.
            left, running = column.at_most(count - at_once), [self._running(0) for _ in range(at_once)]
            with builder.loop(strip.first, strip.last) as row:
                weights, line = self._scores.load(row * width, width), values + (row * count + left)
                for place, total in enumerate(running):
                    value = line[place].splat(width)
                    if self._allowed is not None:
                        # A weight of 0 would not keep out a value that is NaN or infinite.
                        value = (value.bits() & self._allowed.load(row * width, width)).view(real)
                    total.value = weights.fma(value, total.value)
            for place, total in enumerate(running):
                with builder.when(left + place >= column):
                    self._add(sums + (left + place) * width, total.value)


def clear_totals(fold: Fold, call: RecordView, totals: Pointer, count: Value) -> None:
    """Sets the totals of `count` panels and labels to those over no pairs."""
    builder, size = count.builder, fold.totals(call["columns"])
    first = no_peak(fold.op) if fold.fields[0] == "peaks" else 0
    with builder.loop(0, count * size, size) as start:
        totals[start * fold.width] = builder.constant(first, F64, fold.width)
        with builder.loop(start + 1, start + size) as place:
            totals[place * fold.width] = builder.constant(0, F64, fold.width)


def write_totals(
    fold: Fold, call: RecordView, totals: Pointer, out: dict[str, Pointer], query: Value, labels: list[Value]
) -> None:
    """Rounds the `totals` of one lane into row `query` of the results, for a range of labels."""
    builder, size = query.builder, fold.totals(call["columns"])
    for place, name in enumerate(fold.fields):
        if name == "sums" and fold.columns_at_once:
            count, step, start = call["columns"], builder.constant(1), query * call["columns"]
        else:
            count, step, start = labels[1] - labels[0], size, query * call["labels"] + labels[0]
        with builder.loop(0, count) as column:
            out[name][start + column] = totals[(column * step + place) * fold.width].to(out[name].kind)
