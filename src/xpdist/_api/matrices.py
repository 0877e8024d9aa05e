"""Distances and similarities of all pairs, and of paired rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from xpdist._api.symbolic import as_operator
from xpdist._base.arrays import ITEM_BYTES, Array, contiguous, is_symbolic
from xpdist._base.capacity import check_fits
from xpdist._base.options import current_options, flag, split_options
from xpdist._base.spans import concatenated, spans
from xpdist._engines.legacy import Tile, assemble, assemble_condensed
from xpdist._inputs.reading import is_lazy, paired_shape, read, with_row_axis
from xpdist._inputs.rows import Rows
from xpdist._run.arguments import Metric, leading_shape, learnt, matched, read_metric, read_operands
from xpdist._run.call import Call, Run
from xpdist._run.keys import key_of
from xpdist._run.output import Output
from xpdist._run.recent import REPLAYS
from xpdist._run.repeated_matrices import paired_rows, repeated_condensed, repeated_matrix, repeated_pairs


def cdist(x: Any, y: Any = None, metric: Metric = None, *, out: Array | None = None, **params: Any) -> Array:
    """The distance from each row of `x` to each row of `y`.

    Parameters
    ----------
    x, y
        Rows ``(..., n, d)`` and ``(..., m, d)``, whose leading axes broadcast. ``y=None`` means `x`.
    metric
        A name from `measures`, or a `Measure`. By default Minkowski if ``p`` is given, Tanimoto for
        `Bits`, and otherwise Euclidean.
    out
        An array of the result's shape and dtype to write into.
    **params
        The measure's parameters, such as ``p`` and ``w``, and the options of `config`.

    Returns
    -------
    array
        ``(..., n, m)``, in the library and on the device of the rows.

    Examples
    --------
    >>> xd.cdist([[0, 0]], [[3, 4], [6, 8]])
    array([[ 5., 10.]])
    """
    return _matrix("cdist", x, y, metric, params, out)


def similarity(
    x: Any, y: Any = None, metric: Metric = None, *, out: Array | None = None, **params: Any
) -> Array:
    """The similarity of each row of `x` to each row of `y`: cosine by default, or Tanimoto for `Bits`.

    The arguments and the result are as in `cdist`.

    Examples
    --------
    >>> xd.similarity([[1, 0]], [[2, 0], [0, 3]])
    array([[1., 0.]])
    """
    return _matrix("similarity", x, y, metric, params, out)


def pdist(x: Any, metric: Metric = None, *, out: Array | None = None, **params: Any) -> Array:
    """The distances between the rows of `x`, each pair once, in SciPy's condensed order.

    The arguments are as in `cdist`. The result has shape ``(..., n * (n - 1) // 2)``.

    Examples
    --------
    >>> xd.pdist([[0], [1], [3]])
    array([1., 3., 2.])
    """
    if is_symbolic(x):
        return as_operator("pdist", x=x, metric=metric, out=out, **params)
    key = key_of("pdist", x, None, metric, params) if out is None else None
    if (replay := REPLAYS[key]) is not None:
        return replay(x, None)
    rows = read(x, "x")
    lead, n = rows.shape[:-2], rows.count
    shape = (*lead, n * (n - 1) // 2)
    call = start([rows], metric, params, math.prod(shape), similarity=False)
    _check_room(call, shape, out)
    with call.working():
        run = call.run(call.bind([rows]), [rows]).unconverted([rows])
        if replay := REPLAYS.remember(key, call, run, [rows], partial(repeated_condensed, run), bare=True):
            return replay(x, None)
        output = Output(run.job, out, shape, (math.prod(lead), shape[-1]), [rows])
        if output.is_direct and run.step(rows) >= n:
            return output.finish(
                run.engine.condensed(run.job, run.batches(rows, slice(0, n), lead), output.flat)
            )
        job, tile = replace(run.job, max_memory=run.block_bytes), _block_tiles(run, rows, rows, lead)
        return output.finish(assemble_condensed(job, tile, (math.prod(lead), n), run.step(rows), output.flat))


def paired(x: Any, y: Any, metric: Metric = None, *, similarity: bool = False, **params: Any) -> Array:
    """The distance, or the `similarity`, of row i of `x` to row i of `y`.

    All axes but the last broadcast, and two vectors give a 0-d array. A measure that learns from data
    must be fitted first. The other arguments are as in `cdist`.

    Examples
    --------
    >>> xd.paired([[0, 0], [1, 1]], [[3, 4], [1, 1]])
    array([5., 0.])
    """
    if is_symbolic(x):
        return as_operator("paired", x=x, y=y, metric=metric, similarity=similarity, **params)
    key = key_of(("paired", flag("similarity", similarity)), x, y, metric, params)
    if (replay := REPLAYS[key]) is not None:
        return replay(x, y)
    given = [read(x, "x", allow_vector=True), read(y, "y", allow_vector=True)]
    operands = matched(*map(with_row_axis, given))
    shape = paired_shape(*given)
    call = start(operands, metric, params, math.prod(shape), similarity, learn=False)
    with call.working():
        run = call.run(call.bind(operands, similarity), operands)
        if given[0].shape == given[1].shape and len(shape) == 1:
            run = run.unconverted(operands)
        build = partial(repeated_pairs, run)
        if replay := REPLAYS.remember(key, call, run, operands, build, pairs=paired_rows, bare=True):
            return replay(x, y)
        count = shape[-1] if shape else 1
        step = min((run.step(rows) for rows in operands if rows.count == count), default=1)
        parts = [_paired_block(run, operands, span) for span in spans(count, step)]
        return call.xp.reshape(concatenated(run.job.xp, parts, axis=-1), shape)


def start(
    operands: Sequence[Rows],
    metric: Metric,
    params: dict[str, Any],
    pairs: int,
    similarity: bool,
    learn: bool = True,
) -> Call:
    options, params = split_options(params)
    measure = read_metric(metric, params, operands, similarity)
    if not learn and measure.needs_data(operands):
        raise ValueError(
            f"metric {measure.info.name!r} learns from data, which paired() cannot do for you; "
            f"pass metric=xd.measure({measure.info.name!r}).fit(data), or give what it would learn"
        )
    chosen = current_options(options)
    call = Call(learnt(measure, operands, chosen), chosen, operands, pairs)
    call.is_repeatable &= measure.fitted
    return call


def _matrix(name: str, first: Any, second: Any, metric: Metric, params: dict[str, Any], out: Array) -> Array:
    if is_symbolic(first):
        return as_operator(name, x=first, y=second, metric=metric, out=out, **params)
    key = key_of(name, first, second, metric, params) if out is None else None
    if (replay := REPLAYS[key]) is not None:
        return replay(first, second)
    if is_lazy(first) or is_lazy(second):
        from xpdist._dask.matrices import lazy_matrix

        return lazy_matrix(name, first, second, metric, params, out)
    operands, similarity = matched(*read_operands(name, ("x", "y"), first, second)), name == "similarity"
    x, y, lead = operands[0], operands[-1], leading_shape(operands)
    shape, flat_shape = (*lead, x.count, y.count), (math.prod(lead), x.count, y.count)
    call = start(operands, metric, params, math.prod(shape), similarity)
    _check_room(call, shape, out)
    with call.working():
        run = call.run(call.bind(operands, similarity), operands).unconverted(operands)
        if replay := REPLAYS.remember(key, call, run, operands, partial(repeated_matrix, run), bare=True):
            return replay(first, second)
        output = Output(run.job, out, shape, flat_shape, operands)
        if output.is_direct and run.step(x) >= x.count and run.step(y) >= y.count:
            right = None if x is y else run.batches(y, slice(0, y.count), lead)
            return output.finish(
                run.engine.matrix(run.job, run.batches(x, slice(0, x.count), lead), right, output.flat)
            )
        side = math.isqrt(run.block_bytes // max(flat_shape[0] * run.job.item_bytes, 1))
        steps = min(run.step(x), side), min(run.step(y), side)
        tile, symmetric = _block_tiles(run, x, y, lead), x is y and run.job.formula.symmetric
        return output.finish(assemble(run.job, tile, flat_shape, steps, symmetric=symmetric, out=output.flat))


def _check_room(call: Call, shape: tuple[int, ...], out: Array | None) -> None:
    if out is None:
        size, way_out = (
            math.prod(shape) * ITEM_BYTES[call.dtype],
            "Use knn() or within(), or a memory map as out=.",
        )
        check_fits(call.xp, call.device, size, f"A result of shape {shape}", way_out)


def _block_tiles(run: Run, x: Rows, y: Rows, lead: tuple[int, ...]) -> Tile:
    """Tiles for rows that are too many to convert at once."""
    return lambda rows, columns: run.engine.matrix(
        run.job, run.batches(x, rows, lead), run.batches(y, columns, lead)
    )


def _paired_block(run: Run, operands: Sequence[Rows], span: slice) -> Array:
    xp, job = run.job.xp, run.job
    x, y = (run.encode(rows, slice(0, 1) if rows.count == 1 else span) for rows in operands)
    shape = np.broadcast_shapes(x.shape[:-1], y.shape[:-1])

    def row_numbers(rows: Array) -> Array:
        own = xp.reshape(
            xp.arange(math.prod(rows.shape[:-1]), dtype=xp.int64, device=job.device), rows.shape[:-1]
        )
        return contiguous(xp.reshape(xp.broadcast_to(own, shape), (-1,)))

    chosen = None if x.shape == y.shape else (row_numbers(x), row_numbers(y))
    x, y = (xp.reshape(rows, (math.prod(rows.shape[:-1]), rows.shape[-1])) for rows in (x, y))
    return xp.reshape(run.engine.pairs(job, x, y, chosen), shape)
