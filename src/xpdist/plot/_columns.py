"""Pictures of how the values of a column are distributed."""

from __future__ import annotations

import math
import textwrap
from typing import Any

import numpy as np

from xpdist._base.hosting import hosted
from xpdist._base.spans import ceil_div
from xpdist._inputs.labels import HostArray
from xpdist._statistics.data import one_of
from xpdist.plot._canvas import Axes, axes_or_new, module, name_ticks
from xpdist.plot._points import Groups, cells_of, padded
from xpdist.plot._variables import Plotted, read_one, read_table

_MOST_BARS, _MOST_BINS, _MOST_MARKS = 30, 100, 2000


@hosted()
def box(x: Any, *, by: Any = None, scales: str = "auto", ax: Axes | None = None) -> Axes:
    """A box for each numeric column: its quartiles, whiskers within 1.5 IQR of them, and the outliers.

    With `by`, a label for each row or the name of a column of them, each label has a box of its own.
    `scales` is "shared" for one axis, or "own" for a panel a column; the panels are the ``child_axes`` of the
    result. By default they share, unless a column would then get less than a fifth of the axis.
    """
    scales = one_of("scales", scales, ("auto", "shared", "own"))
    variables, groups = read_table(x, by, most=100)
    variables = [own for own in variables if own.labels is None]
    variables = [own for own in variables if not own.dates] or variables
    if not variables:
        raise TypeError("x has no column of numbers; xd.plot.histogram counts labels")
    if len(variables) == 1 or scales == "shared" or (scales == "auto" and _alike(variables)):
        ax = axes_or_new(ax)
        _draw_boxes(ax, variables, groups, side_by_side=len(variables) > 1 or not groups.labels)
        if len(variables) > 1:
            groups.legend(ax)
        return ax
    down = ceil_div(len(variables), max(6, math.isqrt(len(variables))))
    across = ceil_div(len(variables), down)
    ax = axes_or_new(ax, (max(1.6 * across + 1.2 * bool(groups.labels), 4.8), 1.6 + 2 * down))
    ax.set(xticks=[], yticks=[], frame_on=False)
    for place, own in enumerate(variables):
        row, column = divmod(place, across)
        bottom, height = 1 - (row + 0.86) / down, 0.82 / down
        panel = ax.inset_axes(((column + 0.42) / across, bottom, 0.56 / across, height))
        _draw_boxes(panel, [own], groups, side_by_side=True)
        name = textwrap.fill(own.name.replace(r"\$", "$"), 20)
        panel.set_xticks([0], [name], rotation=0, ha="center", size="small", parse_math=False)
        panel.tick_params("y", labelsize="small")
        panel.spines[["top", "right"]].set_visible(False)
    groups.legend(ax)
    return ax


def _alike(variables: list[Plotted]) -> bool:
    """Whether each column that varies would fill at least a fifth of one axis."""
    ends = [(values.min(), values.max()) for own in variables if len(values := own.present())]
    whole = np.ptp(ends) if ends else 0
    return all(low == high or 5 * (high - low) >= whole for low, high in ends)


def _draw_boxes(ax: Axes, variables: list[Plotted], groups: Groups, side_by_side: bool) -> None:
    count = len(groups.colours)
    width = 0.7 / count if side_by_side else 0.6
    for code, colour in enumerate(groups.colours):
        style: dict[str, Any] = {"patch_artist": True, "boxprops": {"facecolor": (*colour, 0.5)}}
        style["medianprops"] = {"color": "black", "linewidth": 1.5}
        style["flierprops"] = {"markersize": 4, "markeredgecolor": colour}
        for place, own in enumerate(variables):
            if len(values := own.values[(groups.codes == code) & (own.values == own.values)]):
                (stats,) = module("matplotlib.cbook").boxplot_stats(np.sort(values), whis=1.5)
                stats["fliers"] = stats["fliers"][_visible(stats["fliers"])]
                position = place + (code - (count - 1) / 2) * width if side_by_side else code
                ax.bxp([stats], [position], widths=0.85 * width, manage_ticks=False, **style)
    names = [own.name for own in variables] if side_by_side else groups.labels
    ax.set_xlim(-0.6, len(names) - 0.4)
    name_ticks(ax.xaxis, names, most=100)
    if side_by_side:
        variables[0]._replace(name="").label_axis(ax.yaxis)
    else:
        variables[0].label_axis(ax.yaxis)
        ax.set_xlabel(groups.title)


