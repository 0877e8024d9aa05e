"""Choosing the rows of a call and their order, so that its time follows the pairs that its filters keep.

Rows that no query may return are left out. With groups, both sides are sorted by group, which makes the
pairs a list of blocks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from xpdist._base.arrays import (
    Array,
    device_of,
    in_transform,
    is_cuda,
    is_transformed,
    namespace,
    readable_values,
    to_library,
    to_numpy,
)
from xpdist._base.spans import concatenated, stable_order
from xpdist._engines.pairs import NO_FILTER, Filter
from xpdist._run.driver import Driver, Operands
from xpdist._run.filters import Filters, read_filter
from xpdist._run.selection import Selection, taken

# Gathering a row takes about as long as comparing it with this many queries, and reading it in place as this.
GATHERING_COST, READING_COST = 40, 2
# A mask is looked at only in a call with this many pairs times features, which hide the time that it takes.
LEAST_HOST_WORK, LEAST_GPU_WORK = 2**20, 2**30


def choose_pairs(
    driver: Driver, operands: Operands, given: Filters, *, may_wait: bool = True
) -> tuple[Driver, Operands]:
    """The driver and the operands for the pairs that are `given`. `may_wait` allows a wait for a GPU."""
    call, (_, n, m), alone = driver.call, driver.extent, operands.queries is None
    allow, coder = read_filter(call.xp, call.device, (*driver.lead, n, m), given, alone)
    operands = Operands(operands.queries, operands.corpus, allow if driver.count else NO_FILTER, coder)
    if not driver.count or not given.is_active:
        return driver, operands
    if allow.groups and allow.candidates is None and is_transformed(*allow.groups):
        # Under jax.jit no shape may depend on the groups. Its compiler fuses this mask into the tiles.
        same = allow.groups[0][..., :, None] == allow.groups[1][..., None, :]
        allow = allow._replace(mask=same if allow.mask is None else same & allow.mask, groups=None)
    corpus = operands.corpus
    counts = [segment.rows.count for segment in corpus] if type(corpus) is list else [m]
    if allow.candidates is not None:
        is_kept = type(corpus) is list and all(segment.keep for segment in corpus)
        allow, selection = _for_candidates(driver, _masked(driver, allow, given.rows), counts, is_kept)
    else:
        allow, kept = _kept_rows(driver, allow, given.rows, may_wait)
        allow, selection = _by_group(driver, allow, kept, counts, alone)
    if selection.queries is selection.corpus is None:
        return driver, operands._replace(allow=allow)
    selection = selection.map(lambda numbers: to_library(numbers, call.xp, call.device, call.xp.int64))
    return driver.selecting(sum(selection.counts)), operands._replace(allow=allow, selection=selection)


def filtered(driver: Driver, operands: Operands, given: Filters) -> Operands:
    """The operands with a filter for the pairs that are `given`, and all rows in their places."""
    call, (_, n, m) = driver.call, driver.extent
    allow, coder = read_filter(call.xp, call.device, (*driver.lead, n, m), given, operands.queries is None)
    return Operands(operands.queries, operands.corpus, _masked(driver, allow, given.rows), coder)


def _masked(driver: Driver, allow: Filter, rows: Array) -> Filter:
    """The filter, which now also bars all but these `rows`."""
    if rows is None:
        return allow
    flags = np.zeros((1,) * (len(driver.lead) + 1) + (driver.extent.m,), bool)
    flags[..., rows] = True
    flags = to_library(flags, driver.call.xp, driver.call.device)
    return allow._replace(mask=flags if allow.mask is None else allow.mask & flags)


def _kept_rows(driver: Driver, allow: Filter, rows: Array, may_wait: bool) -> tuple[Filter, Array]:
    """The corpus rows to gather, or None if it is quicker to read all, with the filter for them."""
    (_, n, m), mask, xp = driver.extent, allow.mask, driver.call.xp
    most = m * (n + READING_COST) // (n + GATHERING_COST) * 4 // 5
    if rows is not None:
        if not len(rows):
            return _masked(driver, allow, rows), _at_least_one(rows)
        return (allow, rows) if len(rows) <= most else (_masked(driver, allow, rows), None)
    if mask is None or mask.shape[-1] < m or in_transform():
        return allow, None
    if is_cuda(xp, driver.call.device):
        if not may_wait or driver.work < LEAST_GPU_WORK:
            return allow, None
    elif driver.work < LEAST_HOST_WORK or readable_values(mask) is None:
        return allow, None
    # One query's row of the mask settles it for most masks that keep many rows.
    if int(xp.count_nonzero(flags := mask[(0,) * (mask.ndim - 1) + (...,)])) > most:
        return allow, None
    is_shared = math.prod(mask.shape) == m
    rows = to_numpy(xp.nonzero(flags if is_shared else xp.any(mask, axis=tuple(range(mask.ndim - 1))))[0])
    if len(rows) > most:
        return allow, None
    # Fused engines take no empty axis, so one barred row stands in for none.
    return allow._replace(mask=None if is_shared and len(rows) else mask), _at_least_one(rows)


def _by_group(
    driver: Driver, allow: Filter, kept: Array, counts: Sequence[int], alone: bool
) -> tuple[Filter, Selection]:
    """The filter with its groups in ascending order, and the selection of the rows in that order."""
    ones = (1,) * len(driver.lead)
    if allow.groups is None:
        rows = None if kept is None else np.reshape(kept, (*ones, -1))
        return allow, Selection(None, rows, _in_each(kept, counts))
    groups = [codes if (seen := readable_values(codes)) is None else seen for codes in allow.groups]
    (queries, corpus), xp = groups, namespace(groups[0])
    if math.prod(queries.shape[:-1]) > 1 or math.prod(corpus.shape[:-1]) > 1:
        queries, corpus = (xp.broadcast_to(codes, (*driver.lead, codes.shape[-1])) for codes in groups)
    elif xp is np and not alone and queries.size < corpus.size and not _ascends(corpus):
        # Rows of groups that no query asks for need not be sorted or gathered.
        asked = np.isin(corpus.reshape(-1) if kept is None else corpus.reshape(-1)[kept], queries)
        kept = _at_least_one(np.flatnonzero(asked) if kept is None else kept[asked], kept)
    parts, counts = counts if alone else [driver.extent.n], _in_each(kept, counts)
    left = _order(queries, parts)
    if kept is None:
        right = left if alone and allow.groups[0] is allow.groups[1] else _order(corpus, counts)
        # Rows that are searched among themselves in one order meet themselves on the diagonal.
        right = left if alone and xp is np and np.array_equal(left, right) else right
    else:
        kept = to_library(kept, xp, device_of(corpus))
        order = _order(taken(corpus, kept, -1), counts)
        right = xp.broadcast_to(kept, (*corpus.shape[:-1], len(kept))) if order is None else kept[order]

    def in_order(codes: Array, order: Array) -> Array:
        codes = codes if order is None else xp.take_along_axis(codes, order, axis=-1)
        return to_library(codes, driver.call.xp, driver.call.device)

    return allow._replace(groups=(in_order(queries, left), in_order(corpus, right))), Selection(
        left, right, counts
    )


def _order(codes: Array, counts: Sequence[int]) -> Array:
    """The stable order that sorts each of some consecutive parts, or None if they are known to be sorted."""
    xp, ends = namespace(codes), list(itertools.pairwise([0, *itertools.accumulate(counts)]))
    # Engines take the groups of one batch, and it is an order for each batch that has those cut apart.
    if xp is np and codes.size == codes.shape[-1] and all(_ascends(codes[..., a:b]) for a, b in ends):
        return None
    order = stable_order if xp is np else partial(xp.argsort, axis=-1, stable=True)
    parts = [order(codes[..., start:stop]) + start for start, stop in ends]
    return concatenated(xp, parts, -1)


def _ascends(codes: Array) -> bool:
    return bool((codes[..., 1:] >= codes[..., :-1]).all())


def _for_candidates(
    driver: Driver, allow: Filter, counts: Sequence[int], is_kept: bool
) -> tuple[Filter, Selection]:
    """If rows have to be encoded for this call, and most are nobody's candidate, only the others are."""
    candidates, call = allow.candidates, driver.call
    is_few = math.prod(candidates.shape) < driver.extent.m // 2
    if driver.bound.ready or is_kept or not is_few or (seen := readable_values(candidates)) is None:
        return allow, Selection()
    kept = _at_least_one(np.unique(seen[seen >= 0]))
    places = to_library(np.where(seen < 0, -1, np.searchsorted(kept, seen)), call.xp, call.device)
    groups = allow.groups and (allow.groups[0], taken(allow.groups[1], kept, -1))
    rows = np.reshape(kept, (*(1,) * len(driver.lead), -1))
    return allow._replace(candidates=places, groups=groups), Selection(None, rows, _in_each(kept, counts))


def _at_least_one(rows: Array, others: Array = None) -> Array:
    return rows if len(rows) else np.zeros(1, np.int64) if others is None else others[:1]


def _in_each(kept: Array, counts: Sequence[int]) -> tuple[int, ...]:
    """How many of the ascending `kept` rows lie in each segment."""
    if kept is None:
        return tuple(counts)
    return tuple(np.diff(np.searchsorted(kept, [0, *itertools.accumulate(counts)])).tolist())
