"""One call's launches: its GPU and stream, the arguments that all of its kernels share, and their capture.

Working out a call's launches takes Python longer than a large GPU takes for a million pairs. They depend
only on the graph and the shapes, so a later call replays them with its own addresses filled in.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

from xpdist._base.arrays import Array, copied, plain_arithmetic
from xpdist._base.cache import CACHE, keep
from xpdist._base.spans import ceil_div
from xpdist._engines.gpu.codegen.forward import pair_functions
from xpdist._engines.gpu.compiling import Kernel
from xpdist._engines.gpu.devices import Gpu, Launched
from xpdist._engines.gpu.kernels.arguments import RawRows
from xpdist._engines.gpu.kernels.common import fill
from xpdist._engines.gpu.tile_shapes import round_up, row_settings
from xpdist._engines.job import Job
from xpdist._ir.tiling import Tiling

SCRATCH_ALIGNMENT = 512


class Launcher:
    def __init__(self, gpu: Gpu, job: Job, *operands: Array) -> None:
        graph, given = job.graph, job.formula.parameters
        assert graph is not None
        self.gpu, self.job, self.graph, self.stream = gpu, job, graph, gpu.stream()
        self.tiling = cast(Tiling, graph.tiling)
        """Only plans with tile kernels read this, and their graphs have one."""
        self._arrays = [given[name] for name in graph.feature_params]
        self._scalars = [given[name] for name in graph.scalars]
        # Triton cannot pass an empty tuple.
        self.parameters = (*self._arrays, *self._scalars) or (0,)
        self.d = operands[0].shape[-1]
        """The elements of a row as kernels read it, which if it is packed are bytes or words."""
        self.element_bytes = job.item_bytes
        self.key_dtype = "int64" if self.element_bytes == 8 else "int32"
        if graph.packed:
            words = self.d % 4 == 0 and not any(gpu.address(rows) % 4 for rows in operands)
            self.element_bytes = 4 if words else 1
            self.d //= self.element_bytes
        self.row_settings = row_settings(self.d, self.element_bytes)
        self._capture: tuple[list[Array], list[Launched]] | None = None
        """While launches are being captured: the scratch that was allocated, and the launches."""

    @property
    def may_finish_roughly(self) -> bool:
        """Whether a tensor-core epilogue may skip exact division. Counts may, unless a scalar is extreme."""
        return not self.graph.packed or all(each == 0 or 1e-10 < abs(each) < 1e10 for each in self._scalars)

    def readable(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Both operands as kernels read them."""
        left = self._readable(x)
        return left, left if y is x else self._readable(y)

    def _readable(self, rows: Array) -> Array:
        if self.graph.packed:
            return rows.view(self.job.xp.int32) if self.element_bytes == 4 else rows
        # Alignment decides how features are shared among threads, and so the last bits of their sums.
        if self.gpu.address(rows) % (self.row_settings["VECTOR"] * rows.itemsize) == 0:
            return rows
        with plain_arithmetic(self.job.xp, self.job.device):
            return copied(rows)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        array = self.gpu.empty(shape, dtype)
        if self._capture:
            self._capture[0].append(array)
        return array

    def clear(self, array: Array) -> Array:
        count = math.prod(array.shape)
        self.launch(fill, ceil_div(count, 1024), array, 0, count, BLOCK=1024)
        return array

    def launch(self, kernel: Kernel, programs: int, *args: Any, **settings: Any) -> None:
        launched = self.gpu.launch(self.stream, kernel, programs, args, settings)
        if self._capture and launched:
            self._capture[1].append(launched)

    def launch_pairwise(self, kernel: Kernel, programs: int, *args: Any, **settings: Any) -> None:
        """Launches a kernel that computes exact values straight from the rows."""
        settings = {"PAIR": pair_functions(self.graph), **self.row_settings, **settings}
        self.launch(kernel, programs, *args, self.d, self.parameters, **settings)

    def programs_for(self, pairs: int) -> int:
        """How many programs of such a kernel take that many pairs."""
        return ceil_div(pairs, self.row_settings["ROWS"])

    def captured(self, key: Hashable, arrays: Sequence[Array], launch: Callable[[], object]) -> None:
        """Calls `launch`, or replays what it launched under the same `key`.

        The key must settle the job's graph, and the shapes and strides of the `arrays`. `launch` may only
        launch kernels, on those very arrays, the formula's parameters, and scratch from `empty`.
        """
        gpu, arrays = self.gpu, (*arrays, *self._arrays)
        addresses = [*map(gpu.address, arrays)]
        # Kernels are compiled for the alignment of their arrays, and a capture cannot tell aliases apart.
        key = key, repr(self._scalars), *[at % 16 for at in addresses], *map(addresses.index, addresses)
        if (found := CACHE.get(key)) is not None:
            found.replay(self.stream, addresses)
            return
        self._capture = scratch, launches = list[Array](), list[Launched]()
        launch()
        self._capture = None
        if launches:
            keep(key, CapturedLaunches(gpu, arrays, scratch, launches))


class CapturedLaunches:
    """Launches that can be started again on other arrays. All of their scratch is one allocation."""

    def __init__(
        self, gpu: Gpu, arrays: Sequence[Array], scratch: Sequence[Array], launches: Sequence[Launched]
    ) -> None:
        # Each pointer is an offset in one of the arrays, among which the scratch counts last.
        places, size = {id(array): (number, 0) for number, array in enumerate(arrays)}, 0
        for array in scratch:
            places[id(array)] = len(arrays), size
            size += round_up(array.nbytes, SCRATCH_ALIGNMENT)
        self._launches = [(each.launch, [places[id(array)] for array in each.arrays]) for each in launches]
        self._gpu, self._scratch = gpu, gpu.allocator((size,), "uint8") if size else None
        self._addresses: list[int] = []
        self._lock = threading.Lock()

    def replay(self, stream: int, addresses: list[int]) -> None:
        if self._scratch is not None:
            scratch = self._scratch()
            addresses.append(self._gpu.address(scratch))
        with self._lock, self._gpu.context.current():
            # A caching allocator tends to hand a loop the same memory each time round.
            if addresses != self._addresses:
                # If this is interrupted, the next replay must look at every launch again.
                self._addresses = []
                for launch, places in self._launches:
                    launch.point_at([addresses[number] + offset for number, offset in places])
                self._addresses = addresses
            for launch, _ in self._launches:
                launch.start(stream)


def raw_rows(array: Array) -> RawRows:
    """An array (batches, rows, features) as kernels take it."""
    batches, size, _ = array.shape
    return RawRows(array, size, size if batches > 1 else 0)
