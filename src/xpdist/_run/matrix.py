"""The calls that return a whole matrix or its triangle, and their `out` argument."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from xpdist._base.arrays import (
    ITEM_BYTES,
    Array,
    device_of,
    dtype_name,
    is_array,
    is_contiguous,
    is_writable,
    library,
    may_overlap,
    memory_fault,
    namespace,
    tracks_gradient,
)
from xpdist._base.capacity import ALWAYS_FITS, check_fits
from xpdist._engines.job import Job
from xpdist._engines.pairs import Shape
from xpdist._engines.reductions.store import STORE, Store
from xpdist._inputs.rows import Rows
from xpdist._run.arguments import Metric
from xpdist._run.batches import from_batches
from xpdist._run.call import Request
from xpdist._run.driver import Driver


def matrix(
    request: Request, x: Any, y: Any, metric: Metric, params: dict[str, Any], out: Array = None
) -> Array:
    driver, operands = Driver.start(request, x, y, metric, params)
    call, lead, (batches, n, m) = driver.call, driver.lead, driver.extent
    each = (n, m) if request.kind == "all" else (n * (n - 1) // 2,)
    if out is None:
        if (size := driver.count * ITEM_BYTES[call.dtype]) > ALWAYS_FITS:
            way_out = "Use knn() or within(), or a memory map as out=."
            check_fits(call.xp, call.device, size, f"A result of shape {lead + each}", way_out)
        return from_batches(call.xp, driver.guarded(driver.reduce, STORE, operands), lead)
    (queries,), (segment,) = driver.rows(operands)
    _check(driver.whole.job, out, lead + each, [queries, segment.rows])
    # A subclass, such as np.matrix, may refuse the shape that kernels rely on.
    view = np.asarray(out) if call.xp is np else out
    if len(lead) > 1 and not is_contiguous(view):
        # Such leading axes cannot be viewed as one.
        values = driver.guarded(driver.reduce, STORE, operands)
        call.guarded(view.__setitem__, ..., from_batches(call.xp, values, lead))
    else:
        view = call.xp.reshape(view, (batches, *each)) if len(lead) > 1 else view if lead else view[None, ...]
        driver.guarded(driver.reduce, Store(view), operands)
    return out


def _check(job: Job, out: Array, shape: Shape, operands: Sequence[Rows]) -> None:
    if not is_array(out) or namespace(out) is not job.xp or device_of(out) != job.device:
        found = f"{library(namespace(out))} on {device_of(out)}" if is_array(out) else type(out).__name__
        raise TypeError(f"out must be a {library(job.xp)} array on {job.device}, like the rows, not {found}")
    if tuple(out.shape) != shape or dtype_name(out.dtype) != job.dtype:
        raise ValueError(
            f"out must have shape {shape} and dtype {job.dtype}, not {tuple(out.shape)} and "
            f"{dtype_name(out.dtype)}; dtype= sets the precision of the result"
        )
    if not is_writable(job.xp) or not getattr(getattr(out, "flags", None), "writeable", True):
        raise ValueError("out is read-only; pass a writable array, or leave it out")
    if hasattr(out, "untyped_storage") and (memory_fault(out) or out.is_neg()):
        raise ValueError("out does not keep its values in plain memory of its own; pass torch.empty(...)")
    steps = out.stride() if hasattr(out, "stride") else getattr(out, "strides", ())
    if all(out.shape) and any(size > 1 and not step for size, step in zip(out.shape, steps, strict=False)):
        raise ValueError("out is a broadcast view, whose entries share memory; use a full array")
    if job.tracked or tracks_gradient(out):
        raise ValueError("out cannot be used when a tensor requires a gradient; leave it out")
    for rows in operands:
        if may_overlap(out, rows.storage):
            raise ValueError(
                f"out shares memory with {rows.name}, which would be overwritten; use another array"
            )
