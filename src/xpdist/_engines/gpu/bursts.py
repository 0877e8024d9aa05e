"""Searches in one piece, whose launches all follow from the shapes, and so can be replayed."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from xpdist._base.arrays import Array
from xpdist._engines.gpu import neighbours, pieces
from xpdist._engines.gpu.candidates import Screened
from xpdist._engines.gpu.queries import Queries
from xpdist._engines.gpu.replays import Recording, repeatable
from xpdist._engines.gpu.screens import Screen
from xpdist._engines.gpu.work import Work, batches_of
from xpdist._engines.pairs import Corpus

Found: TypeAlias = tuple[Array, Array]

# Bounds that leave too many candidates are computed again, so they must be brief: in pairs times features.
MOST_REPEATED = 2**37


def fits(screen: Screen, queries: Queries, rows: Array, corpus: Corpus | None, query_bytes: int) -> bool:
    whole = pieces.Steps(batches_of(queries.rows, rows), rows.shape[1], queries.count)
    steps = pieces.steps_for(screen, queries, rows, corpus is not None, query_bytes)
    if screen.bounds_only and math.prod(whole) * screen.work.d > MOST_REPEATED:
        return False
    return all(step >= size for step, size in zip(steps, whole, strict=True))


class Launched(NamedTuple):
    recording: Recording | None
    kept: list[Array]
    """What an index has prepared, whose addresses follow those of the results."""
    origin: int | None


def launch(
    screen: Screen,
    queries: Queries,
    rows: Array,
    corpus: Corpus | None,
    purpose: Hashable,
    results: Sequence[Array],
    finish: Callable[[Screened], None],
) -> Launched:
    """Screens the rows and has `finish` fill the `results`, or replays what did so for the same `purpose`."""
    work, (prepared, origin) = screen.work, pieces.kept(screen, rows, corpus) or (None, None)
    allow, kept = queries.allowed(work), _arrays_in(prepared)
    strides = [each if each is None or isinstance(each, int) else ... for each in allow]
    recording = repeatable(
        work,
        (purpose, type(screen), screen.group, *strides),
        (queries.rows, rows, *_arrays_in(allow), *results, *kept),
        lambda: finish(Screened.by(screen, queries, rows, prepared or screen.prepare(rows))),
    )
    pieces.release(work.gpu, work.stream, origin)
    return Launched(recording, kept, origin)


def nearest(
    screen: Screen, queries: Queries, rows: Array, k: int, corpus: Corpus | None
) -> tuple[Found | None, Replay | None]:
    """The neighbours, unless the search must go in steps, and perhaps a way to repeat it on other rows."""
    work, shape = screen.work, (batches_of(queries.rows, rows), queries.count, k)
    room = neighbours.room_to_claim(work, shape[0] * shape[1], k) if screen.bounds_only else None
    if room == 0 or not fits(screen, queries, rows, corpus, neighbours.query_bytes(screen, k)):
        return None, None
    out = work.empty(shape, work.job.dtype), work.empty(shape, "int64")
    used = [work.empty((1,), "int64")] if room else []

    def finish(screened: Screened) -> None:
        if room:
            neighbours.from_claims(screened, neighbours.winners_of(screened, k), out, used[0], room)
        else:
            neighbours.from_values(screened, k, out)

    launched = launch(screen, queries, rows, corpus, "nearest", (*out, *used), finish)
    replay = Replay(work, launched, shape[1:], room) if launched.recording else None
    if room and used[0].item() > room:
        return None, replay
    work.job.advance(shape[0] * shape[1] * rows.shape[1])
    return out, replay


def _arrays_in(value: Any) -> list[Array]:
    if isinstance(value, tuple):
        return [array for member in value for array in _arrays_in(member)]
    return [] if value is None or isinstance(value, int) else [value]


class Replay:
    """`nearest` for one batch, and arrays with the same shapes, strides and alignment as it had."""

    def __init__(self, work: Work, launched: Launched, shape: tuple[int, ...], room: int | None) -> None:
        (recording, kept, self._origin), gpu = launched, work.gpu
        assert recording is not None
        self._gpu, self._recording, self._room = gpu, recording, room
        self._fixed = (*kept, *work.parameters[: len(work.graph.feature_params)])
        self._allocators = [gpu.allocator(shape, work.job.dtype), gpu.allocator(shape, "int64")]
        self._allocators += [gpu.allocator((1,), "int64")] if room else []

    def __call__(self, arrays: tuple[Array, ...]) -> Found | None:
        """From the queries, the rows and the arrays of the filter. None if the search must go in steps."""
        gpu, made = self._gpu, [allocate() for allocate in self._allocators]
        stream = gpu.stream()
        if not self._recording.replay(stream, [*map(gpu.address, (*arrays, *made, *self._fixed))]):
            return None
        pieces.release(gpu, stream, self._origin)
        return None if self._room and made[2].item() > self._room else (made[0], made[1])
