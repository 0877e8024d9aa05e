"""A call of `reduce`: its filters, its arrays beside the rows, and the shape of its result."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from xpdist._base.arrays import (
    ITEM_BYTES,
    Array,
    contiguous,
    is_array,
    is_contiguous,
    library,
    namespace,
    to_library,
    to_numpy,
    tracks_gradient,
)
from xpdist._base.capacity import ALWAYS_FITS, check_fits
from xpdist._base.hosting import mapped
from xpdist._base.spans import broadcast_window
from xpdist._engines.pairs import Shape
from xpdist._engines.reductions.aggregate import LIVE_RESULTS, Aggregate
from xpdist._engines.reductions.partial import FIELDS, Partial, finished
from xpdist._measures.kernel import Kernel, read_kernel
from xpdist._run.batches import as_batches
from xpdist._run.call import Request
from xpdist._run.choosing import choose_pairs
from xpdist._run.driver import Driver, Operands
from xpdist._run.filters import Filters
from xpdist._run.terms import Terms


@cache
def reduce_request(similarity: bool) -> Request:
    return Request("reduce", similarity=similarity, mirrors=False)


class Aggregation:
    """The rows of x, or if they are None those of y themselves, against the rows of y."""

    def __init__(self, driver: Driver, operands: Operands, terms: Terms, filters: Filters) -> None:
        self.call, self.terms, call = driver.call, terms, driver.call
        terms.check(driver.lead, driver.extent.m)
        self.shape = (*driver.lead, driver.extent.n, *terms.tail())
        if (size := math.prod(self.shape) * ITEM_BYTES[call.dtype]) > ALWAYS_FITS:
            way_out = "Number the labels of by from 0 without gaps, or pass fewer rows of x."
            check_fits(call.xp, call.device, size, f"A result of shape {self.shape}", way_out)
        self.kernel: Kernel = terms.kernel
        if not isinstance(self.kernel, Kernel):
            job = driver.bound.job
            self.kernel = call.guarded(read_kernel, terms.kernel, job.xp, job.device, call.dtype)
        if driver.bound.job.tracked or tracks_gradient(terms.bias, terms.values, *self.kernel.scalars):
            # The backward pass reads these again, and torch cannot tell if a NumPy array has been changed.
            filters, self.terms = mapped(lambda a: a.copy() if type(a) is np.ndarray else a, (filters, terms))
        self.driver, self.operands = driver, operands
        if operands.queries is None or filters.is_active:
            # A GPU has been waited for already if there are labels to count.
            may_wait = terms.by is not None
            self.driver, self.operands = choose_pairs(driver, operands, filters, may_wait=may_wait)
        self.selection = self.operands.selection.map(partial(as_batches, lead=driver.lead, trailing=1))

    def reduction(self) -> Aggregate:
        (op, _, bias, values, by, count), kernel, order = self.terms, self.kernel, self.selection.corpus
        if by is not None and order is not None:
            by = by[to_numpy(order[0, :] if order.shape[0] == 1 else order)]
        arrays = [self._flat("bias", bias, 1), self._flat("values", values, 2)]

        def gather(batches: slice, rows: slice) -> list[Array | None]:
            return [each and self._gathered(*each, batches, rows) for each in arrays]

        (batches, _, m), real = self.driver.extent, getattr(self.call.xp, self.call.dtype)
        bias, values = (each and each[0] for each in arrays)
        whole = Aggregate(op, kernel.graph, self._scalars(), bias, values, by, count, kernel.untraced)
        if all(
            order is None and array.shape[0] in (1, batches) and array.dtype == real and is_contiguous(array)
            for array, _ in filter(None, arrays)
        ):
            return whole
        if batches * m * whole.row_bytes > self.driver.bound.block_bytes:
            return replace(whole, gather=gather)
        return whole.with_arrays(whole.scalars, *gather(slice(0, batches), slice(0, m)))

    def _flat(self, name: str, array: Array | None, trailing: int) -> tuple[Array, Shape] | None:
        """An array with an entry for each row of y, with its own leading axes as one; and those axes."""
        if array is None:
            return None
        own, tail = tuple(array.shape[:-trailing]), array.shape[-trailing:]
        return self.call.xp.reshape(self._placed(name, array, None), (math.prod(own), *tail)), own

    def _gathered(self, array: Array, own: Shape, batches: slice, rows: slice) -> Array:
        """Some batches of a `_flat` array, with some rows in the order in which those are taken."""
        xp, device, order, (count, m) = self.call.xp, self.call.device, self.selection.corpus, array.shape[:2]
        if order is None and count in (1, self.driver.extent.batches):
            some = broadcast_window(array, batches)[:, rows, ...]
        else:
            if order is None:
                numbers = xp.arange(rows.start, rows.stop, dtype=xp.int64, device=device)[None, :]
            else:
                numbers = broadcast_window(order, batches)[:, rows]
            if count != 1:
                firsts = np.broadcast_to(np.arange(count).reshape(own), self.driver.lead).flat[batches]
                numbers = numbers + to_library(firsts[:, None] * m, xp, device)
            flat = xp.reshape(array, (count * m, *array.shape[2:]))
            some = xp.take(flat, xp.reshape(numbers, (-1,)), axis=0)
            some = xp.reshape(some, (*numbers.shape, *array.shape[2:]))
        return contiguous(xp.astype(some, getattr(xp, self.call.dtype), copy=False))

    def _scalars(self) -> Array | None:
        xp, given, real = self.call.xp, self.kernel.scalars, getattr(self.call.xp, self.call.dtype)
        parts = [xp.reshape(self._placed("an array in kernel", a, real), (1,)) for a in given if is_array(a)]
        if numbers := given[len(parts) :]:
            parts.append(self._placed("kernel", np.array(numbers), real))
        return xp.concat(parts) if parts else None

    def _placed(self, name: str, array: Array, dtype: Any) -> Array:
        """In the library and on the device of the call."""
        xp = self.call.xp
        if tracks_gradient(array) and namespace(array) is not xp:
            raise TypeError(
                f"{name} requires a gradient, which a result in {library(xp)} cannot carry; "
                "pass the rows as tensors, or .detach() it"
            )
        return to_library(array, xp, self.call.device, dtype)

    def unfinished(self) -> Partial:
        """What this corpus adds to the result over a larger one."""
        return self.driver.guarded(self.call.guarded, lambda: self._reduced(self.reduction()))

    def result(self) -> Array:
        return self.driver.guarded(self.call.guarded, self._result)

    def _result(self) -> Array:
        call, reduction, bound = self.call, self.reduction(), self.driver.bound
        takes_copies = bound.rounds or len(FIELDS[reduction.op]) > 1
        if takes_copies and LIVE_RESULTS * math.prod(self.shape) * bound.job.item_bytes > bound.max_memory:
            found = self._reduced(replace(reduction, finishes=True)).sums
        else:
            found = finished(reduction.op, self._reduced(reduction), call.dtype)
        return call.xp.reshape(found, self.shape)

    def _reduced(self, reduction: Aggregate) -> Partial:
        found: Partial = self.driver.reduce(reduction, self.operands)
        return found.map(partial(self.selection.unsorted, self.call.xp))
