"""Everything that a plan may depend on. It holds no array, and is the key of an executable in the cache."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from xpdist._base.arrays import ITEM_BYTES, Namespace, Precision, compact_name, dtype_name
from xpdist._base.options import PlanFields
from xpdist._engines.pairs import FilterForm, PairKind, Shape
from xpdist._ir.graph import Graph


class Problem(NamedTuple):
    """An engine makes one from the arrays of each call, so no executable meets arrays of another kind."""

    engine: Any
    xp: Namespace
    graph: Graph | None
    dtype: Precision
    symmetric: bool
    """Whether the formula is."""
    max_memory: int
    threads: int
    forced: PlanFields
    reduction: str
    """Its name."""
    setting: Hashable
    """What a plan may know of the reduction, such as k."""
    kind: PairKind
    x_shape: Shape
    x_dtype: Any
    x_strides: Shape | None
    """In bytes, or None if the rows are contiguous."""
    y_shape: Shape
    y_dtype: Any
    y_strides: Shape | None
    same: bool
    """Whether y is x."""
    listed: int | None
    """How many pairs are listed by their row numbers."""
    filter: FilterForm
    reuse: int
    """0 if y is searched only this once, and otherwise the engine's grade of how much it has been so far."""
    blocks: Any = None
    """The engine's grade of the sizes of the blocks that the filter's groups or probes make."""
    sparse_bits: bool = False
    """Whether y is packed bits of which the engine has found few to be set."""

    @property
    def batches(self) -> int:
        return 1 if self.kind == "listed" else max(self.x_shape[0], self.y_shape[0])

    @property
    def n(self) -> int:
        return self.x_shape[-2] if self.listed is None else self.listed

    @property
    def m(self) -> int:
        return 1 if self.kind == "listed" else self.y_shape[-2]

    @property
    def d(self) -> int:
        """The length of a row, which counts bytes if the formula is packed."""
        return self.y_shape[-1]

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def is_compact(self) -> bool:
        """Whether either operand is in one of the compact dtypes, which kernels convert as they read."""
        is_packed = self.graph is not None and self.graph.packed
        return not is_packed and bool(compact_name(self.x_dtype) or compact_name(self.y_dtype))

    def check(self, *, converts: bool) -> None:
        """Raises unless a kernel can read such rows. One that `converts` takes any real dtype and strides."""
        assert self.graph is not None
        wanted, x, y = "uint8" if self.graph.packed else self.dtype, self.x_shape, self.y_shape
        takes_compact = not self.graph.packed and self.reduction in ("store", "top_k", "threshold")
        is_plain = self.x_strides is self.y_strides is None and all(
            dtype_name(dtype) == wanted or (takes_compact and compact_name(dtype))
            for dtype in (self.x_dtype, self.y_dtype)
        )
        if self.kind == "listed":
            agree = len(x) == len(y) == 2 and (self.listed is not None or x == y)
        else:
            agree = len(x) == len(y) == 3 and (x[0] == y[0] or 1 in (x[0], y[0]))
        if not (agree and x[-1] == y[-1] and (is_plain or (converts and not self.graph.packed))):
            raise ValueError(
                f"rows of shapes {tuple(x)} and {tuple(y)} in {self.x_dtype} and {self.y_dtype} reached a "
                f"kernel for contiguous {wanted} rows; an array must not be changed while a call is using it"
            )
