"""A call of `reduce`: its filters, its arrays beside the rows, and the shape of its result."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, partial

import numpy as np

from xpdist._base.arrays import (
    ITEM_BYTES,
    Array,
    contiguous,
    is_array,
    library,
    namespace,
    to_library,
    to_numpy,
    tracks_gradient,
)
from xpdist._base.capacity import ALWAYS_FITS, check_fits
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
        self.driver, self.operands = driver, operands
        if operands.queries is None or filters.is_active:
            # A GPU has been waited for already if there are labels to count.
            may_wait = terms.by is not None
            self.driver, self.operands = choose_pairs(driver, operands, filters, may_wait=may_wait)
        self.selection = self.operands.selection.map(partial(as_batches, lead=driver.lead, trailing=1))
        self.kernel: Kernel = terms.kernel
        if not isinstance(self.kernel, Kernel):
            job = driver.bound.job
            self.kernel = call.guarded(read_kernel, terms.kernel, job.xp, job.device, call.dtype)

    def reduction(self) -> Aggregate:
        (op, _, bias, values, by, count), kernel, order = self.terms, self.kernel, self.selection.corpus
        bias, values = self._for_rows("bias", bias, 1), self._for_rows("values", values, 2)
        if by is not None and order is not None:
            by = by[to_numpy(order[0, :] if order.shape[0] == 1 else order)]
        return Aggregate(op, kernel.graph, self._scalars(), bias, values, by, count, kernel.untraced)

    def _for_rows(self, name: str, array: Array | None, trailing: int) -> Array | None:
        """An array with an entry for each row of y, in batches and in the order in which those are taken."""
        if array is None:
            return None
        xp, order = self.call.xp, self.selection.corpus
        array = as_batches(self._placed(name, array), self.driver.lead, trailing)
        if order is None or order.shape[0] == 1:
            return contiguous(array if order is None else xp.take(array, order[0, :], axis=1))
        batch = xp.arange(array.shape[0], dtype=xp.int64, device=self.call.device)[:, None]
        places, tail = xp.reshape(order + batch * array.shape[1], (-1,)), array.shape[2:]
        flat = xp.reshape(array, (array.shape[0] * array.shape[1], *tail))
        return xp.reshape(xp.take(flat, places, axis=0), (*order.shape, *tail))

    def _scalars(self) -> Array | None:
        xp, given = self.call.xp, self.kernel.scalars
        parts = [xp.reshape(self._placed("an array in kernel", a), (1,)) for a in given if is_array(a)]
        if numbers := given[len(parts) :]:
            parts.append(self._placed("kernel", np.array(numbers)))
        return xp.concat(parts) if parts else None

    def _placed(self, name: str, array: Array) -> Array:
        """In the library, device and dtype of the call."""
        xp = self.call.xp
        if tracks_gradient(array) and namespace(array) is not xp:
            raise TypeError(
                f"{name} requires a gradient, which a result in {library(xp)} cannot carry; "
                "pass the rows as tensors, or .detach() it"
            )
        return to_library(array, xp, self.call.device, getattr(xp, self.call.dtype))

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
