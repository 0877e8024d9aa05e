"""Reducing large groups one by one, each as a whole corpus would be, and the groups between them together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from xpdist._base.spans import length
from xpdist._engines.job import Job
from xpdist._engines.pairs import Pairs
from xpdist._engines.reductions.base import Block, Reduction, Whole


def reduced_apart(
    run: Callable[[Pairs, Reduction], Any],
    job: Job,
    pairs: Pairs,
    reduction: Reduction,
    large: Sequence[Sequence[int]],
    mapped: Callable[..., Iterable[Any]] = map,
) -> Any:
    """There is one batch. `large` has where each such group's queries, and then its rows, start and stop."""

    def reduced(part: tuple[Block, bool]) -> tuple[Block, Any]:
        block, is_one_group = part
        some = block.of(pairs)
        if is_one_group:
            same = pairs.x is pairs.y and block.queries == block.rows
            some = Pairs("all", some.x, some.x if same else some.y, some.allow._replace(groups=None))
        else:
            some = some._replace(corpus=pairs.corpus)
        return block, run(some, reduction.for_block(block))

    _, n, m = pairs.extent
    return reduction.merge(Whole(job, "all", pairs.extent), mapped(reduced, _parts(large, n, m)))


def _parts(large: Sequence[Sequence[int]], n: int, m: int) -> Iterator[tuple[Block, bool]]:
    """Blocks that cover the queries in order, and whether each is one of the large groups."""
    batch, done = slice(0, 1), 0
    for top, bottom, left, right in [*large, [n, n, 0, 0]]:
        if done < top:
            yield Block(batch, slice(done, top), slice(0, m)), False
        if length(queries := slice(top, bottom)):
            yield Block(batch, queries, slice(left, right)), True
        done = bottom
