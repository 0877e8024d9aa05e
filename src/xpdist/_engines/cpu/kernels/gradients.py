"""Backward kernels, which compute vector-Jacobian products (VJPs) for the rows of one operand at a time.

A band of a matrix is computed like a matrix product. For each block of pairs the kernel turns the cotangents
into coefficients, and multiplies those into the other operand's row vectors, with features across the lanes.
Listed pairs, and any row that comes out not finite, are computed one pair at a time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xpdist._engines.cpu.kernels.printer import SUM, Printer
from xpdist._engines.cpu.kernels.program import Program, cost
from xpdist._engines.cpu.kernels.single_pair import RowEvaluator, listed
from xpdist._ir.nodes import FEATURE_REDUCTIONS, ROW_A, Node, walk
from xpdist._ir.tiled_vjp import OTHER, accumulated, coefficient, signed_branches, summed
from xpdist._ir.tiling import row_scalar, row_vector
from xpdist._ir.vjp import ROWS, VJP, Derivative
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import Kernel, cached
from xpdist._llvm.records import Record, RecordView, record
from xpdist._llvm.values import BOOL, F64, I64, Pointer, Value, Variable

COEFFICIENT_BLOCK = {"a": (48, 512), "b": (96, 192)}
"""The rows and columns whose coefficients are made at a time, for the gradients of each side."""
MAX_HEIGHT = 8
"""A register tile has at most this many rows, so scratch has room for as many beyond the band."""


@record
class ListedGradientCall(Record):
    """The first argument of `listed_gradient_kernel`. The formula's parameters follow it in memory."""

    d: int
    rows: int
    others: int
    starts: int
    order: int
    partners: int
    """These three are the arrays of a `Listing`. Null arrays pair row i with row i."""
    cotangents: int
    cotangent_step: int
    out: int
    out_step: int


def _add_pair(
    pair: RowEvaluator, known: dict[Node, Value], roots: Sequence[Node], weight: Value, sums: Pointer
) -> None:
    # What a branch computes is not defined after it, so each starts from what was known before.
    pair.known, lanes = dict(known), pair.program.partials
    pair.prepare(roots)
    for feature, mask in pair.builder.vectors(0, pair.d, lanes):
        for position, slope in enumerate(pair.printer(roots, pair.leaves(roots, feature, lanes, mask))):
            at = pair.d * position + feature
            sums.store(at, sums.load(at, lanes, mask) + (slope * weight).to(F64), mask)


@cached
def row_gradient_kernel(program: Program, vjp: VJP) -> Kernel:
    """Writes the gradients of `row`, `out_step` apart, from its pairs ``order[first:last]``.

    Pair p has the row ``partners[p]`` of `others`, and the cotangent ``cotangents[p * cotangent_step]``.
    A null list stands for the numbers themselves. `sums` is scratch for the result in float64.
    """
    builder, real, lanes = Builder(program.machine, "row_gradient"), program.real, program.partials
    parameters, d = builder.pointer(), builder.integer()
    row, others, order, partners = builder.pointers(real, real, I64, I64)
    first, last = builder.integers(2)
    cotangents, cotangent_step = builder.pointer(real), builder.integer()
    (sums, out), out_step = builder.pointers(F64, real), builder.integer()
    printer = Printer(program, parameters)
    for at, mask in builder.vectors(0, d * len(vjp.targets), lanes):
        sums.store(at, builder.constant(0, F64, lanes), mask)
    with builder.when(first < last):
        alone = RowEvaluator(printer, {ROWS[vjp.side]: row}, d)
        reductions = (each for each in walk(vjp.fast_path) if each.op in FEATURE_REDUCTIONS)
        alone.prepare([each for each in reductions if each.sides <= {vjp.side}])
        with builder.loop(first, last) as turn:
            number = listed(order, turn)
            weight = cotangents[number * cotangent_step]
            with builder.when(weight.differs(0)):
                rows = {ROWS[vjp.side]: row, ROWS[OTHER[vjp.side]]: others + listed(partners, number) * d}
                pair = RowEvaluator(printer, rows, d)
                pair.known = dict(alone.known)
                if vjp.recompute is None:
                    _add_pair(pair, pair.known, vjp.fast_path, weight, sums)
                else:
                    (flag,), known = pair.values([vjp.recompute]), pair.known
                    with builder.when(flag, rarely=True):
                        _add_pair(pair, known, vjp.fallback, weight, sums)
                    with builder.when(~flag):
                        _add_pair(pair, known, vjp.fast_path, weight, sums)
    for at, mask in builder.vectors(0, d, lanes):
        for position in range(len(vjp.targets)):
            out.store(out_step * position + at, sums.load(d * position + at, lanes, mask).to(real), mask)
    return builder.finish()


