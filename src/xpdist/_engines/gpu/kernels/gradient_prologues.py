"""The prologues of the backward pass, which compute what the tiled gradient kernel needs once a row.

Each backward kernel serves both operands in one launch. Its first `a_programs` programs work on `a`.
"""

import triton
import triton.language as tl

from xpdist._engines.gpu.kernels.common import multiple, program

CENTRE_ROWS = tl.constexpr(4)


@triton.jit
def bfloat16_bits(values):
    """Truncates float32 to the bits of a bfloat16. A rounding conversion would take several times as long."""
    return (values.to(tl.int32, bitcast=True) >> 16).to(tl.int16)


@triton.jit
def split(values):
    """Splits float32 into the bits of a high and a low bfloat16, which keep 17 bits and its whole range."""
    high = ((values.to(tl.int32, bitcast=True) + 32768) & -65536).to(tl.float32, bitcast=True)
    return bfloat16_bits(high), bfloat16_bits(values - high)


@triton.jit
def centre_of(side, first, at, d):
    """Averages a few vectors of the batch that starts at row `first`, to the same bits in every kernel."""
    centre = tl.load(side.vectors + first * d + at, at < d, 0) * (1 / CENTRE_ROWS)
    for position in tl.static_range(1, CENTRE_ROWS):
        row = first + side.size // CENTRE_ROWS * position
        centre += tl.load(side.vectors + row * d + at, at < d, 0) * (1 / CENTRE_ROWS)
    return centre


@triton.jit
def _prepare(side, number, d, params, PROLOGUE: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.minimum(number * PAIRS + tl.arange(0, PAIRS)[:, None], side.total - 1)
    source = side.rows + row * d
    reduced = PROLOGUE.reduce(source, d, params, WIDTH)
    PROLOGUE.store_scalars(side.scalars + row, side.total.to(tl.int64), reduced, params)
    if not PROLOGUE.is_identity:
        for start in range(0, d, WIDTH):
            at = start + tl.arange(0, WIDTH)[None, :]
            vectors = PROLOGUE.vectors(source, at, at < d, reduced, params)
            for i in tl.static_range(PROLOGUE.n_vectors):
                tl.store(side.vectors + (row * PROLOGUE.n_vectors + i) * d + at, vectors[i], at < d)


@triton.jit
def prepare_gradients(
    a, b, a_programs, d, params, A: tl.constexpr, B: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr
):
    """Stores each row's scalars, and its vectors one after another. A program takes `PAIRS` rows."""
    if program() < a_programs:
        _prepare(a, program(), d, params, A, PAIRS, WIDTH)
    else:
        _prepare(b, program() - a_programs, d, params, B, PAIRS, WIDTH)


@triton.jit
def _split_rows(side, number, d, CENTRED: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.minimum(number * PAIRS + tl.arange(0, PAIRS)[:, None], side.total - 1)
    length = multiple(d + 7, 8)
    for start in range(0, d, WIDTH):
        at = start + tl.arange(0, WIDTH)[None, :]
        vector = tl.load(side.vectors + row * d + at, at < d, 0)
        if CENTRED:
            vector -= centre_of(side, row - row % side.size, at, d)
        high, low = split(vector)
        out = side.split.to(tl.pointer_type(tl.int16)) + row * 2 * length + at
        tl.store(out, high, at < length)
        tl.store(out + length, low, at < length)


@triton.jit
def split_for_gradients(
    a, b, a_programs, d, params, CENTRED: tl.constexpr, PAIRS: tl.constexpr, WIDTH: tl.constexpr
):
    """Splits each row's one vector for tensor cores. Centring it first makes differences cancel less."""
    if program() < a_programs:
        _split_rows(a, program(), d, CENTRED, PAIRS, WIDTH)
    else:
        _split_rows(b, program() - a_programs, d, CENTRED, PAIRS, WIDTH)