def _visible(*ascending: HostArray) -> HostArray:
    """The positions of enough points of a rising curve that leaving out the others would not show."""
    count = len(ascending[0])
    if count <= _MOST_MARKS:
        return np.arange(count)
    cells = sum(cells_of(own, (own[0], own[-1]), _MOST_MARKS) for own in ascending if own[0] < own[-1])
    return np.unique(np.r_[0, np.flatnonzero(np.diff(cells + np.zeros(count))) + 1, count - 1])


@hosted()
def histogram(x: Any, *, bins: Any = None, by: Any = None, ax: Axes | None = None) -> Axes:
    """How many values of one column fall in each bin or, for labels, how often each occurs.

    `bins` is as for ``np.histogram``. If they differ in width, a bar's area is its count. Labels with no
    order come most frequent first, and only the first 30. `by` counts each group apart, in the same bins:
    it is a label for each row, or the name of the other of two columns.
    """
    (own,), groups = ([read_one(x, "x")], None) if by is None else read_table(x, by, most=1)
    ax = axes_or_new(ax)
    ax.set_ylabel(heights := draw_histogram(ax, own, bins, groups=groups))
    ax.locator_params(axis="y", integer=heights == "count", steps=[1, 2, 5, 10])
    if groups:
        groups.legend(ax)
    return ax


def draw_histogram(
    ax: Axes,
    own: Plotted,
    bins: Any = None,
    by_frequency: bool = True,
    colour: Any = None,
    groups: Groups | None = None,
) -> str:
    """Returns what the heights of the bars measure."""
    values = own.present()
    members = own.values == own.values
    parts = (
        [own.values[members & (groups.codes == code)] for code in range(len(groups.colours))]
        if groups
        else []
    )
    if own.labels is None:
        bins = read_one(bins, "bins").values if own.dates and np.ndim(bins) else bins
        counts, edges = np.histogram(values, _edges(values) if bins is None else bins)
        widths = np.diff(edges)
        if not (np.isfinite(widths) & (widths > 0)).all():
            raise ValueError(f"bins has the edges {edges}, but to be drawn they must be finite and distinct")
        # Edges that were chosen by a rule differ only by rounding.
        even = not np.ndim(bins) or np.ptp(widths) <= 1e-3 * widths[0]
        unit, outline = 1 if even else widths, {"edgecolor": "white", "linewidth": 0.5 * (len(counts) <= 50)}
        if groups:
            _overlay(ax, [np.histogram(part, edges)[0] / unit for part in parts], edges, groups)
        else:
            ax.bar(edges[:-1], counts / unit, widths, align="edge", color=colour, **outline)
        own.label_axis(ax.xaxis)
        return "count" if even else "count per day" if own.dates else "count per unit"
    counts = np.bincount(values.astype(np.int64), minlength=len(own.labels))
    parts = [np.bincount(part.astype(np.int64), minlength=len(own.labels)) for part in parts]
    if by_frequency and not own.ordered:
        order = np.argsort(-counts, kind="stable")[:_MOST_BARS]
        rest = f" (the {len(order)} commonest of {len(counts):,} labels)" * (len(order) < len(counts))
        counts, own = counts[order], own._replace(name=(own.name + rest).strip(), labels=own.labels[order])
        parts = [part[order] for part in parts]
    if groups and len(counts) > _MOST_BARS:
        _overlay(ax, parts, np.arange(len(counts) + 1) - 0.5, groups)
    elif groups:
        for code, part in enumerate(parts):
            starts = np.arange(len(part)) - 0.4 + 0.8 * code / len(parts)
            ax.bar(starts, part, 0.8 / len(parts), align="edge", color=groups.colours[code])
    elif len(counts) > _MOST_BINS:
        ax.stairs(counts, np.arange(len(counts) + 1) - 0.5, fill=True, color=colour)
    else:
        ax.bar(range(len(counts)), counts, color=colour)
    own.label_axis(ax.xaxis)
    return "count"


