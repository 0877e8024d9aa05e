"""The gradients of a band of rows from all their pairs in a matrix, with features across the lanes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from xpdist._engines.cpu.kernels.gradients.pairwise import row_gradient_kernel
from xpdist._engines.cpu.kernels.printer import Fold, Printer
from xpdist._engines.cpu.kernels.program import Program, cost
from xpdist._engines.cpu.kernels.single_pair import RowEvaluator
from xpdist._ir.nodes import ROW_A, Node, walk
from xpdist._ir.pulling import Derivative, Pull
from xpdist._ir.pushing import OTHER, coefficient, pushed, signed_branches, summed
from xpdist._ir.tiling import plane, stat
from xpdist._llvm.builder import Builder, each_vector
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.values import BOOL, F64, I64, Pointer, Value, Variable

COEFFICIENT_BLOCK = {"a": (48, 512), "b": (96, 192)}
"""The rows and columns whose coefficients are made at a time, for the gradients of each side."""
TALLEST = 8
"""Scratch has room for this many rows beyond the band."""


def pitch(side: str) -> int:
    """From one row of coefficients to the next. Were it a power of two, they would share a few cache sets."""
    return COEFFICIENT_BLOCK[side][1] + 16


class _Operand(NamedTuple):
    size: Value
    rows: Pointer
    planes: Pointer
    stats: Pointer
    stat_step: Value


class _Input(NamedTuple):
    values: Pointer
    row_step: Value
    column_step: Value
    """0 or 1."""


def _accumulate(
    printer: Printer, so_far: Value, term: Node, known: Mapping[Node, Value], sign: int = 1
) -> Value:
    """The sum with one more term, in the form that takes the fewest instructions."""
    if term.op == "neg":
        return _accumulate(printer, so_far, term.args[0], known, -sign)
    if (branches := signed_branches(term)) is not None:
        for condition, branch in branches:
            added = _accumulate(printer, so_far, branch, known, sign)
            so_far = printer([condition], known)[0].select(added, so_far)
        return so_far
    if term.op == "mul":
        left, right = printer(term.args, known)
        return (left if sign > 0 else -left).fma(right, so_far)
    (value,) = printer([term], known)
    return so_far + value if sign > 0 else so_far - value


class _Band:
    """Emits the work on the rows from `first` to `last` of the pull's side, in one batch."""

    def __init__(
        self, printer: Printer, derivative: Derivative, pull: Pull, call: Pointer, batch: Value
    ) -> None:
        builder, real = printer.builder, printer.program.real
        self.printer, self.builder, self.derivative, self.pull = printer, builder, derivative, pull
        self.real, self.lanes = real, printer.program.lanes
        fields = (call[place] for place in range(2**8))
        self.d, outs = next(fields), {side: (builder.at(next(fields), real), next(fields)) for side in "ab"}
        out, self.out_step = outs[pull.side]
        self.operands = {}
        for side in "ab":
            count, batches, rows, planes, stats = (next(fields) for _ in range(5))
            start, width = batch.at_most(batches - 1) * count, len(getattr(derivative, side).planes)
            rows_at, planes_at = (
                builder.at(rows, real) + start * self.d,
                builder.at(planes, real) + start * self.d * width,
            )
            self.operands[side] = _Operand(
                count, rows_at, planes_at, builder.at(stats, real) + start, batches * count
            )
        self.inputs = {
            leaf: _Input(builder.at(next(fields), real) + batch * next(fields), next(fields), next(fields))
            for leaf in derivative.inputs
        }
        self.own, self.other = self.operands[pull.side], self.operands[OTHER[pull.side]]
        self.out = out + batch * self.own.size * self.d

    def redo(self, row: Value, exact: Pointer) -> None:
        seeds, own_step, other_step = self.inputs[self.derivative.inputs[0]]
        if self.pull.side == "b":
            own_step, other_step = other_step, own_step
        pairs = self.other.rows, None, None, 0, self.other.size, seeds + row * own_step, other_step
        self.builder.call(
            row_gradient_kernel(self.printer.program, self.pull),
            *(self.printer.parameters, self.d, self.own.rows + row * self.d, *pairs),
            *(exact, self.out + row * self.d, self.out_step),
        )


