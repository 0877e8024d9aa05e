"""Small groups of about one size as the batches of one call, so that their tiles hold few barred pairs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import Array, to_library, to_numpy
from xpdist._base.spans import spans
from xpdist._engines.job import Job
from xpdist._engines.pairs import Filter


class Side(NamedTuple):
    """The queries or the corpus rows of some groups. Both arrays are (groups, longest)."""

    numbers: Array
    """A shorter group repeats its last row."""
    is_own: Array
    """False for those repeats."""


class Stack(NamedTuple):
    queries: Side
    rows: Side

    def filter(self, allow: Filter) -> Filter:
        """The filter of the stack, from that of the one batch which its groups are taken from."""
        queries, rows = self.queries.numbers, self.rows.numbers
        left, right = queries[:, :, None], rows[:, None, :]
        mask = self.queries.is_own[:, :, None] & self.rows.is_own[:, None, :]
        if allow.mask is not None:
            mask &= allow.mask[0][left % allow.mask.shape[1], right % allow.mask.shape[2]]
        if allow.diagonal is not None:
            mask &= left + allow.diagonal != right
        return Filter(mask, allow.labels and (allow.labels[0][0][queries], allow.labels[1][0][rows]))


def stacks(job: Job, allow: Filter, most_pairs: int, row_bytes: int) -> Iterator[Stack] | None:
    """All groups that have pairs, or None if stacks would hold over `most_pairs` or one group is too large.

    A stack fits in a quarter of the job's memory, if each of its queries and rows takes `row_bytes`.
    """
    starts, stops = map(to_numpy, allow.spans())
    # The queries of a group share their span, and two groups share one only if it is empty.
    tops = np.flatnonzero(np.diff(starts, prepend=-1) | np.diff(stops, prepend=-1))
    firsts = np.stack([tops, starts[tops]])
    sizes = np.stack([np.diff(tops, append=len(starts)), stops[tops] - starts[tops]])
    firsts, sizes = (each[:, sizes[1] > 0] for each in (firsts, sizes))
    # Groups are stacked if their sides round up to the same powers of two.
    kinds = np.frexp(sizes - 1)[1].T @ [64, 1]
    alike = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
    shapes = [sizes[:, groups].max(axis=1).tolist() for groups in alike]
    steps = [job.max_memory // 4 // ((n + m) * row_bytes + 2 * n * m) for n, m in shapes]
    if 0 in steps or sum(len(each) * n * m for each, (n, m) in zip(alike, shapes, strict=True)) > most_pairs:
        return None
    return (
        Stack(*(_side(job, firsts[side, groups[some]], sizes[side, groups[some]]) for side in (0, 1)))
        for groups, step in zip(alike, steps, strict=True)
        for some in spans(len(groups), step)
    )


def _side(job: Job, firsts: Array, sizes: Array) -> Side:
    places, lasts = np.arange(sizes.max()), sizes[:, None] - 1
    arrays = firsts[:, None] + np.minimum(places, lasts), places <= lasts
    return Side(*(to_library(each, job.xp, job.device) for each in arrays))
