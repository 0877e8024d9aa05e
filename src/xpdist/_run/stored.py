"""The calls that return every value: matrices, condensed matrices and paired rows."""

from __future__ import annotations

from typing import Any

from xpdist._base.arrays import ITEM_BYTES, Array
from xpdist._base.capacity import ALWAYS_FITS, check_fits
from xpdist._engines.pairs import Shape
from xpdist._engines.reductions.store import STORE, Store
from xpdist._run.arguments import Metric
from xpdist._run.batches import from_batches
from xpdist._run.call import Request
from xpdist._run.driver import start
from xpdist._run.output import flat_output


def matrix(
    request: Request, x: Any, y: Any, metric: Metric, params: dict[str, Any], out: Array | None = None
) -> Array:
    driver, x, y = start(request, x, y, metric, params)
    call, lead, (batches, n, m) = driver.call, driver.lead, driver.extent
    each = (n, m) if request.kind == "all" else (n * (n - 1) // 2,)
    if out is None:
        if (size := driver.count * ITEM_BYTES[call.dtype]) > ALWAYS_FITS:
            way_out = "Use knn() or within(), or a memory map as out=."
            check_fits(call.xp, call.device, size, f"A result of shape {lead + each}", way_out)
        return from_batches(call.xp, driver.run(driver.reduce, STORE, x, y), lead)
    queries, segments = driver.operands(x, y)
    flat = flat_output(driver.whole.job, out, lead + each, (batches, *each), [queries[0], segments[0].rows])
    values = driver.run(driver.reduce, Store(flat), x, y)
    if flat is None:
        out[...] = from_batches(call.xp, values, lead)
    return out


def paired(
    request: Request, x: Any, y: Any, metric: Metric, params: dict[str, Any], shape: Shape | None
) -> Array:
    """`shape` is that of the result, if a vector was given an axis of rows."""
    driver, x, y = start(request, x, y, metric, params)
    values, shape = driver.run(driver.reduce, STORE, x, y), driver.lead if shape is None else shape
    return values if len(shape) == 1 else driver.call.xp.reshape(values, shape)
