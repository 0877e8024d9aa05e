"""What a measure hands to the engines: pure Array API functions and the values of their parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from xpdist._base.arrays import Array

Function: TypeAlias = Callable[..., Array]


@dataclass(frozen=True, eq=False)
class Formula:
    """The arithmetic of a measure for one call.

    Each function takes the namespace `xp`, then rows, then every parameter by keyword. Rows are arrays
    that broadcast together, with features along the last axis, and are reduced only by
    ``xp.sum``, ``xp.max`` or ``xp.min`` with ``axis=-1, keepdims=True``. Kernels are cached by the
    identity of the functions, so define them once, not for each call.
    """

    definition: Function
    """``(xp, a, b) -> value``, right for all input. Work on one row alone is done once a row."""

    parameters: Mapping[str, Array | float] = field(default_factory=dict)
    """Python floats, and arrays with one entry a feature. Changing their values compiles nothing."""

    fast_path: Callable[..., tuple[Array, Array]] | None = None
    """``(xp, a, b) -> (value, recompute)``: one pass over the pair, to be redone by `definition` if in
    recompute."""

    overflow_guard: Function | None = None
    """``(xp, a) -> bool``. Between two rows without overflow_guard, `fast_path` is right even when it
    has recompute."""

    monotone: bool = False
    """The value follows one total over the pair: up with it, or down if it is an inner product.

    Search may then bound that total by cheaper means.
    """

    surrogate_bound: Function | None = None
    """``(xp, limit) -> total``: no pair with a value within `limit` has a total beyond this one.

    For a monotone formula. It lets search compare accumulators and epilogue only the candidates.
    """

    from_distance: Callable[[Array], Array] | None = None
    """Gives this similarity bit for bit from the measure's distance, so that search need not compute both."""

    symmetric: bool = True

    packed: bool = False
    """Rows are stored as packed bits. The formula sees 0 and 1, and may sum only a, b and a * b."""

    sparse: bool = False
    """Rows are `SparseView`s. The work is in float64, which leaves few pairs to be redone."""

    untraceable: str | None = None
    """The reason, if the measure already knows that `definition` runs only on arrays."""

    double: bool = False
    """Rows, parameters and work are float64, even where the result is rounded to float32.

    For rows that a measure has transformed, which in float32 would lose the gaps between near-duplicates.
    """
