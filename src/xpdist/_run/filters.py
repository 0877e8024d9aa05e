"""Reading the arguments that choose pairs: `mask`, `exclude`, `groups` and `candidates`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import (
    Array,
    Device,
    Namespace,
    device_of,
    dtype_name,
    in_transform,
    is_transformed,
    namespace,
    readable_values,
    to_library,
)
from xpdist._base.jax_support import checked_later
from xpdist._engines.pairs import Filter, Shape
from xpdist._inputs.plain import plain_array
from xpdist._run.batches import repeated_bytes
from xpdist._run.labels import Coder, coded_queries, label_pair


class Filters(NamedTuple):
    """The arguments of a call that choose its pairs, as the user gave them. All of them must hold."""

    mask: Any = None
    exclude: Any = None
    groups: Any = None
    candidates: Any = None
    rows: Array = None
    """For an index: the ascending positions, as NumPy's int64, of the only corpus rows to search."""

    @property
    def is_active(self) -> bool:
        return not (self.mask is self.exclude is self.groups is self.candidates is self.rows is None)


NO_FILTERS = Filters()


def read_filter(
    xp: Namespace, device: Device, shape: Shape, given: Filters, leave_self_out: bool
) -> tuple[Filter, Coder | None]:
    """The filter of a call whose matrix would have `shape`. Its arrays keep their leading axes.

    Its groups are still in the order of the rows. If there is a coder, the corpus's labels for `exclude` are
    still the user's own, to be coded a block at a time.
    """

    def placed(codes: Array) -> Array:
        return to_library(codes, xp, device, xp.int64)

    def read_labels(name: str, labels: Any) -> tuple[Array, Array, Coder | None]:
        first, second = label_pair(name, labels, (n, m), one_operand=leave_self_out)
        queries = _broadcastable(f"{name}[0]", first, (*lead, n))
        corpus = queries if second is first else _broadcastable(f"{name}[1]", second, (*lead, m))
        codes, code = coded_queries(name, queries, corpus)
        return codes, corpus, code

    (*lead, n, m), coder = shape, None
    allow = Filter(diagonal=0 if leave_self_out else None)
    if given.mask is not None:
        allow = allow._replace(mask=to_library(check_mask(given.mask, shape), xp, device, xp.bool))
    if given.exclude is not None:
        codes, corpus, code = read_labels("exclude", given.exclude)
        allow = allow._replace(labels=(placed(codes), corpus))
        if code or not (namespace(corpus) is xp and corpus.dtype == xp.int64 and device_of(corpus) == device):
            coder = placed if code is None else lambda labels: placed(code(labels))
    if given.groups is not None:
        codes, corpus, code_group = read_labels("groups", given.groups)
        own = placed(codes)
        other = own if corpus is codes else placed(code_group(corpus) if code_group else corpus)
        allow = allow._replace(groups=(own, other))
    if given.candidates is not None:
        candidates = check_candidates(given.candidates, shape)
        if not candidates.shape[-1]:
            candidates = np.full((*candidates.shape[:-1], 1), -1)
        allow = allow._replace(candidates=to_library(candidates, xp, device))
    return allow, coder


def filter_bytes(allow: Filter, coder: Coder | None, block: Shape, room: int) -> int:
    """The share of `room` that coding a filter's labels takes, or broadcasting it to a `block` of batches."""
    most = 8 * math.prod(allow.labels[1].shape) if coder and allow.labels else 0
    for array in allow.arrays if len(block) > 1 else ():
        own, size = array.shape[: len(block)], 8 * math.prod(array.shape[len(block) :])
        most = max(most, repeated_bytes(own, block, size, room))
    return most


def coded(allow: Filter, coder: Coder | None) -> Filter:
    if coder is None or allow.labels is None:
        return allow
    return allow._replace(labels=(allow.labels[0], coder(allow.labels[1])))


def check_mask(mask: Any, shape: Shape) -> Array:
    """`mask` with as many axes as `shape`, in its own library."""
    mask = plain_array(mask, "mask")
    if dtype_name(mask.dtype) != "bool" and math.prod(mask.shape):
        raise TypeError(
            f"mask must be booleans, true where a row may be returned, not {dtype_name(mask.dtype)}"
        )
    return _broadcastable("mask", mask, shape)


def check_candidates(candidates: Any, shape: Shape) -> Array:
    """`candidates` with as many axes as `shape`, which is that of the matrix, in its own library."""
    numbers = row_numbers("candidates", candidates, shape[-1])
    if numbers.ndim < 2 or numbers.shape[-2] != shape[-2]:
        raise ValueError(
            f"candidates must have shape ({shape[-2]}, c), with a list of rows for each query, not "
            f"{tuple(numbers.shape)}; pad short lists with -1, or use mask= for rows that all queries share"
        )
    return _broadcastable("candidates", numbers, (*shape[:-1], numbers.shape[-1]))


def row_numbers(name: str, given: Any, count: int) -> Array:
    """Signed integers in their own library. Their range is checked unless that would wait for a GPU."""
    numbers = plain_array(given, name)
    kind, xp = dtype_name(numbers.dtype), namespace(numbers)
    if math.prod(numbers.shape):
        if "int" not in kind and "long" not in kind:
            raise TypeError(f"{name} must hold row numbers as integers, with -1 for none, not {kind}")
        if (values := readable_values(numbers)) is not None:
            for number in (int(values.min()), int(values.max())):
                if not -1 <= number < count:
                    raise ValueError(
                        f"{name} holds {number}, but there are {count} rows; use numbers from 0 to "
                        f"{count - 1}, and -1 for none"
                    )
    return numbers if kind in ("int32", "int64") else xp.astype(numbers, xp.int64)


def _broadcastable(name: str, array: Array, shape: Shape) -> Array:
    """`array` with as many axes as `shape`."""
    own = (1,) * (len(shape) - array.ndim) + tuple(array.shape)
    if len(own) != len(shape) or any(size not in (1, full) for size, full in zip(own, shape, strict=True)):
        raise ValueError(f"{name} has shape {tuple(array.shape)}, which does not broadcast to {shape}")
    return namespace(array).reshape(array, own)


def filled(xp: Namespace, values: Array, indices: Array) -> Sequence[Array]:
    """The lists, which must have no empty place. Those that JAX traces are checked when they are made."""
    if not is_transformed(indices):
        check_filled(xp, indices)
        return values, indices
    k = indices.shape[-1]

    def check(least: Array) -> None:
        if (least < k).any():
            raise _too_few(k, int(least.min()), "some query")

    least = xp.min(xp.sum(indices >= 0, axis=-1, dtype=xp.int32), initial=k)
    return checked_later(check, least, values, indices)


def _too_few(k: int, left: int, query: str) -> ValueError:
    return ValueError(
        f"k={k} is more than the {left} rows that the filters leave for {query}; "
        "lower k, or pass pad=True to fill with index -1 and NaN"
    )


def check_filled(xp: Namespace, indices: Array, first_query: int = 0) -> None:
    if in_transform():
        # Under vmap, only the tensor that holds all of the mapped results can be looked at.
        from xpdist._autograd.recording import inspected

        inspected(lambda plain: check_filled(xp, plain, first_query), indices)
        return
    (short,) = xp.nonzero(xp.reshape(indices[..., -1] < 0, (-1,)))
    if short.shape[0]:
        first, k = int(short[0]), indices.shape[-1]
        left = int(xp.count_nonzero(xp.reshape(indices, (-1, k))[first, :] >= 0))
        raise _too_few(k, left, f"query {first_query + first % indices.shape[-2]}")
