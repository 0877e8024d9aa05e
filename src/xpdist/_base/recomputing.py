"""Running a user's function again in torch's backward pass, so that its intermediates need not be kept.

By then the variables that it uses may have changed, as they do in a loop over bandwidths.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from xpdist._base.arrays import Array, in_transform, tracks_gradient


def as_it_is_now(function: Any) -> Any:
    """A copy of a plain function whose variables keep their present values. Anything else stays as it is."""
    if type(function) is not FunctionType:
        return function
    cells = tuple(map(_copied, function.__closure__ or ()))
    copy = FunctionType(function.__code__, dict(function.__globals__), None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _copied(cell: CellType) -> CellType:
    with contextlib.suppress(ValueError):
        return CellType(cell.cell_contents)
    # The variable has no value yet.
    return cell


def recomputed(function: Callable[..., Any], *arrays: Array) -> Any:
    """``function(*arrays)``. If torch records it, its intermediates are made again when they are needed."""
    torch = sys.modules.get("torch")
    if torch is None or in_transform() or torch.autograd.forward_ad._current_level >= 0:
        return function(*arrays)
    # The function may itself hold a tensor that requires a gradient, which only its result shows.
    if not tracks_gradient(*arrays):
        result = function(*arrays)
        if not tracks_gradient(*_fields(result)):
            return result
    from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

    checksums: list[Array] = []

    def checked(*arrays: Array) -> Any:
        result = function(*arrays)
        checksums[1:] = [sum(field.detach().nan_to_num(0, 0, 0).abs().sum() for field in _fields(result))]
        if len(checksums) > 1 and not torch.allclose(*checksums, rtol=1e-6, atol=0):
            raise RuntimeError(
                "a kernel or custom measure that cannot be traced gives other values now than in the forward "
                "pass, so its gradient would be wrong. Change nothing that it uses until after backward(), "
                "or write it with xp's functions."
            )
        return result

    with set_checkpoint_early_stop(False):
        return checkpoint(checked, *arrays, use_reentrant=False, preserve_rng_state=False)


def _fields(result: Any) -> list[Array]:
    return [field for field in result if field is not None] if isinstance(result, tuple) else [result]
