"""Choosing some columns of the rows, and giving results back under their names."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

from xpdist._base.arrays import Array, detached, to_numpy
from xpdist._base.options import flag
from xpdist._inputs.new_frames import Style
from xpdist._measures.gower.declarations import places_of
from xpdist._statistics.data import read_data

Columns: TypeAlias = Iterable[Hashable] | str | int | None
"""Names in a frame or positions in an array. None is all of them."""


class Chosen:
    """The `columns` of `x` that a call is about, as `data`, and the form in which it answers."""

    def __init__(self, x: Any, columns: Columns, as_frame: bool, name: str = "x") -> None:
        self.whole = whole = read_data(x, name)
        self.data = whole if columns is None else whole.only(places_of("columns", columns, *whole.layout))
        self.names = self.data.layout.names
        self.style = Style.of(x) if flag("as_frame", as_frame) else None

    def result(self, values: Array, labels: Any = None) -> Any:
        """Floats whose last axis is the columns. In pandas, `labels` name any rows of them."""
        if self.style is None:
            return self.data.result(values)
        return self.frame(self.data.xp.astype(values, self.data.dtype, copy=False), labels)

    def frame(self, values: Array, labels: Any = None) -> Any:
        assert self.style is not None
        matrix = to_numpy(detached(values))
        columns = matrix.reshape(math.prod(matrix.shape[:-1]), len(self.names)).T
        return self.style._replace(labels=labels).frame(self.names, columns)
