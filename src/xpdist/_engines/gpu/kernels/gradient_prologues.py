"""What the backward kernels compute once a row."""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import INTERPRETED, multiple, program

SAMPLE = tl.constexpr(4)


@triton.jit
def top_bits(values):
    """As bfloat16, towards zero. Converting in earnest would take several times as long."""
    return (values.to(tl.int32, bitcast=True) >> 16).to(tl.int16)


@triton.jit
def split(values):
    """The bits of two bfloat16 that hold 17 bits of a float32 between them, and all of its range."""
    high = ((values.to(tl.int32, bitcast=True) + 32768) & -65536).to(tl.float32, bitcast=True)
    return top_bits(high), top_bits(values - high)


@triton.jit
def as_half(bits):
    """The interpreter cannot compute with bfloat16, and takes the same numbers in float32."""
    if INTERPRETED:
        half = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        half = bits.to(tl.bfloat16, bitcast=True)
    return half


@triton.jit
def load_half(pointer, mask):
    if INTERPRETED:
        half = as_half(tl.load(pointer.to(tl.pointer_type(tl.int16)), mask, 0))
    else:
        half = tl.load(pointer.to(tl.pointer_type(tl.bfloat16)), mask, 0.0)
    return half


@triton.jit
def centre_of(side, first, at, d):
    """The mean of a few planes of the batch that starts at row `first`, to the same bits in every kernel."""
    centre = tl.load(side.vectors + first * d + at, at < d, 0) * (1 / SAMPLE)
    for position in tl.static_range(1, SAMPLE):
        row = first + side.size // SAMPLE * position
        centre += tl.load(side.vectors + row * d + at, at < d, 0) * (1 / SAMPLE)
    return centre


@triton.jit
def _prepare(side, number, d, parameters, PROLOGUE: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr):
    place = tl.minimum(number * PAIRS + tl.arange(0, PAIRS)[:, None], side.total - 1)
    row = side.rows + place * d
    folds = PROLOGUE.folds(row, d, parameters, WIDTH)
    PROLOGUE.store_stats(side.scalars + place, side.total.to(tl.int64), folds, parameters)
    if not PROLOGUE.plain:
        for start in range(0, d, WIDTH):
            at = start + tl.arange(0, WIDTH)[None, :]
            planes = PROLOGUE.planes(row, at, at < d, folds, parameters)
            for position in tl.static_range(PROLOGUE.plane_count):
                target = side.vectors + (place * PROLOGUE.plane_count + position) * d + at
                tl.store(target, planes[position], at < d)


@triton.jit
def prepare_gradients(
    a,
    b,
    a_programs,
    d,
    parameters,
    A: tl.constexpr,
    B: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The stats of each row, and its planes one after another."""
    if program() < a_programs:
        _prepare(a, program(), d, parameters, A, PAIRS, WIDTH)
    else:
        _prepare(b, program() - a_programs, d, parameters, B, PAIRS, WIDTH)


@triton.jit
def _halve(side, number, d, CENTRED: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr):
    place = tl.minimum(number * PAIRS + tl.arange(0, PAIRS)[:, None], side.total - 1)
    room = multiple(d + 7, 8)
    for start in range(0, d, WIDTH):
        at = start + tl.arange(0, WIDTH)[None, :]
        plane = tl.load(side.vectors + place * d + at, at < d, 0)
        if CENTRED:
            plane -= centre_of(side, place - place % side.size, at, d)
        high, low = split(plane)
        halves = side.split.to(tl.pointer_type(tl.int16)) + place * 2 * room + at
        tl.store(halves, high, at < room)
        tl.store(halves + room, low, at < room)


@triton.jit
def split_for_gradients(
    a, b, a_programs, d, parameters, CENTRED: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr
):
    """The one plane of each row as tensor cores take it. Gaps from a centre have less to cancel."""
    if program() < a_programs:
        _halve(a, program(), d, CENTRED, PAIRS, WIDTH)
    else:
        _halve(b, program() - a_programs, d, CENTRED, PAIRS, WIDTH)
