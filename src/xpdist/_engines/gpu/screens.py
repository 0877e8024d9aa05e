"""Screens: ways to give each query a key for every group of consecutive corpus rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from xpdist._base.arrays import Array
from xpdist._base.spans import ceil_div
from xpdist._engines.gpu import operands, shapes
from xpdist._engines.gpu.codegen.forward import needs_only_accumulator, pair_functions, tile_functions
from xpdist._engines.gpu.kernels import error_bounds, fallback, pairwise, simt, tensor_cores
from xpdist._engines.gpu.queries import Queries
from xpdist._engines.gpu.work import Work, batches_of, rows_of
from xpdist._ir.tiling import Side, Tiling

# Rows that fill up the last tile of either side.
PADDING = 512
WARPS_A_PROCESSOR = 16


def largest_group(sizes: Sequence[int], most: int) -> int:
    return next((size for size in sizes if size <= most), sizes[-1])


@dataclass(frozen=True)
class Screen(ABC):
    work: Work
    group: int

    bounds_only: ClassVar[bool] = False
    """Whether keys hold two bounds, from `store_two_bounds`. Otherwise each is its group's best value."""
    exact: ClassVar[bool] = False
    """Whether that value is the one that `pairs` gives, and not only as accurate."""

    @property
    def key_bytes(self) -> int:
        return 8 if self.bounds_only else self.work.job.item_bytes

    @property
    @abstractmethod
    def row_bytes(self) -> int:
        """The scratch for each prepared row."""

    @abstractmethod
    def prepare(self, rows: Array) -> Any:
        """What `keys` needs of the corpus. It does not depend on `group`."""

    @abstractmethod
    def _fill(self, keys: Array, queries: Queries, rows: Array, prepared: Any) -> None: ...

    def zoom(self, prepared: Any) -> Array | None:
        """The factor by which rows were scaled for the keys, if they were."""
        return None

    def keys(self, queries: Queries, rows: Array, prepared: Any) -> Array:
        """The keys (queries of all batches, groups)."""
        shape = (batches_of(queries.rows, rows) * queries.count, ceil_div(rows.shape[1], self.group))
        keys = self.work.empty(shape, f"int{8 * self.key_bytes}")
        self._fill(keys, queries, rows, prepared)
        return keys


class PairScreen(Screen):
    """Every pair's exact value, in groups of one."""

    exact = True
    row_bytes = 0

    def prepare(self, rows: Array) -> None:
        return None

    def _fill(self, keys: Array, queries: Queries, rows: Array, prepared: None) -> None:
        count = keys.shape[0] * keys.shape[1]
        arguments = rows_of(queries.rows), rows_of(rows), keys, queries.allowed(self.work), count
        self.work.launch_pairs(pairwise.pairwise_keys, count, *arguments)