def _overlay(ax: Axes, heights: list[HostArray], edges: HostArray, groups: Groups) -> None:
    """Outlines with a faint fill, so that no group hides another."""
    for own, colour in zip(heights, groups.colours, strict=True):
        ax.stairs(own, edges, fill=True, facecolor=(*colour, 0.2), edgecolor=colour, linewidth=1.5)


def _edges(values: HostArray) -> Any:
    """Edges by NumPy's "auto" rule, but never too many to see, and with as many whole numbers in each bin."""
    if not len(values):
        return 1
    low, first, third, high = np.quantile(np.sort(values), [0, 0.25, 0.75, 1])
    count = np.log2(len(values)) + 1
    if first < third:
        count = max(count, (high - low) / (2 * (third - first)) * len(values) ** (1 / 3))
    count = int(min(np.ceil(count), _MOST_BINS))
    if max(-low, high) < 2**50 and (values == np.floor(values)).all():
        width = 1 if high - low < 20 else np.ceil((high - low + 1) / count)
        return low - 0.5 + width * np.arange((high - low) // width + 2)
    return np.unique(np.linspace(low, high, count + 1)) if low < high else padded(values)


def _shares(count: int) -> HostArray:
    return (np.arange(count) + 0.5) / max(count, 1)


def _marks(ax: Axes, x: HostArray, y: HostArray) -> None:
    kept = _visible(x, y)
    ax.plot(x[kept], y[kept], "o", markersize=4 if len(x) < 200 else 2.5, markeredgewidth=0)


def quantile(x: Any, *, ax: Axes | None = None) -> Axes:
    """The sorted values of one column against (i - 0.5) / n, with the quartiles marked."""
    own = read_one(x, "x", amounts=True)
    ax, values = axes_or_new(ax), np.sort(own.present())
    _marks(ax, _shares(len(values)), values)
    ax.set(xlabel="share of the values", xlim=(-0.02, 1.02))
    ax.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", "0.25\nQ1", "0.5\nmedian", "0.75\nQ3", "1"])
    ax.grid(visible=True, alpha=0.4)
    own.label_axis(ax.yaxis)
    return ax


def qq(x: Any, y: Any = None, *, ax: Axes | None = None) -> Axes:
    """The quantiles of column `y` against those of `x`, with the line on which the two would be equal.

    With no `y`, those of `x` against a normal distribution's, with the line through the quartiles.
    """
    own = read_one(x, "x", amounts=True)
    other = None if y is None else read_one(y, "y", amounts=True)
    ax, values = axes_or_new(ax), np.sort(own.present())
    line = {"color": "grey", "linewidth": 1, "linestyle": "--", "zorder": 1}
    if other is None:
        normal = module("scipy.special").ndtri
        _marks(ax, normal(_shares(len(values))), values)
        if len(values):
            first, third = np.quantile(values, [0.25, 0.75])
            ax.axline((normal(0.25), first), (normal(0.75), third), **line)
        ax.set_xlabel("normal quantiles")
        own.label_axis(ax.yaxis)
        return ax
    others = np.sort(other.present())
    if len(shares := _shares(min(len(values), len(others)))):
        across, up = (np.interp(shares, _shares(len(side)), side) for side in (values, others))
        _marks(ax, across, up)
        ax.axline((across[0], across[0]), slope=1, **line)
    # Two samples of one column would otherwise give both axes the same name.
    for side, default, axis in ((own, "x", ax.xaxis), (other, "y", ax.yaxis)):
        name = side.name if own.name != other.name else f"{side.name} in {default}" if side.name else default
        side._replace(name=name or default).label_axis(axis)
    return ax
