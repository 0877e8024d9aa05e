"""One call of the engine: its job, its GPU and stream, and the arguments that all its kernels share."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from xpdist._base.arrays import Array, copied, plain_arithmetic
from xpdist._base.spans import ceil_div
from xpdist._engines.gpu.codegen.forward import pair_functions
from xpdist._engines.gpu.compiling import Kernel
from xpdist._engines.gpu.devices import Gpu
from xpdist._engines.gpu.kernels.arguments import RawRows
from xpdist._engines.gpu.kernels.common import fill
from xpdist._engines.gpu.shapes import row_settings
from xpdist._engines.job import Job

if TYPE_CHECKING:
    from xpdist._engines.gpu.replays import Recorder


class Work:
    def __init__(self, gpu: Gpu, job: Job, *operands: Array) -> None:
        assert job.graph is not None
        self.gpu, self.job, self.graph, self.stream = gpu, job, job.graph, gpu.stream()
        self.recorder: Recorder | None = None
        given = job.formula.parameters
        # Triton cannot pass an empty tuple.
        self.parameters = tuple(
            given[name] for name in (*self.graph.feature_params, *self.graph.scalars)
        ) or (0,)
        self.key_dtype = "int64" if job.item_bytes == 8 else "int32"
        self.features = self.d = operands[0].shape[-1]
        """`d` counts the elements of a row as kernels read it, which if it is packed are bytes or words."""
        self.element_bytes = job.item_bytes
        if self.graph.packed:
            words = self.d % 4 == 0 and all(gpu.address(rows) % 4 == 0 for rows in operands)
            self.element_bytes = 4 if words else 1
            self.features, self.d = 8 * self.d, self.d // self.element_bytes
        self.row_settings = row_settings(self.d, self.element_bytes)

    @property
    def may_finish_roughly(self) -> bool:
        """Whether tensor cores' totals may skip exact division. Counts may, unless a scalar is extreme."""
        scalars = (abs(self.job.formula.parameters[name]) for name in self.graph.scalars)
        return not self.graph.packed or all(size == 0 or 1e-10 < size < 1e10 for size in scalars)

    def readable(self, rows: Array) -> Array:
        """`rows` as kernels read them."""
        if self.graph.packed:
            return rows.view(self.job.xp.int32) if self.element_bytes == 4 else rows
        # Alignment decides how features are shared among threads, and so the last bits of their sums.
        if self.row_settings["VECTOR"] == 1 or self.gpu.address(rows) % 16 == 0:
            return rows
        with plain_arithmetic(self.job.xp, self.job.device):
            return copied(rows)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        array = self.gpu.empty(shape, dtype)
        if self.recorder is not None:
            self.recorder.allocated(array)
        return array

    def full(self, shape: tuple[int, ...], value: int, dtype: str) -> Array:
        array, count = self.empty(shape, dtype), math.prod(shape)
        self.launch(fill, ceil_div(count, 1024), array, value, count, BLOCK=1024)
        return array

    def launch(self, kernel: Kernel, programs: int, *args: Any, **settings: Any) -> None:
        self.gpu.launch(self.stream, kernel, programs, args, settings)
        if self.recorder is not None:
            self.recorder.launched(kernel, programs, args, settings)

    def launch_pairs(self, kernel: Kernel, count: int, *args: Any, **settings: Any) -> None:
        """Launches a kernel of `pairs` on `count` of them."""
        programs, slots = ceil_div(count, self.row_settings["ROWS"]), pair_functions(self.graph)
        self.launch(
            kernel, programs, *args, self.d, self.parameters, PAIR=slots, **self.row_settings, **settings
        )


def rows_of(array: Array) -> RawRows:
    """An array (batches, rows, features) as kernels take it."""
    batches, size, _ = array.shape
    return RawRows(array, size, size if batches > 1 else 0)


def batches_of(x: Array, y: Array) -> int:
    return max(x.shape[0], y.shape[0])
