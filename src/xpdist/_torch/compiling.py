"""What torch.compile traces in place of a public call: its arguments, sorted into those of an operator."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from xpdist._base.arrays import is_symbolic
from xpdist._base.handles import ALIVE, Findable
from xpdist._base.options import current_options, only_options
from xpdist._inputs.rows import ArrayRows
from xpdist._measures.base import Measure
from xpdist._measures.custom import Custom
from xpdist._run.results import Contingency, Matches, Neighbours
from xpdist._torch.operators import PAIRS, ROWS, call, eager_call
from xpdist._torch.shapes import CONVERSIONS

_REAL_ARRAYS = ("w", "V", "VI", "radius", "min_similarity")
_ARRAYS = (
    *_REAL_ARRAYS,
    "mask",
    "candidates",
    "only",
    *PAIRS,
    *(f"{key}.{side}" for key in PAIRS for side in "01"),
)


def traced_call(name: str, given: dict[str, Any]) -> Any:
    arguments = _flattened(given)
    if arguments is None or torch._C._are_functorch_transforms_active():
        # An operator has no forward mode, and torch.func.grad refuses it.
        return _outside_the_graph(name, given)
    tensors, entries = [], []
    integers: list[Any] = []
    reals: list[Any] = []
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            entries.append(f"{key}=tensor")
        elif isinstance(value, (bool, str)):
            entries.append(f"{key}={'text' if isinstance(value, str) else 'flag'}:{value}")
        elif isinstance(value, Findable):
            entries.append(f"{key}=object:{id(value)}")
        else:
            is_integer = isinstance(value, (int, torch.SymInt))
            (integers if is_integer else reals).append(value)
            entries.append(f"{key}={'integer' if is_integer else 'real'}")
    rows = [value for key, value in arguments.items() if key in ROWS or key.startswith("index.")]
    wanted = given["index"]._options["dtype"] if "index" in given else given.get("dtype")
    dtype = _precision(name, wanted, tuple([each.dtype for each in rows]))
    if "dtype" in given and given["dtype"] is not None:
        entries.append(
            f"dtype=text:{'float32' if _precision(name, given['dtype'], ()) == torch.float32 else 'float64'}"
        )
    found = call("\n".join([name, *entries]), tensors, integers, reals, dtype)
    if name in ("knn", "within"):
        kind = Neighbours if name == "knn" else Matches
        if "index" not in given:
            return kind.among(rows[-1].shape[-2], *found)
        count = (
            sum([each.shape[-2] for each in _parts(given["index"])])
            - given["index"]._state.store.removed.count
        )
        return kind(*found[:-2])._labelled(count, found[1], None, *found[-2:])
    if name == "contingency":
        return Contingency(*found)
    out = given.get("out")
    if out is None:
        return found[0]
    if out.shape != found[0].shape or out.dtype != dtype or found[0].requires_grad:
        raise ValueError("out must have the result's shape and dtype, and cannot be used with gradients")
    return out.copy_(found[0])


def _parts(index: Any) -> list[Any]:
    return [segment.rows.storage for segment in index._segments]


def _flattened(given: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments and the tensors within them, or None if an operator could not take one of them."""
    flat = {
        key: value
        for key, value in given.items()
        if value is not None and key not in ("index", "dtype", "out")
    }
    if not all(isinstance(value, torch.Tensor) for key, value in flat.items() if key in ROWS):
        return None
    for key in PAIRS:
        if isinstance(flat.get(key), tuple) and len(flat[key]) == 2:
            flat[f"{key}.0"], flat[f"{key}.1"] = flat.pop(key)
        elif isinstance(flat.get(key), tuple):
            return None
    for key in _ARRAYS:
        value = flat.get(key)
        if isinstance(value, (list, tuple)) and any(isinstance(each, str) for each in value[:1]):
            return None
        if isinstance(value, (np.ndarray, list, tuple)):
            flat[key] = torch.as_tensor(value, dtype=torch.float64 if key in _REAL_ARRAYS else None)
    if "index" in given:
        store = given["index"]._state.store
        # A graph holds no strings, and the queries of a search among the live rows would have no fixed shape.
        if store.has_names or ("queries" not in flat and store.removed.count):
            return None
        # The backward pass builds its own index from these, as the caller's may be gone by then.
        options = {key: value for key, value in given["index"]._options.items() if key != "dtype"}
        flat = {**options, **flat, "index": given["index"], "metric": given["index"].measure}
        for place, part in enumerate(_parts(given["index"])):
            if not isinstance(part, torch.Tensor):
                return None
            flat[f"index.{place}"] = part
    measure = flat.get("metric")
    if isinstance(measure, Measure):
        on_meta = any(value.is_meta for key, value in flat.items() if key in ROWS)
        if not on_meta and not _is_closed(id(measure)):
            return None
        for key in ("w", "V"):
            if isinstance(getattr(measure, key, None), torch.Tensor):
                flat[f"metric.{key}"] = getattr(measure, key)
    # A line break in a group's label would be taken for the start of another argument.
    if any(isinstance(value, str) and "\n" in value for value in flat.values()):
        return None
    kinds = (torch.Tensor, Findable, str, int, float, torch.SymInt, torch.SymFloat)
    return flat if all(isinstance(value, kinds) for value in flat.values()) else None


@torch.compiler.disable(
    reason="xpdist compiles calls on tensors, outside torch.func, whose measure uses no other tensors"
)
def _outside_the_graph(name: str, given: dict[str, Any]) -> Any:
    if any(map(is_symbolic, given.values())):
        raise TypeError(
            f"{name}() on tensors without values takes only tensors, numbers, names, and measures that use "
            "no other tensors"
        )
    return eager_call(name, given)


# Each of these has a body that is never traced, not even when its caller has fallen out of the graph.
@torch.compiler.assume_constant_result
def _is_closed(handle: int) -> bool:
    return bool(_is_closed_now(handle))


@torch.compiler.assume_constant_result
def _precision(name: str, wanted: Any, dtypes: tuple[torch.dtype, ...]) -> torch.dtype:
    return _precision_now(name, wanted, dtypes)


@torch.compiler.disable
def _is_closed_now(handle: int) -> bool:
    """Whether the measure uses no tensor that the graph would not know of."""
    measure = ALIVE.get(handle)
    return measure is not None and not (isinstance(measure, Custom) and measure.may_use_tensors())


@torch.compiler.disable
def _precision_now(name: str, wanted: Any, dtypes: tuple[torch.dtype, ...]) -> torch.dtype:
    if name == "squareform":
        return dtypes[0]
    asked = None if name in CONVERSIONS else current_options(only_options({"dtype": wanted}, "")).dtype
    given = (ArrayRows(torch.empty((0, 0), dtype=dtype), "").precision for dtype in dtypes)
    return getattr(torch, asked or max(given))
