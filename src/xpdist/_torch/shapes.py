"""The results of each call on tensors without values. Sizes may be symbols, which must stay symbols."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

CONVERSIONS = ("to_similarity", "to_distance")


def empty_results(name: str, arguments: dict[str, Any], dtype: torch.dtype) -> list[Tensor]:
    if name == "squareform":
        return [arguments["d"].new_empty(_other_form(arguments["d"].shape, arguments.get("to")))]
    if name in CONVERSIONS:
        values = arguments["d" if "d" in arguments else "s"]
        return [values.new_empty(values.shape, dtype=dtype)]
    parts = [value for key, value in arguments.items() if key.startswith("index.")]
    given = [arguments[key] for key in ("x", "y", "queries", "corpus") if key in arguments] + parts
    x, y, least = given[0], given[-1], 1 if name in ("paired", "contingency") else 2
    if min(x.ndim, y.ndim) < least or x.shape[-1] != y.shape[-1]:
        raise ValueError(
            f"{name}() takes rows of shape (rows, features) with the same features, not {tuple(x.shape)} "
            f"and {tuple(y.shape)}"
        )
    if "pairs.0" in arguments:
        shape = torch.broadcast_shapes(arguments["pairs.0"].shape, arguments["pairs.1"].shape)
        return [x.new_empty(shape, dtype=dtype)]
    if name == "paired":
        return [x.new_empty(torch.broadcast_shapes(x.shape[:-1], y.shape[:-1]), dtype=dtype)]
    lead = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    if name == "recorded_reduce":
        # The number of labels depends on their values.
        tail = [torch.library.get_ctx().new_dynamic_size()] if "by" in arguments else []
        tail += arguments["values"].shape[-1:] if "values" in arguments else []
        return [x.new_empty((*lead, x.shape[-2], *tail), dtype=dtype)]
    if name == "contingency":
        return [x.new_empty((*lead, *x.shape[-2:-1], *y.shape[-2:-1]), dtype=torch.int64) for _ in range(4)]
    n = sum(each.shape[-2] for each in parts) if parts and "queries" not in arguments else x.shape[-2]
    if name in ("cdist", "similarity", "pdist"):
        return [
            x.new_empty(
                (*lead, n * (n - 1) // 2) if name == "pdist" else (*lead, n, y.shape[-2]), dtype=dtype
            )
        ]
    shape = (*lead, n, arguments["k"]) if name == "knn" else (torch.library.get_ctx().new_dynamic_size(),)
    found = [x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=torch.int64)]
    offsets = [] if name == "knn" else [x.new_empty((n + 1,), dtype=torch.int64)]
    # A search of an index also gives the positions and the slots of its rows.
    return [*found, *offsets, *(torch.empty_like(found[1]) for _ in range(2 if parts else 0))]


def _other_form(shape: torch.Size, to: str | None) -> tuple[int, ...]:
    if to == "square" or (to is None and len(shape) == 1):
        n = (1 + torch.sym_int(torch.sym_sqrt(1 + 8 * shape[-1]))) // 2
        return (*shape[:-1], n, n)
    return (*shape[:-2], shape[-1] * (shape[-1] - 1) // 2)
