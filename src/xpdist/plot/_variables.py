"""Columns as positions along an axis."""

from __future__ import annotations

import datetime as dt
from typing import Any, NamedTuple

import numpy as np

from xpdist._inputs.columns import Column
from xpdist._inputs.kinds import dated, kind_of
from xpdist._inputs.labels import HostArray
from xpdist._statistics.data import Data, coded, holds_long_integers, read_data, read_labels
from xpdist.plot._canvas import module, name_ticks, plain
from xpdist.plot._points import Groups, padded, read_groups

_MICROSECONDS = {"d": 86400e6, "h": 3600e6, "min": 60e6, "s": 1e6}


class Plotted(NamedTuple):
    name: str
    values: HostArray
    """Positions in float64, with NaN for what cannot be drawn."""
    labels: HostArray | None = None
    """The labels whose codes the values are, or None if they are amounts."""
    ordered: bool = True
    dates: bool = False

    def present(self) -> HostArray:
        return self.values[self.values == self.values]

    def limits(self) -> tuple[float, float]:
        return padded(self.values) if self.labels is None else (-0.6, max(len(self.labels), 1) - 0.4)

    def label_axis(self, axis: Any, most: int = 30) -> None:
        axis.set_label_text(self.name)
        if self.labels is not None:
            name_ticks(axis, self.labels, most, lambda label: plain(label, 20))
        elif self.dates:
            dates = module("matplotlib.dates")
            # The margin beyond a date such as 9999-12-31 is one that Matplotlib cannot name.
            ends, limits = dates.date2num([dt.date.min, dt.date.max]), axis.get_view_interval()
            if limits[0] < ends[0] or limits[1] > ends[1]:
                axis.axes.set(**{f"{axis.axis_name}lim": np.clip(limits, *ends)})
            locator = dates.AutoDateLocator(minticks=2, maxticks=max(min(most, 8), 5))
            axis.set_major_locator(locator)
            axis.set_major_formatter(dates.ConciseDateFormatter(locator))

    def jittered(self, seed: int) -> HostArray:
        """The values, with those of labels scattered a little so that equal rows do not hide each other."""
        if self.labels is None:
            return self.values
        return self.values + np.random.default_rng(seed).uniform(-0.2, 0.2, len(self.values))


def variable(column: Column, name: str) -> Plotted:
    column = dated(column)
    if (kind := kind_of(column)) != "numeric":
        codes, labels = coded(column)
        return Plotted(name, np.where(codes < 0, np.nan, codes), labels, ordered=kind == "ordinal")
    values = np.ascontiguousarray(column.floats())
    if column.content.startswith("dates"):
        start = module("matplotlib.dates").date2num(np.datetime64(0, "us"))
        zone = " (UTC)" * (column.content != "dates")
        return Plotted(name + zone, start + values / _MICROSECONDS["d"], dates=True)
    if column.content == "numbers":
        if holds_long_integers(column):
            low, high = column.bounds()
            # Rounding shows once it moves a value by a thousandth of the axis.
            if 0 < high - low < max(-low, high) * 2.0**-43:
                raise ValueError(
                    f"{name or 'x'} holds integers from {low} to {high}, which the floats of an axis "
                    f"cannot tell apart; subtract {low} first"
                )
        return Plotted(name, np.where(np.isinf(values), np.nan, values))
    longest = np.fmax.reduce(abs(values), initial=0)
    unit = next((unit for unit, size in _MICROSECONDS.items() if longest >= 3 * size), "s")
    return Plotted(f"{name} ({unit})", values / _MICROSECONDS[unit])


def _title(data: Data, column: Column) -> str:
    if data.vector:
        return "" if column.name in (0, "") else plain(column.name)
    return plain(column.name) if data.layout.named else f"column {column.name}"


def read_one(x: Any, name: str, amounts: bool = False) -> Plotted:
    data = read_data(x, name)
    if data.width != 1:
        raise ValueError(
            f"{name} must be one column, not {data.width}; pick one, as in {name}['age'] or {name}[:, 0]"
        )
    found = variable(data.columns[0], _title(data, data.columns[0]))
    if amounts and not found.ordered and not data.columns[0].is_blank():
        raise TypeError(f"{name} holds labels that have no order; xd.plot.histogram counts them")
    return found


def row_names(labels: Any, count: int, table: Any = None) -> list[str]:
    """The `labels` as text, or else the numbers of the rows."""
    if labels is None:
        return [str(place) for place in range(count)]
    codes, known = coded(read_labels(labels, "labels", table, count))
    return ["" if code < 0 else plain(known[code], 20) for code in codes]


def read_table(x: Any, by: Any, most: int, besides: Any = None) -> tuple[list[Plotted], Groups]:
    """The columns of `x`, other than those that `by` and `besides` name."""
    data = read_data(x)
    groups = read_groups(by, data, data.count)
    return [variable(own, _title(data, own)) for own in drawn_columns(data, most, by, besides)], groups


def drawn_columns(data: Data, most: int, *arguments: Any) -> list[Column]:
    """The columns that none of the `arguments` names."""
    named = [argument for argument in arguments if isinstance(argument, str | int)]
    columns = [column for column in data.columns if column.name not in named]
    if not 0 < len(columns) <= most:
        raise ValueError(
            f"x has {len(columns)} columns to draw, but this plot shows from 1 to {most}; "
            "pick some, or reduce them with xd.prepare.pca"
        )
    return columns