@cached
def listed_gradient_kernel(program: Program, vjp: VJP) -> Kernel:
    """Runs `row_gradient_kernel` on a range of rows. It takes the call, the range, and scratch for sums."""
    builder, real = Builder(program.machine, "listed_gradient"), program.real
    call = RecordView(ListedGradientCall, builder.pointer())
    span, sums = builder.integers(2), builder.pointer(F64)
    d, cotangent_step, out_step, parameters = call["d"], call["cotangent_step"], call["out_step"], call.end()
    rows, others, out = (call.pointer(name, real) for name in ("rows", "others", "out"))
    cotangents = call.pointer("cotangents", real)
    starts, order, partners = (call.pointer(name, I64) for name in ("starts", "order", "partners"))
    with builder.loop(*span) as row:
        pairs = order, partners, listed(starts, row), listed(starts, row + 1), cotangents, cotangent_step
        kernel = row_gradient_kernel(program, vjp)
        builder.call(kernel, parameters, d, rows + row * d, others, *pairs, sums, out + row * d, out_step)
    return builder.finish()


def pitch(side: str) -> int:
    """Returns the step between rows of coefficients. A power of two would cause cache-set conflicts."""
    return COEFFICIENT_BLOCK[side][1] + 16


class _GradientOperand(NamedTuple):
    size: Value
    rows: Pointer
    vectors: Pointer
    scalars: Pointer
    scalar_step: Value


class _PairInput(NamedTuple):
    """A matrix with a number for each pair, such as the cotangents. Its column step is 0 or 1."""

    values: Pointer
    row_step: Value
    column_step: Value


def _add_term(
    printer: Printer, so_far: Value, term: Node, known: Mapping[Node, Value], sign: int = 1
) -> Value:
    """Adds a term to a sum, in the form that takes the fewest instructions."""
    if term.op == "neg":
        return _add_term(printer, so_far, term.args[0], known, -sign)
    if (branches := signed_branches(term)) is not None:
        for condition, branch in branches:
            added = _add_term(printer, so_far, branch, known, sign)
            so_far = printer([condition], known)[0].select(added, so_far)
        return so_far
    if term.op == "mul":
        left, right = printer(term.args, known)
        return (left if sign > 0 else -left).fma(right, so_far)
    (value,) = printer([term], known)
    return so_far + value if sign > 0 else so_far - value


