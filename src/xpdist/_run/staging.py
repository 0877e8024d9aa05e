"""Sending blocks of host rows to the device that computes them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from xpdist._base.arrays import Array, free_memory, to_library
from xpdist._base.transfer import uploads
from xpdist._engines.job import Job
from xpdist._engines.pairs import Corpus, Pairs
from xpdist._engines.reductions.base import Block
from xpdist._run.bound import BoundMeasure


class Staged(NamedTuple):
    """A block whose rows are encoded, with the measure that is bound to them."""

    block: Block
    bound: BoundMeasure
    pairs: Pairs


def sent(job: Job, blocks: Iterator[Staged]) -> Iterator[Staged]:
    """The blocks on the job's device. The next one's corpus rows are copied while the caller works."""

    def send(array: Array) -> Array:
        return to_library(array, job.xp, job.device)

    def corpus_rows() -> Iterator[Array]:
        for each in blocks:
            waiting.append(each)
            yield each.pairs.y

    waiting, queries, x = deque[Staged](), None, None
    for y in uploads(corpus_rows(), job.xp, job.device):
        block, bound, pairs = waiting.popleft()
        if pairs.x is not queries:
            queries, x = pairs.x, send(pairs.x)
        numbers = pairs.numbers and (send(pairs.numbers[0]), send(pairs.numbers[1]))
        yield Staged(block, bound, Pairs(pairs.kind, x, y, pairs.allow.map(send), numbers, pairs.corpus))


def resident_copy(job: Job, corpus: Corpus) -> Corpus | None:
    """A copy of the corpus that stays on the job's device, or None if there is no room for one."""

    def copy() -> Corpus | None:
        # What the engine derives from the rows takes about as much again.
        fits = 3 * corpus.rows.nbytes < free_memory(job.xp, job.device)
        return Corpus(to_library(corpus.rows, job.xp, job.device)) if fits else None

    return corpus.derived((job.xp, str(job.device)), copy)
