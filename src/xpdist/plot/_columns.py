"""Pictures of how the values of a column are distributed."""

from __future__ import annotations

from typing import Any

import numpy as np

from xpdist._inputs.labels import HostArray
from xpdist.plot._canvas import Axes, axes_or_new, module, name_ticks
from xpdist.plot._points import cells_of, padded
from xpdist.plot._variables import Plotted, read_one, read_table

_MOST_BARS, _MOST_BINS, _MOST_MARKS = 30, 100, 2000


def box(x: Any, *, by: Any = None, ax: Axes | None = None) -> Axes:
    """A box for each numeric column: its quartiles, whiskers within 1.5 IQR of them, and the outliers.

    With `by`, a label for each row or the name of a column of them, each label has a box of its own.
    """
    variables, groups = read_table(x, by, most=100)
    variables = [own for own in variables if own.labels is None]
    variables = [own for own in variables if not own.dates] or variables
    if not variables:
        raise TypeError("x has no column of numbers; xd.plot.histogram counts labels")
    ax, count = axes_or_new(ax), len(groups.colours)
    side_by_side = len(variables) > 1 or not groups.labels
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
        groups.legend(ax)
    else:
        variables[0].label_axis(ax.yaxis)
        ax.set_xlabel(groups.title)
    return ax


def _visible(*ascending: HostArray) -> HostArray:
    """The positions of enough points of a rising curve that leaving out the others would not show."""
    count = len(ascending[0])
    if count <= _MOST_MARKS:
        return np.arange(count)
    cells = sum(cells_of(own, (own[0], own[-1]), _MOST_MARKS) for own in ascending if own[0] < own[-1])
    return np.unique(np.r_[0, np.flatnonzero(np.diff(cells + np.zeros(count))) + 1, count - 1])


def histogram(x: Any, *, bins: Any = None, ax: Axes | None = None) -> Axes:
    """How many values of one column fall in each bin or, for labels, how often each occurs.

    `bins` is as for ``np.histogram``. If they differ in width, a bar's area is its count. Labels with no
    order come most frequent first, and only the first 30.
    """
    own = read_one(x, "x")
    ax = axes_or_new(ax)
    ax.set_ylabel(heights := draw_histogram(ax, own, bins))
    ax.locator_params(axis="y", integer=heights == "count", steps=[1, 2, 5, 10])
    return ax


def draw_histogram(
    ax: Axes, own: Plotted, bins: Any = None, by_frequency: bool = True, colour: Any = None
) -> str:
    """Returns what the heights of the bars measure."""
    values = own.present()
    if own.labels is None:
        bins = read_one(bins, "bins").values if own.dates and np.ndim(bins) else bins
        counts, edges = np.histogram(values, _edges(values) if bins is None else bins)
        widths = np.diff(edges)
        if not (np.isfinite(widths) & (widths > 0)).all():
            raise ValueError(f"bins has the edges {edges}, but to be drawn they must be finite and distinct")
        # Edges that were chosen by a rule differ only by rounding.
        even = not np.ndim(bins) or np.ptp(widths) <= 1e-3 * widths[0]
        outline = {"edgecolor": "white", "linewidth": 0.5 * (len(counts) <= 50)}
        ax.bar(edges[:-1], counts if even else counts / widths, widths, align="edge", color=colour, **outline)
        own.label_axis(ax.xaxis)
        return "count" if even else "count per day" if own.dates else "count per unit"
    counts = np.bincount(values.astype(np.int64), minlength=len(own.labels))
    if by_frequency and not own.ordered:
        order = np.argsort(-counts, kind="stable")[:_MOST_BARS]
        rest = f" (the {len(order)} commonest of {len(counts):,} labels)" * (len(order) < len(counts))
        counts, own = counts[order], own._replace(name=(own.name + rest).strip(), labels=own.labels[order])
    if len(counts) > _MOST_BINS:
        ax.stairs(counts, np.arange(len(counts) + 1) - 0.5, fill=True, color=colour)
    else:
        ax.bar(range(len(counts)), counts, color=colour)
    own.label_axis(ax.xaxis)
    return "count"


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
