"""Copying between the two triangles of square matrices, and between square and condensed matrices."""

import triton
import triton.language as tl


@triton.jit
def _tile(n, SIDE: tl.constexpr):
    """Finds the batch of this program's tile, and its first row and column."""
    tiles, number = tl.cdiv(n, SIDE), tl.program_id(0)
    return (number // tiles // tiles).to(tl.int64), number // tiles % tiles * SIDE, number % tiles * SIDE


@triton.jit
def _row_starts(condensed, batch, i, n):
    """Points to where column 0 of the condensed rows `i` would be."""
    return condensed + batch * n * (n - 1) // 2 + ((i.to(tl.int64) * (2 * n - i - 3) >> 1) - 1)


@triton.jit
def _store_below(square, upper, top, left, n):
    """Stores the transpose of the part of a tile that lies above the diagonal."""
    i, j = left + tl.arange(0, upper.shape[1])[:, None], top + tl.arange(0, upper.shape[0])[None, :]
    tl.store(square + j + i.to(tl.int64) * n, upper.T, (j < i) & (i < n))


@triton.jit
def mirror(out, n, SIDE: tl.constexpr):
    """Copies the upper triangle of each matrix over the lower."""
    batch, top, left = _tile(n, SIDE)
    if top <= left:
        out += batch * n * n
        i, j = top + tl.arange(0, SIDE)[:, None], left + tl.arange(0, SIDE)[None, :]
        _store_below(out, tl.load(out + j + i.to(tl.int64) * n, (i < j) & (j < n)), top, left, n)


@triton.jit
def to_square(condensed, out, n, SIDE: tl.constexpr):
    batch, top, left = _tile(n, SIDE)
    if top <= left:
        out += batch * n * n
        i, j = top + tl.arange(0, SIDE)[:, None], left + tl.arange(0, SIDE)[None, :]
        upper = tl.load(_row_starts(condensed, batch, i, n) + j, (i < j) & (j < n), 0)
        tl.store(out + j + i.to(tl.int64) * n, upper, (i <= j) & (j < n))
        _store_below(out, upper, top, left, n)


@triton.jit
def to_condensed(square, out, n, SIDE: tl.constexpr):
    batch, top, left = _tile(n, SIDE)
    if top <= left:
        i, j = top + tl.arange(0, SIDE)[:, None], left + tl.arange(0, SIDE)[None, :]
        above = (i < j) & (j < n)
        tl.store(_row_starts(out, batch, i, n) + j, tl.load(square + (batch * n + i) * n + j, above), above)
