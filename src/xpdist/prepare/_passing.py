"""Putting transformed columns back among those that pass through."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from xpdist._base.arrays import Array, detached, to_numpy
from xpdist._inputs.columns import NUMBERS, Column
from xpdist._inputs.labels import HostArray
from xpdist._inputs.new_frames import Style, column_values, own_frame
from xpdist._inputs.tables import side_by_side
from xpdist._statistics.data import Data, Layout, holds_long_integers


def matched(data: Data, fitted: Layout, needed: Sequence[int]) -> tuple[list[int], list[int]]:
    """Where `data` has the `needed` ones of the `fitted` columns, and all of its own in the fitted order.

    Frames are matched by name, and may differ in the other columns, of which new ones come last.
    """
    if not (fitted.named and data.layout.named):
        return list(needed), list(range(data.arranged_as(fitted).width))
    places = {name: place for place, name in enumerate(data.layout.names)}
    if lacking := [name for place in needed if (name := fitted.names[place]) not in places]:
        raise ValueError(
            f"column {lacking[0]!r} is in the fitted data but not in {data.name}; columns are matched by name"
        )
    order = [places[name] for name in dict.fromkeys((*fitted.names, *places)) if name in places]
    return [places[fitted.names[place]] for place in needed], order


def assembled(
    x: Any,
    data: Data,
    given: Sequence[Hashable],
    order: Sequence[int],
    result: Array,
    made: Mapping[int, Sequence[Hashable]],
    as_frame: bool,
) -> Any:
    """The columns of `x`, in `order`, with columns of `result` in place of some.

    `x` was read as `data`, and its columns have the names `given`. `made` maps each that is replaced to
    the names of the columns that replace it, in the order of `result`.
    """
    # The columns of the result are counted after those of the data.
    count, names, spans = data.width, list(given), {}
    for place, own in made.items():
        spans[place], count = range(count, count + len(own)), count + len(own)
        names += own
    sources = [source for place in order for source in spans.get(place, (place,))]
    passed = [source for source in sources if source < data.width]
    if not as_frame and data.is_numeric_array:
        _refuse_rounding(data, passed)
        with data.arithmetic():
            both = data.xp.concat([data.floats, data.xp.astype(result, data.dtype, copy=False)], axis=1)
            return data.xp.take(both, data.here(np.array(sources, np.int64)), axis=1)
    new = to_numpy(detached(result)).T
    if not as_frame:
        columns = dict(zip(passed, data.only(passed).columns, strict=True))
        return as_array(
            [columns[own] if own in columns else new[own - data.width] for own in sources], data.count
        )
    style, names = Style.of(x), [names[source] for source in sources]
    if sources == list(range(data.width, count)):
        return style.frame(names, new)
    kept = given_columns(x, data, passed)
    return style.frame(names, [kept[own] if own in kept else new[own - data.width] for own in sources])


def given_columns(x: Any, data: Data, places: Sequence[int]) -> dict[int, Any]:
    """Some columns of `x` as `Style.frame` takes them. Those of a frame are its own, with their types."""
    if (frame := own_frame(x)) is None or frame.shape[1] != data.width:
        return dict(zip(places, data.only(places).columns, strict=True))
    held = frame.columns
    return {place: frame.get_column(held[place]) for place in places}


def _refuse_rounding(data: Data, passed: Sequence[int]) -> None:
    if data.xp.isdtype(data.numbers.dtype, "integral"):
        for place, column in zip(passed, data.only(passed).columns, strict=True):
            if holds_long_integers(column):
                raise ValueError(
                    f"{data.title(place)} holds integers that the floats of the result would round; "
                    "pass as_frame=True, or leave the column out"
                )


def as_array(columns: Sequence[Column | HostArray], count: int) -> HostArray:
    """Floats if they hold every column exactly, and else objects."""
    given = [own for own in columns if isinstance(own, Column)]
    if nested := [own.name for own in given if own.content == "nested values"]:
        raise TypeError(f"column {nested[0]!r} of x holds lists or records; pass as_frame=True, or drop it")
    if all(own.content in (*NUMBERS, "nothing") and not holds_long_integers(own) for own in given):
        return side_by_side(
            [own.floats() if isinstance(own, Column) else own for own in columns], count, "float64"
        )
    result = np.empty((count, len(columns)), object)
    for place, own in enumerate(columns):
        values = column_values(own) if isinstance(own, Column) else own
        # NumPy would turn nanoseconds into integers.
        result[:, place] = list(values) if values.dtype.kind in "mM" else values
    return result