class _BandGradient:
    """Reads the call of `band_gradient_kernel` for one batch, and emits the work on the rows of one side."""

    def __init__(self, printer: Printer, derivative: Derivative, vjp: VJP, call: Pointer, batch: Value):
        builder, real = printer.builder, printer.program.real
        self.printer, self.builder, self.derivative, self.vjp = printer, builder, derivative, vjp
        self.real, self.lanes = real, printer.program.lanes
        fields = (call[place] for place in range(2**8))
        self.d, outs = next(fields), {side: (builder.at(next(fields), real), next(fields)) for side in "ab"}
        (out, self.out_step), self.operands = outs[vjp.side], {}
        for side in "ab":
            count, batches, *addresses = (next(fields) for _ in range(5))
            start, width = batch.at_most(batches - 1) * count, len(getattr(derivative, side).vectors)
            rows, vectors, scalars = (builder.at(address, real) for address in addresses)
            starts = rows + start * self.d, vectors + start * self.d * width, scalars + start
            self.operands[side] = _GradientOperand(count, *starts, batches * count)
        self.inputs = {}
        for leaf in derivative.inputs:
            address, batch_step, *steps = (next(fields) for _ in range(4))
            self.inputs[leaf] = _PairInput(builder.at(address, real) + batch * batch_step, *steps)
        self.own, self.other = self.operands[vjp.side], self.operands[OTHER[vjp.side]]
        self.out = out + batch * self.own.size * self.d

    def by_pairs(self, row: Value, exact: Pointer) -> None:
        cotangents, own_step, other_step = self.inputs[self.derivative.inputs[0]]
        if self.vjp.side == "b":
            own_step, other_step = other_step, own_step
        pairs = self.other.rows, None, None, 0, self.other.size, cotangents + row * own_step, other_step
        own, out = self.own.rows + row * self.d, self.out + row * self.d
        kernel = row_gradient_kernel(self.printer.program, self.vjp)
        self.builder.call(kernel, self.printer.parameters, self.d, own, *pairs, exact, out, self.out_step)

    def by_tiles(
        self, first: Value, last: Value, vectors: int, scratch: list[Pointer], exact: Pointer
    ) -> None:
        builder, lanes, tiled, side = self.builder, self.lanes, self.vjp.tiled, self.vjp.side
        assert tiled is not None
        self.tiled, self.first, self.height = tiled, first, last - first
        self.coefficients, self.vector_sums, self.sums, self.panel = scratch
        self.padded_d = self.d.rounded_up(vectors * lanes)
        block_rows = self.operands["a"].size.at_most(COEFFICIENT_BLOCK[side][0]).rounded_up(MAX_HEIGHT)
        self.block_size = block_rows * pitch(side) + MAX_HEIGHT * pitch(side)
        sums_size = (self.height + MAX_HEIGHT) * self.padded_d * len(tiled.accumulations)
        with builder.loop(0, sums_size, lanes) as place:
            self.vector_sums.store(place, builder.constant(0, self.real, lanes))
        with builder.loop(0, pitch(side) * len(tiled.sums)) as place:
            self.sums[place] = 0
        step = COEFFICIENT_BLOCK[side][side == "a"]
        with builder.loop(0, self.other.size, step) as start:
            own, other = (first, last), (start, self.other.size.at_most(start + step))
            self._make_coefficients(*((*own, *other) if side == "a" else (*other, *own)))
            if tiled.accumulations:
                whole = self.d & -(vectors * lanes)
                with builder.loop(0, whole, vectors * lanes) as feature:
                    self._multiply(*other, feature, [None] * vectors)
                with builder.when(whole < self.d):
                    masks = [builder.first_lanes(self.d - whole - v * lanes, lanes) for v in range(vectors)]
                    self._multiply(*other, whole, list(masks))
        with builder.loop(first, last) as row, builder.when(self._write_row(row), rarely=True):
            self.by_pairs(row, exact)

    def _make_coefficients(self, top: Value, bottom: Value, left: Value, right: Value) -> None:
        """Stores the coefficients of a block of pairs, and adds its scalar terms to each row's sums."""
        builder, lanes, tiled, side = self.builder, self.lanes, self.tiled, self.vjp.side
        a, b, zero = self.operands["a"], self.operands["b"], builder.constant(0, self.real, lanes)
        with builder.loop(top, bottom) as row:
            own = {
                row_scalar("a", s): a.scalars[a.scalar_step * s + row]
                for s in range(len(self.derivative.a.scalars))
            }
            running = [Variable(zero) for _ in tiled.sums]
            for place, mask in builder.vectors(0, right - left, lanes):
                known = dict(own)
                for s in range(len(self.derivative.b.scalars)):
                    known[row_scalar("b", s)] = b.scalars.load(b.scalar_step * s + left + place, lanes, mask)
                for leaf, (values, row_step, column_step) in self.inputs.items():
                    line = values + row * row_step
                    loaded = Variable(line[0].splat(lanes))
                    with builder.when(column_step.differs(0)):
                        loaded.value = line.load(left + place, lanes, mask)
                    known[leaf] = loaded.value
                found = [v.splat(lanes) for v in self.printer([*tiled.coefficients, *tiled.sums], known)]
                for position, value in enumerate(found[: len(tiled.coefficients)]):
                    self.coefficients[self.block_size * position + (row - top) * pitch(side) + place] = value
                for position, value in enumerate(found[len(tiled.coefficients) :]):
                    if side == "a":
                        running[position].value += value if mask is None else mask.select(value, zero)
                    else:
                        at = place + position * pitch(side)
                        self.sums.store(at, self.sums.load(at, lanes) + value.to(F64))
            for position, each in enumerate(running if side == "a" else ()):
                self.sums[row - top + position * pitch(side)] += SUM.merge_lanes(each.value).to(F64)

    def _tile_height(self, vectors: int) -> int:
        """Returns how many rows can keep their sums, and the row vectors that those need, in registers."""
        terms, side = self.tiled.accumulations, self.vjp.side
        loads = [each.label[0] for each in walk(terms) if each.op == "row_vector"]
        # A product or a difference needs only a coefficient and one intermediate beside those.
        reserved = 4 if self.tiled.geometry is None else 2
        spare = self.printer.program.machine.registers - reserved - loads.count(OTHER[side]) * vectors
        fitting = spare // ((len(terms) + loads.count(side)) * vectors)
        # Bands have a multiple of 48 rows, which groups of 7 would overshoot.
        fitting -= fitting == 7
        return max(min(fitting, MAX_HEIGHT if cost(terms) <= 24 else 2), 1)

    def _multiply(self, start: Value, stop: Value, feature: Value, masks: list[Value | None]) -> None:
        """Adds the terms of the other rows from `start` to `stop`, for a few vectors of features."""
        builder, lanes, terms, side = self.builder, self.lanes, self.tiled.accumulations, self.vjp.side
        height, used = self._tile_height(len(masks)), walk(terms)
        own_step, other_step = (pitch(side), 1) if side == "a" else (1, pitch(side))

        def load(sources: Mapping[Node, Pointer]) -> list[dict[Node, Value]]:
            return [
                {leaf: source.load(feature + v * lanes, lanes, mask) for leaf, source in sources.items()}
                for v, mask in enumerate(masks)
            ]

        def load_row(name: str, row: Value) -> list[dict[Node, Value]]:
            leaves = [row_vector(name, p) for p in range(len(getattr(self.derivative, name).vectors))]
            at = self.operands[name].vectors + row * self.d * len(leaves)
            return load({leaf: at + self.d * p for p, leaf in enumerate(leaves) if leaf in used})

        parameters = load(self.printer.feature_parameters(terms))
        # Whole rows lie so far apart that these parts of them would evict each other from the first cache.
        with builder.loop(start, stop) as partner:
            layout = load_row(OTHER[side], partner)
            parts = [value for vector in layout for value in vector.values()]
            for position, value in enumerate(parts):
                self.panel.store(((partner - start) * len(parts) + position) * lanes, value)
        with builder.loop(0, self.height, height) as top:
            own = [load_row(side, self.first + (top + r).at_most(self.height - 1)) for r in range(height)]
            sums = [[[builder.variable(0, self.real, lanes) for _ in terms] for _ in masks] for _ in own]
            with builder.loop(start, stop) as partner:
                packed, places = (
                    self.panel + (partner - start) * len(parts) * lanes,
                    itertools.count(0, lanes),
                )
                theirs = [{leaf: packed.load(next(places), lanes) for leaf in vector} for vector in layout]
                line = self.coefficients + (top * own_step + (partner - start) * other_step)
                for r in range(height):
                    known = {
                        coefficient(c): (line + self.block_size * c)[r * own_step].splat(lanes)
                        for c in range(len(self.tiled.coefficients))
                    }
                    for v in range(len(masks)):
                        leaves = known | parameters[v] | own[r][v] | theirs[v]
                        for running, term in zip(sums[r][v], terms, strict=True):
                            running.value = _add_term(self.printer, running.value, term, leaves)
            for r, v, t in itertools.product(range(height), range(len(masks)), range(len(terms))):
                at = ((top + r) * len(terms) + t) * self.padded_d + feature + v * lanes
                self.vector_sums.store(at, self.vector_sums.load(at, lanes) + sums[r][v][t].value)

    def _write_row(self, row: Value) -> Value:
        """Runs the epilogue and writes the row's gradients. It returns whether any is not finite."""
        roots, count = self.tiled.epilogue, len(self.tiled.accumulations)
        place, lanes = row - self.first, self.printer.program.partials
        sources = {
            accumulated(t): self.vector_sums + (place * count + t) * self.padded_d for t in range(count)
        }
        own = RowEvaluator(self.printer, {ROW_A: self.own.rows + row * self.d, **sources}, self.d)
        for position in range(len(self.tiled.sums)):
            own.known[summed(position)] = self.sums[place + position * pitch(self.vjp.side)].to(self.real)
        own.prepare(roots)
        failed = self.builder.variable(0, BOOL)
        for at, mask in self.builder.vectors(0, self.d, lanes):
            for position, value in enumerate(self.printer(roots, own.leaves(roots, at, lanes, mask))):
                self.out.store(self.out_step * position + row * self.d + at, value.splat(lanes), mask)
                wrong = ~(abs(value.splat(lanes)) < math.inf)
                failed.value |= (wrong if mask is None else wrong & mask).any()
        return failed.value


