"""Cutting a search into pieces that fit in the scratch, and keeping what is prepared for an index."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from xpdist._base.arrays import Array, free_memory
from xpdist._base.spans import ceil_div, spans
from xpdist._engines.gpu.candidates import BYTES_A_CANDIDATE, Screened
from xpdist._engines.gpu.devices import Gpu
from xpdist._engines.gpu.queries import Queries
from xpdist._engines.gpu.screens import PADDING, PairScreen, Screen
from xpdist._engines.gpu.work import Work
from xpdist._engines.pairs import Corpus

# Shares of the scratch. The rest is for candidates.
CORPUS_SHARE, KEY_SHARE = 0.55, 0.3
# A launch stays within the limit of a grid.
MOST_KEYS = 2**30


class Steps(NamedTuple):
    """The size of a piece. It has several batches only if it has all their queries and rows."""

    batches: int
    rows: int
    queries: int


def candidate_room(work: Work) -> int:
    return max(int(work.job.max_memory * (1 - CORPUS_SHARE - KEY_SHARE)) // BYTES_A_CANDIDATE, 1)


def steps_for(screen: Screen, queries: Queries, rows: Array, is_kept: bool, query_bytes: int) -> Steps:
    """`query_bytes` is the scratch for a query besides its keys. A corpus that `is_kept` takes none."""
    room, n, m = screen.work.job.max_memory, queries.count, rows.shape[1]
    # Selecting among keys holds up to a quarter as many again, each with an index.
    key_bytes, key_room = screen.key_bytes + 5, int(room * KEY_SHARE)
    prepared = 0 if is_kept else screen.row_bytes
    corpus_rows = int(room * CORPUS_SHARE) // prepared - 2 * PADDING if prepared else m
    step = max(min(m, corpus_rows, key_room // key_bytes * screen.group), 1)
    groups = ceil_div(step, screen.group)
    each = groups * key_bytes + screen.row_bytes + query_bytes
    together = max(min(key_room // each, MOST_KEYS // groups), 1)
    if step < m or together < n:
        # Whole tiles of queries waste nothing.
        return Steps(1, step, together // 128 * 128 or together)
    padded = (m + 2 * PADDING) * prepared + PADDING * screen.row_bytes
    return Steps(max(min(together // n, int(room * CORPUS_SHARE) // max(padded, 1)), 1), m, n)


def has_room(screen: Screen) -> bool:
    """Whether the scratch holds enough prepared rows for a tile kernel."""
    return 4 * PADDING * screen.row_bytes <= screen.work.job.max_memory * CORPUS_SHARE


def keeper(screen: Screen, rows: Array, corpus: Corpus | None) -> Corpus | None:
    """The corpus, unless what the screen prepares would take over half of the memory that is free."""
    job, size = screen.work.job, rows.shape[0] * rows.shape[1] * screen.row_bytes

    def fits() -> bool:
        return size <= job.max_memory // 2 or 2 * size <= free_memory(job.xp, job.device)

    return corpus if corpus is not None and corpus.derived(("gpu fits", type(screen)), fits) else None


def kept(screen: Screen, rows: Array, corpus: Corpus | None) -> tuple[Any, int] | None:
    """What the `corpus` of these rows keeps for the screen, if anything, and the stream that made it."""
    work = screen.work

    def prepare() -> tuple[Any, int]:
        prepared = screen.prepare(rows)
        # Later searches may run on other streams.
        work.gpu.wait(work.stream)
        return prepared, work.stream

    if corpus is None or isinstance(screen, PairScreen):
        return None
    return corpus.derived(("gpu", type(screen)), prepare)


def release(gpu: Gpu, stream: int, origin: int | None) -> None:
    """Once an index is dropped, its memory is reused in the order of the stream that was its `origin`."""
    if origin is not None and origin != stream:
        gpu.wait(stream)


def screened_blocks(
    screen: Screen, queries: Queries, rows: Array, step: int, corpus: Corpus | None
) -> Iterator[tuple[slice, Screened]]:
    """The keys of `step` queries at a time. If `rows` are those of a `corpus`, it keeps them prepared."""
    prepared, origin = kept(screen, rows, corpus) or (screen.prepare(rows), None)
    for some in spans(queries.count, step):
        yield some, Screened.by(screen, queries.window(some), rows, prepared)
    release(screen.work.gpu, screen.work.stream, origin)
