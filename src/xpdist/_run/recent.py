"""Remembering how recent calls on plain arrays and Bits were run.

Checking and binding take longer than a small call's arithmetic, and depend only on what is in its key. Most
of that does not even depend on the numbers of rows, so a loop over groups of any sizes shares it too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from xpdist._base.arrays import Array, in_transform, is_array, plain_arithmetic
from xpdist._base.cache import keep
from xpdist._base.capacity import always_fits
from xpdist._base.options import limited
from xpdist._inputs.reading import recognise, with_row_axis
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._measures.base import OwnValues
from xpdist._run.call import Call, Run
from xpdist._run.keys import Key, Shape, family_of, shapes_in
from xpdist._run.segments import Segment

Replay = Callable[..., Any]
"""The result of a call, from its two operands, of which the second may be None, and any further arguments."""
Build = Callable[[Sequence[Shape], Sequence[Segment]], Replay | None]
"""The replay for encoded operands of some shapes, and an index's segments. None if there can be none."""


def all_pairs(shapes: Sequence[Shape]) -> int:
    return math.prod(shapes[0][:-1]) * math.prod(shapes[-1][:-1])


class Routine:
    """What was worked out for one call, and holds for like calls on other numbers of rows."""

    def __init__(
        self,
        call: Call,
        run: Run,
        operands: Sequence[Rows],
        build: Build,
        pairs: Callable[..., int],
        bare: bool,
    ) -> None:
        binding, self._measure, self._run = run.binding, call.measure, run
        self._options = call.options
        self._build, self._pairs, self._names = build, pairs, (operands[0].name, operands[-1].name)
        self._most_rows = [math.inf if binding.is_ready(rows) else run.step(rows) for rows in operands]
        self._ready = isinstance(binding.encode, OwnValues) and all(
            isinstance(rows, ArrayRows) and binding.is_ready(rows) for rows in operands
        )
        self._bare = bare and self._ready and run.engine.self_contained
        self._room = always_fits(run.job.xp, run.job.device)

    def suits(self, shapes: Sequence[Shape], segments: Sequence[Segment]) -> bool:
        """Whether such rows are few enough to raise no question of memory, and yet not none."""
        searched = [*shapes, (sum(segment.rows.count for segment in segments), 0)] if segments else shapes
        work = self._pairs(searched) * max(shapes[0][-1], 16)
        return work > 0 and work + 8 * sum(map(math.prod, shapes)) < self._room

    def replay(self, shapes: Sequence[Shape], segments: Sequence[Segment]) -> Replay | None:
        for shape, most in zip(shapes, self._most_rows, strict=True):
            if len(shape) > 1 and shape[-2] > most:
                return None
        if self._bare:
            return self._build(shapes, segments)
        xp, device, ready = self._run.job.xp, self._run.job.device, self._ready
        # Segments that are new are encoded here.
        with plain_arithmetic(xp, device):
            if (replay := self._build(shapes, segments)) is None:
                return None

        def guarded(x: Any, y: Any, *rest: Any) -> Any:
            with plain_arithmetic(xp, device):
                if not ready:
                    x, y = self._encoded(x, 0), None if y is None else self._encoded(y, 1)
                return replay(x, y, *rest)

        return guarded

    def _encoded(self, data: Any, side: int) -> Array:
        rows = with_row_axis(recognise(data, self._names[side]))
        self._measure.check(rows)
        with limited(self._options):
            return self._run.encode(rows, slice(0, rows.count))


class Recent(dict[Key | None, Replay | None]):
    """The replay for each key. Looking up one that has none gives None."""

    def __init__(self, segments: Sequence[Segment] = (), earlier: Recent | None = None) -> None:
        """An index has one for its `segments`, and shares with an `earlier` one if they are of one kind."""
        self.segments = segments
        self._routines: dict[Hashable, Routine] = {} if earlier is None else earlier._routines

    def __missing__(self, key: Key | None) -> Replay | None:
        if key is None or (routine := self._routines.get(family_of(key))) is None:
            return None
        shapes = shapes_in(key)
        return self._kept(key, routine, shapes) if routine.suits(shapes, self.segments) else None

    def remember(
        self,
        key: Key | None,
        call: Call,
        run: Run,
        operands: Sequence[Rows],
        build: Build,
        *,
        pairs: Callable[[Sequence[Shape]], int] = all_pairs,
        bare: bool = False,
    ) -> Replay | None:
        """The replay of this call, if nothing that went into `run` can have changed by the next like it.

        A `bare` one does no arithmetic besides the engine's.
        """
        binding = run.binding
        if key is None or not (call.is_repeatable and binding.general and binding.lasting):
            return None
        if not call.pairs * operands[0].width:
            return None
        # A tensor that is made inside a transform belongs to it.
        if in_transform() and any(map(is_array, binding.formula.parameters.values())):
            return None
        routine = Routine(call, run, operands, build, pairs, bare)
        keep(family_of(key), routine, self._routines)
        return self._kept(key, routine, shapes_in(key))

    def _kept(self, key: Key, routine: Routine, shapes: Sequence[Shape]) -> Replay | None:
        if (replay := routine.replay(shapes, self.segments)) is not None:
            keep(key, replay, self)
        return replay

    def clear(self) -> None:
        super().clear()
        self._routines.clear()


REPLAYS = Recent()
