"""Turning labels into columns of booleans."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xpdist._base.arrays import Array
from xpdist._base.capacity import check_fits
from xpdist._base.pickling import picklable
from xpdist._inputs.columns import Content, comparable
from xpdist._inputs.labels import NO_CODE, Vocabulary
from xpdist._statistics.data import Data, coded
from xpdist.prepare._transform import Fitted, column_transform


@picklable("prepare.one_hot")
@dataclass(frozen=True, eq=False)
class Indicators(Fitted):
    known: list[tuple[Content, Vocabulary]] = field(repr=False)

    @property
    def labels(self) -> list[tuple[Hashable, Any]]:
        """The column and the label that each column of the result stands for."""
        each = zip(self.layout.names, self.known, strict=True)
        return [(name, label) for name, (_, known) in each for label in known.labels.tolist()]

    def _names(self, given: list[Hashable]) -> list[list[Hashable]]:
        each = zip(given, self.known, strict=True)
        return [[f"{name}_{label}" for label in known.labels] for name, (_, known) in each]

    def _apply(self, data: Data) -> Array:
        xp, width = data.xp, sum(len(known) for _, known in self.known)
        advice = "Pass only columns with few labels, or discretize those that hold amounts first."
        check_fits(xp, data.device, 2 * data.count * width, f"A result with {width:,} columns", advice)
        result, places = np.zeros(data.count * width, bool), np.arange(data.count) * width
        for column, (content, known) in zip(data.columns, self.known, strict=True):
            if not column.is_blank() and not comparable(column.content, content):
                raise TypeError(
                    f"{data.title(column.name)} holds {column.content}, but the fitted data held {content}; "
                    "give the column one type throughout"
                )
            codes = column.per_row_codes(known.codes(column.pool))
            result[(places + codes)[codes != NO_CODE]] = True
            places += len(known)
        return data.here(result.reshape(data.count, width))


@column_transform
def one_hot(x: Data) -> Indicators:
    """A column of booleans for each label of each column, in sorted order or that of ordered categories.

    A missing value, or a label that was not fitted, is false in all. ``one_hot.fit`` has `labels`. In
    a frame the columns are named ``column_label``.

    Examples
    --------
    >>> xd.prepare.one_hot(["b", "a", None])
    array([[False,  True],
           [ True, False],
           [False, False]])
    """
    return Indicators(x.layout, [(column.content, Vocabulary(coded(column)[1])) for column in x.columns])