class _TiledBand(_Band):
    def run(self, first: Value, last: Value, vectors: int, scratch: list[Pointer], exact: Pointer) -> None:
        builder, lanes, tiled, side = self.builder, self.lanes, self.pull.tiled, self.pull.side
        assert tiled is not None
        self.tiled, self.first, self.height = tiled, first, last - first
        self.coefficients, self.pushed, self.sums = (
            scratch[0].cast(self.real),
            scratch[1].cast(self.real),
            scratch[2].cast(F64),
        )
        self.room = self.d.rounded_up(vectors * lanes)
        """For the features of each push of a row."""
        self.tile_size = self.operands["a"].size.at_most(COEFFICIENT_BLOCK[side][0]).rounded_up(
            TALLEST
        ) * pitch(side)
        self.tile_size += TALLEST * pitch(side)
        with builder.loop(0, (self.height + TALLEST) * self.room * len(tiled.pushes), lanes) as place:
            self.pushed.store(place, builder.constant(0, self.real, lanes))
        with builder.loop(0, pitch(side) * len(tiled.sums)) as place:
            self.sums[place] = 0
        step = COEFFICIENT_BLOCK[side][side == "a"]
        with builder.loop(0, self.other.size, step) as start:
            own, other = (first, last), (start, self.other.size.at_most(start + step))
            self._make_coefficients(*((*own, *other) if side == "a" else (*other, *own)))
            if tiled.pushes:
                whole = self.d & -(vectors * lanes)
                with builder.loop(0, whole, vectors * lanes) as feature:
                    self._push(*other, feature, [None] * vectors)
                with builder.when(whole < self.d):
                    masks = [builder.first_lanes(self.d - whole - v * lanes, lanes) for v in range(vectors)]
                    self._push(*other, whole, list(masks))
        with builder.loop(first, last) as row, builder.when(self._finish(row), rarely=True):
            self.redo(row, exact)

    def _make_coefficients(self, top: Value, bottom: Value, left: Value, right: Value) -> None:
        builder, lanes, tiled, side = self.builder, self.lanes, self.tiled, self.pull.side
        a, b, zero = self.operands["a"], self.operands["b"], builder.constant(0, self.real, lanes)
        with builder.loop(top, bottom) as row:
            fixed = {
                stat("a", s): a.stats[a.stat_step * s + row] for s in range(len(self.derivative.a.stats))
            }
            running = [Variable(zero) for _ in tiled.sums]

            def visit(place: Value, mask: Value | None) -> None:
                known = dict(fixed)
                for s in range(len(self.derivative.b.stats)):
                    known[stat("b", s)] = b.stats.load(b.stat_step * s + left + place, lanes, mask)
                for leaf, (values, row_step, column_step) in self.inputs.items():
                    line = values + row * row_step
                    loaded = Variable(line[0].splat(lanes))
                    with builder.when(column_step.differs(0)):
                        loaded.value = line.load(left + place, lanes, mask)
                    known[leaf] = loaded.value
                found = [v.splat(lanes) for v in self.printer([*tiled.coefficients, *tiled.sums], known)]
                for position, value in enumerate(found[: len(tiled.coefficients)]):
                    self.coefficients.store(
                        self.tile_size * position + (row - top) * pitch(side) + place, value
                    )
                for position, value in enumerate(found[len(tiled.coefficients) :]):
                    if side == "a":
                        running[position].value += value if mask is None else mask.select(value, zero)
                    else:
                        at = place + position * pitch(side)
                        self.sums.store(at, self.sums.load(at, lanes) + value.to(F64))

            each_vector(0, right - left, lanes, visit)
            for position, total in enumerate(running if side == "a" else ()):
                self.sums[row - top + position * pitch(side)] += Fold().across(total.value).to(F64)

    def _height(self, vectors: int) -> int:
        """How many rows keep their sums, and the planes that those need, in registers."""
        pushes, side = self.tiled.pushes, self.pull.side
        planes = [each.label[0] for each in walk(pushes) if each.op == "plane"]
        spare = self.printer.program.machine.registers - 4 - planes.count(OTHER[side]) * vectors
        fitting = spare // ((len(pushes) + planes.count(side)) * vectors)
        return max(min(fitting, TALLEST if cost(pushes) <= 24 else 2), 1)

    def _push(self, start: Value, stop: Value, feature: Value, masks: list[Value | None]) -> None:
        """Adds the other rows from `start` to `stop`, for one strip of the features."""
        builder, lanes, pushes, side = self.builder, self.lanes, self.tiled.pushes, self.pull.side
        height, used = self._height(len(masks)), walk(pushes)
        own_step, other_step = (pitch(side), 1) if side == "a" else (1, pitch(side))

        def strip(sources: Mapping[Node, Pointer]) -> list[dict[Node, Value]]:
            return [
                {leaf: source.load(feature + v * lanes, lanes, mask) for leaf, source in sources.items()}
                for v, mask in enumerate(masks)
            ]

        def planes(name: str, row: Value) -> list[dict[Node, Value]]:
            count = len(getattr(self.derivative, name).planes)
            at = self.operands[name].planes + row * self.d * count
            return strip({plane(name, p): at + self.d * p for p in range(count) if plane(name, p) in used})

        columns = strip(self.printer.columns(pushes))
        with builder.loop(0, self.height, height) as top:
            own = [planes(side, self.first + (top + r).at_most(self.height - 1)) for r in range(height)]
            zero = builder.constant(0, self.real, lanes)
            sums = [[[Variable(zero) for _ in pushes] for _ in masks] for _ in own]
            with builder.loop(start, stop) as partner:
                theirs = planes(OTHER[side], partner)
                line = self.coefficients + (top * own_step + (partner - start) * other_step)
                for r in range(height):
                    known = {
                        coefficient(c): (line + self.tile_size * c)[r * own_step].splat(lanes)
                        for c in range(len(self.tiled.coefficients))
                    }
                    for v in range(len(masks)):
                        leaves = known | columns[v] | own[r][v] | theirs[v]
                        for total, push in zip(sums[r][v], pushes, strict=True):
                            total.value = _accumulate(self.printer, total.value, push, leaves)
            for r in range(height):
                for v in range(len(masks)):
                    for p, total in enumerate(sums[r][v]):
                        at = ((top + r) * len(pushes) + p) * self.room + feature + v * lanes
                        self.pushed.store(at, self.pushed.load(at, lanes) + total.value)

    def _finish(self, row: Value) -> Value:
        """Writes the row's gradients, and tells whether any is not finite."""
        tiled, place_in_band, lanes = self.tiled, row - self.first, self.printer.program.partials
        sources = {
            pushed(p): self.pushed + (place_in_band * len(tiled.pushes) + p) * self.room
            for p in range(len(tiled.pushes))
        }
        program = RowEvaluator(self.printer, {ROW_A: self.own.rows + row * self.d, **sources}, self.d)
        for position in range(len(tiled.sums)):
            program.known[summed(position)] = self.sums[place_in_band + position * pitch(self.pull.side)].to(
                self.real
            )
        program.prepare(tiled.finish)
        spoiled = Variable(self.builder.constant(0, BOOL))

        def write(place: Value, mask: Value | None) -> None:
            for position, value in enumerate(
                self.printer(tiled.finish, program.leaves(tiled.finish, place, lanes, mask))
            ):
                self.out.store(self.out_step * position + row * self.d + place, value.splat(lanes), mask)
                wrong = ~(abs(value.splat(lanes)) < math.inf)
                spoiled.value |= (wrong if mask is None else wrong & mask).any()

        each_vector(0, self.d, lanes, write)
        return spoiled.value