@dataclass(frozen=True)
class FoldScreen(Screen):
    tiling: Tiling

    @property
    def row_bytes(self) -> int:
        return operands.panel_bytes(self.work, self.tiling)

    def _shape(self, queries: int) -> shapes.FoldShape:
        spread = 32 if queries <= 64 else 128 if queries < 2048 else 512
        return shapes.fold_shape(self.tiling, self.work.job.item_bytes, self.work.d, spread, True)

    def prepare(self, rows: Array) -> Any:
        return operands.panels(self.work, self.tiling.b, rows, self._shape(1).others)

    def _fill(self, keys: Array, queries: Queries, rows: Array, prepared: Any) -> None:
        work, tiling, shape = self.work, self.tiling, self._shape(queries.count)
        x, allow = operands.panels(work, tiling.a, queries.rows, shape.queries), queries.allowed(work)
        down, m = batches_of(queries.rows, rows) * ceil_div(queries.count, shape.queries), rows.shape[1]
        # Short rows would leave a program too little to do, and few programs would leave the GPU idle.
        most = shapes.LARGEST_GROUP * (4 if work.d <= 16 else 1)
        share = down * m * shape.warps // (WARPS_A_PROCESSOR * work.gpu.processors)
        stretch = max(min(most, shapes.power_of_two(share + 1) // 2), self.group, shape.others)
        work.launch(
            simt.simt_keys,
            down * ceil_div(m, stretch),
            *(x, prepared, keys, allow, stretch, work.d, operands.fold_block(work.d), work.parameters),
            TILE=tile_functions(work.graph, tiling),
            SHAPE=shape,
            GROUP=self.group,
            BY_ACCUMULATOR=work.graph.monotone
            and tiling.geometry != "product"
            and needs_only_accumulator(tiling),
            num_warps=shape.warps,
            maxnreg=shape.registers,
        )
        if tiling.recompute is not None:
            count = keys.shape[0] * keys.shape[1]
            work.launch(
                fallback.recompute_keys,
                ceil_div(count, 512),
                *(rows_of(queries.rows), rows_of(rows), keys, allow, count, self.group),
                *(work.d, work.parameters),
                PAIR=pair_functions(work.graph),
                **shapes.repair_settings(work.d, work.element_bytes),
                BLOCK=512,
            )


@dataclass(frozen=True)
class ProductScreen(Screen):
    tiling: Tiling

    @property
    def row_bytes(self) -> int:
        return operands.product_bytes(self.work, self.tiling, 2)

    def _multiply(self, keys: Array, queries: Queries, rows: Array, x: Any, y: Any) -> None:
        work, depth = self.work, operands.depth_of(self.work)
        shape = shapes.search_shape(
            work.gpu,
            work.graph.packed,
            depth,
            queries.count,
            not work.graph.packed and work.graph.surrogate_bound is None,
        )
        tiles = ceil_div(queries.count, shape.rows) * ceil_div(rows.shape[1], shape.columns * shape.span)
        work.launch(
            tensor_cores.tensor_core_keys,
            batches_of(queries.rows, rows) * tiles,
            *operands.loadable(shape, x, y),
            *(keys, queries.allowed(work), depth // shape.depth, work.parameters),
            TILE=tile_functions(work.graph, self.tiling, work.may_finish_roughly),
            SHAPE=shape,
            GROUP=self.group,
            BOUND_VALUE=work.graph.surrogate_bound is None,
            num_warps=shape.warps,
            maxnreg=shape.registers,
            num_stages=shape.stages,
        )


class BitScreen(ProductScreen):
    """Exact counts of shared bits, from tensor cores."""

    exact = True

    def prepare(self, rows: Array) -> Any:
        return operands.octets(self.work, self.tiling.b, rows, shapes.LARGEST_PRODUCT_TILE)

    def _fill(self, keys: Array, queries: Queries, rows: Array, prepared: Any) -> None:
        x = operands.octets(self.work, self.tiling.a, queries.rows, shapes.LARGEST_PRODUCT_TILE)
        self._multiply(keys, queries, rows, x, prepared)


class HalfScreen(ProductScreen):
    """Bounds from one float16 product."""

    bounds_only = True

    def prepare(self, rows: Array) -> Any:
        frame = operands.frame_of(self.work, self.tiling, rows)
        return frame, self._halves(self.tiling.b, rows, frame, error_bounds.distance_bound_of_row)

    def zoom(self, prepared: Any) -> Array | None:
        return prepared[0].zoom

    def _halves(self, side: Side, rows: Array, frame: operands.Frame, for_gap: Any) -> Any:
        measure = for_gap if self.tiling.geometry == "difference" else error_bounds.product_bound_of_row
        return operands.halves(self.work, side, rows, shapes.LARGEST_PRODUCT_TILE, frame, measure)

    def _fill(self, keys: Array, queries: Queries, rows: Array, prepared: Any) -> None:
        frame, y = prepared
        x = self._halves(self.tiling.a, queries.rows, frame, error_bounds.distance_bound_of_query)
        self._multiply(keys, queries, rows, x, y)
