"""Remembering how recent calls on plain arrays were run.

Checking and binding take longer than a small call's arithmetic, and depend only on what is in the key.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from xpdist._arrays import Array, plain_arithmetic, signature
from xpdist._calls.call import Call, Run
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._measures.base import Measure, OwnValues
from xpdist._options import current_options

Replay = Callable[[Array, Array | None], Any]
"""The result of a call, from its two operands as the engine takes them."""

MOST_REMEMBERED = 256
_SIMPLE = frozenset((str, int, float, bool, type(None)))

REPLAYS: dict[Hashable, Replay] = {}


def key_of(call: Hashable, x: Any, y: Any, metric: Any, params: dict[str, Any]) -> Hashable:
    """All that decides how a call is run, or None if it takes more than these to tell."""
    if metric is not None and type(metric) is not str and not (isinstance(metric, Measure) and metric.sealed):
        return None
    # True equals 1, but only one of them is a number here.
    kinds = tuple(map(type, params.values())) if params else ()
    if kinds and not _SIMPLE.issuperset(kinds):
        return None
    first, second = signature(x), () if y is None else signature(y)
    if first is None or second is None:
        return None
    return call, first, second, metric, kinds, tuple(params.items()) if params else (), current_options()


def remember(
    key: Hashable,
    call: Call,
    run: Run,
    operands: Sequence[Rows],
    replay: Replay,
    table: dict[Hashable, Replay] = REPLAYS,
) -> None:
    """Keeps `replay` for calls with this key, if nothing that went into `run` can have changed by then."""
    binding, job = run.binding, run.job
    if key is None or not (call.is_repeatable and binding.lasting):
        return
    ready, measure = all(map(binding.is_ready, operands)), call.measure
    if not (isinstance(binding.encode, OwnValues) or (ready and binding.trusting)) or not all(
        isinstance(rows, ArrayRows) and run.step(rows) >= rows.count for rows in operands
    ):
        return
    names = operands[0].name, operands[-1].name

    def encoded(array: Array, name: str) -> Array:
        measure.check(rows := ArrayRows(array, name))
        return run.encode(rows, slice(0, rows.count))

    def guarded(x: Array, y: Array | None) -> Any:
        with plain_arithmetic(job.xp, job.device):
            if ready:
                return replay(x, y)
            return replay(encoded(x, names[0]), None if y is None else encoded(y, names[1]))

    if len(table) >= MOST_REMEMBERED:
        table.clear()
    table[key] = guarded