@cached
def band_gradient_kernel(program: Program, derivative: Derivative, vjp: VJP, vectors: int) -> Kernel:
    """Takes the call, ranges of batches and of rows, and the scratch of `scratch_sizes`.

    The call is a list of integers followed by the formula's parameters. It holds d; for each side its result
    and the step between targets; for each operand its rows in a batch, its batches, and the addresses of its
    rows, row vectors and row scalars; and for each of the derivative's inputs its address and three strides.
    """
    builder = Builder(program.machine, "band_gradient")
    call, batches, rows = builder.pointer(I64), builder.integers(2), builder.integers(2)
    exact, *scratch = builder.pointers(F64, program.real, program.real, F64, program.real)
    printer = Printer(program, call + (15 + 4 * len(derivative.inputs)))
    with builder.loop(*batches) as batch:
        if vjp.tiled is None:
            band = _BandGradient(printer, derivative, vjp, call, batch)
            with builder.loop(*rows) as row:
                band.by_pairs(row, exact)
        else:
            step = COEFFICIENT_BLOCK[vjp.side][vjp.side == "b"]
            with builder.loop(rows[0], rows[1], step) as first:
                last = rows[1].at_most(first + step)
                band = _BandGradient(printer, derivative, vjp, call, batch)
                band.by_tiles(first, last, vectors, scratch, exact)
    return builder.finish()


def scratch_sizes(program: Program, vjp: VJP, n: int, m: int, d: int) -> tuple[int, ...]:
    """Returns the bytes for a row's float64 gradients, the coefficients, both kinds of sums and a panel."""
    exact, tiled, (height, width) = 8 * d * len(vjp.targets), vjp.tiled, COEFFICIENT_BLOCK[vjp.side]
    if tiled is None:
        return exact, 0, 0, 0, 0
    band, size = min(n, height) if vjp.side == "a" else min(m, width), program.real.size
    loads = sum(each.op == "row_vector" for each in walk(tiled.accumulations))
    return (
        exact,
        len(tiled.coefficients) * (min(n, height) + 2 * MAX_HEIGHT) * pitch(vjp.side) * size,
        len(tiled.accumulations) * (band + MAX_HEIGHT) * (d + 2 * program.lanes) * size,
        len(tiled.sums) * pitch(vjp.side) * 8,
        loads * (min(m, width) if vjp.side == "a" else min(n, height)) * 2 * program.lanes * size,
    )