@cached
def band_gradient_kernel(program: Program, derivative: Derivative, pull: Pull, vectors: int) -> Kernel:
    """Takes the call, ranges of batches and of rows, and the scratch of `scratch_sizes`.

    The call is integers, and then the parameters. They are d; for each side its result and the step between
    targets; for each operand its rows in a batch, its batches, and the addresses of its rows, planes and
    stats; and for each input its address and three strides.
    """
    builder = Builder(program.machine, "band_gradient")
    call, batches, rows = builder.pointer(I64), builder.integers(2), builder.integers(2)
    exact, scratch = builder.pointer(F64), [builder.pointer() for _ in range(3)]
    printer = Printer(program, call + (15 + 4 * len(derivative.inputs)))
    with builder.loop(*batches) as batch:
        if pull.tiled is None:
            band = _Band(printer, derivative, pull, call, batch)
            with builder.loop(*rows) as row:
                band.redo(row, exact)
        else:
            step = COEFFICIENT_BLOCK[pull.side][pull.side == "b"]
            with builder.loop(rows[0], rows[1], step) as first:
                last = rows[1].at_most(first + step)
                _TiledBand(printer, derivative, pull, call, batch).run(first, last, vectors, scratch, exact)
    return builder.finish()


def scratch_sizes(program: Program, pull: Pull, n: int, m: int, d: int) -> tuple[int, int, int, int]:
    """In bytes: a row's gradients in float64, and for tiles the coefficients, the pushes and the sums."""
    exact, tiled, (height, width) = 8 * d * len(pull.targets), pull.tiled, COEFFICIENT_BLOCK[pull.side]
    if tiled is None:
        return exact, 0, 0, 0
    band, size = min(n, height) if pull.side == "a" else min(m, width), program.real.size
    return (
        exact,
        len(tiled.coefficients) * (min(n, height) + 2 * TALLEST) * pitch(pull.side) * size,
        len(tiled.pushes) * (band + TALLEST) * (d + 2 * program.lanes) * size,
        len(tiled.sums) * pitch(pull.side) * 8,
    )
