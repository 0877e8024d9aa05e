"""What a measure hands to the engines: pure Array API functions and the values of their parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeAlias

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
    """``(xp, a, b) -> value``, which is right for all input. Work on one row alone is done once a row."""
    parameters: Mapping[str, Array | float] = field(default_factory=dict)
    """Python floats, and arrays with one entry a feature. Changing their values compiles nothing."""
    fast_path: Callable[..., tuple[Array, Array]] | None = None
    """``(xp, a, b) -> (value, recompute)`` in one pass. Where `recompute` is true, `definition` is used."""
    overflow_guard: Function | None = None
    """``(xp, a) -> bool``. If it is false of both rows, the fast path's value is right whatever its flag."""
    monotone: bool = False
    """Whether the value rises with one accumulator, or falls with an inner product. Search can bound that."""
    surrogate_bound: Function | None = None
    """``(xp, threshold) -> accumulator``, for a monotone formula. No pair whose value is within the threshold
    has an accumulator beyond this bound, so search runs the epilogue only for the pairs that pass."""
    from_distance: Callable[[Array], Array] | None = None
    """Gives this similarity bit for bit from the measure's distance, so that search need not compute both."""
    symmetric: bool = True
    packed: bool = False
    """Whether rows are stored as packed bits. The formula sees 0 and 1, and may sum only a, b and a * b."""
    sparse: bool = False
    """Whether rows are `SparseView`s. The work is then in float64, so few pairs have to be recomputed."""
    untraceable: str | None = None
    """The reason, if the measure already knows that `definition` runs only on arrays."""
    double: bool = False
    """Whether rows, parameters and work are float64 even for a float32 result. Rows that a measure has
    transformed need that, as float32 would lose the differences between near-duplicates."""


def negated(formula: Formula) -> Formula:
    """The formula whose least values are this one's greatest. No prefilter can bound it."""
    fast_path = formula.fast_path and _negating(formula.fast_path)
    definition = _negating(formula.definition)
    return replace(formula, definition=definition, fast_path=fast_path, monotone=False, surrogate_bound=None)


@lru_cache(maxsize=512)
def _negating(function: Callable[..., Any]) -> Callable[..., Any]:
    def negative(*arguments: Any, **parameters: Any) -> Any:
        found = function(*arguments, **parameters)
        return (-found[0], found[1]) if isinstance(found, tuple) else -found

    return negative
