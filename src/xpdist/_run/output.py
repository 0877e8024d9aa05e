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
    namespace,
    tracks_gradient,
)
from xpdist._engines.job import Job
from xpdist._inputs.rows import Rows


class Output:
    """Where a result goes. Engines write to `flat`, whose leading axes are one, if it is not None."""

    def __init__(
        self,
        job: Job,
        out: Array | None,
        shape: tuple[int, ...],
        flat_shape: tuple[int, ...],
        operands: Sequence[Rows],
    ) -> None:
        self._job, self._out, self._shape = job, out, shape
        self.flat: Array | None = None
        self.is_direct = out is None or is_contiguous(out)
        """Whether kernels can write to `flat`, which must otherwise be filled from tiles."""
        if out is not None:
            self._check(out, operands)
            # A subclass, such as np.matrix, may refuse the shape that kernels rely on.
            out = np.asarray(out) if job.xp is np else out
            if self.is_direct:
                self.flat = job.xp.reshape(out, flat_shape)
            elif out.ndim <= len(flat_shape):
                self.flat = out if out.ndim == len(flat_shape) else out[None, ...]

    def _check(self, out: Array, operands: Sequence[Rows]) -> None:
        job = self._job
        if not is_array(out) or namespace(out) is not job.xp or device_of(out) != job.device:
            found = f"{library(namespace(out))} on {device_of(out)}" if is_array(out) else type(out).__name__
            raise TypeError(
                f"out must be a {library(job.xp)} array on {job.device}, like the rows, not {found}"
            )
        if tuple(out.shape) != self._shape or dtype_name(out.dtype) != job.dtype:
            raise ValueError(
                f"out must have shape {self._shape} and dtype {job.dtype}, not {tuple(out.shape)} and "
                f"{dtype_name(out.dtype)}; dtype= sets the precision of the result"
            )
        if not is_writable(job.xp) or not getattr(getattr(out, "flags", None), "writeable", True):
            raise ValueError("out is read-only; pass a writable array, or leave it out")
        steps = out.stride() if hasattr(out, "stride") else getattr(out, "strides", ())
        if all(out.shape) and any(
            size > 1 and not step for size, step in zip(out.shape, steps, strict=False)
        ):
            raise ValueError("out is a broadcast view, whose entries share memory; use a full array")
        if job.tracked or tracks_gradient(out):
            raise ValueError("out cannot be used when a tensor requires a gradient; leave it out")
        for rows in operands:
            if may_overlap(out, rows.storage):
                raise ValueError(
                    f"out shares memory with {rows.name}, which would be overwritten; use another array"
                )

    def finish(self, values: Array) -> Array:
        if self.flat is not None:
            return self._out
        values = self._job.xp.reshape(values, self._shape)
        if self._out is None:
            return values
        self._out[...] = values
        return self._out
