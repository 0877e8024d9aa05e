"""The `out` argument of the matrix calls."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xpdist._base.arrays import (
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
from xpdist._engines.job import Job
from xpdist._engines.pairs import Shape
from xpdist._inputs.rows import Rows


def flat_output(
    job: Job, out: Array, shape: Shape, flat_shape: Shape, operands: Sequence[Rows]
) -> Array | None:
    """A view of `out` with one axis of batches, or None if its strides allow none."""
    _check(job, out, shape, operands)
    # A subclass, such as np.matrix, may refuse the shape that kernels rely on.
    out = np.asarray(out) if job.xp is np else out
    if is_contiguous(out):
        return job.xp.reshape(out, flat_shape)
    return None if out.ndim > len(flat_shape) else out if out.ndim == len(flat_shape) else out[None, ...]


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
