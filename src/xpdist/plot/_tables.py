"""Pictures of several columns together."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from xpdist._base.hosting import hosted
from xpdist._inputs.labels import HostArray
from xpdist._statistics.data import read_data, read_labels
from xpdist.plot._canvas import Axes, Figure, axes_or_new, figure_or_new, module, name_ticks, plain
from xpdist.plot._columns import draw_histogram
from xpdist.plot._points import GREY, Groups, cells_of, colour_cycle, points, read_groups, shade
from xpdist.plot._variables import Plotted, read_one, read_table, variable

_MOST_LINES = 2000
_HEIGHTS, _STEPS = 200, 80
"""The rows and columns of the density image between two neighbouring axes."""


@hosted()
def scatter(x: Any, y: Any = None, *, by: Any = None, ax: Axes | None = None) -> Axes:
    """Column `y` against column `x` or, with no `y`, the second column of `x` against its first.

    `by` colours the points: a label for each row, or the name of a further column of `x`.
    """
    if y is None:
        variables, groups = read_table(x, by, most=2)
        if len(variables) != 2:
            raise ValueError("x has one column to draw; give y too, or two columns")
    else:
        variables = [read_one(x, "x"), read_one(y, "y")]
        counts = [len(own.values) for own in variables]
        if counts[0] != counts[1]:
            raise ValueError(f"x has {counts[0]} values but y has {counts[1]}; give one of each a row")
        groups = read_groups(by, None, counts[0])
    ax = axes_or_new(ax)
    points(ax, variables[0].jittered(0), variables[1].jittered(1), groups)
    for own, side in zip(variables, "xy", strict=True):
        own.label_axis(getattr(ax, f"{side}axis"))
        if own.labels is not None:
            ax.set(**{f"{side}lim": own.limits()})
    groups.legend(ax)
    return ax


@hosted()
def scatter_matrix(x: Any, *, by: Any = None, figure: Figure | None = None) -> Figure:
    """Each pair of up to 12 columns as a scatter plot, under their histograms. `by` is as in `scatter`."""
    variables, groups = read_table(x, by, most=12)
    count = len(variables)
    figure = figure_or_new(figure, (min(1.6 * count + 1.2, 15),) * 2)
    grid, spread = figure.add_gridspec(count, count), [own.jittered(i) for i, own in enumerate(variables)]
    limits = [own.limits() for own in variables]
    for column, row in itertools.combinations_with_replacement(range(count), 2):
        ax = figure.add_subplot(grid[row, column])
        if row == column:
            draw_histogram(ax, variables[row], by_frequency=False, colour=GREY if groups.labels else None)
            ax.set_yticks([])
            ax.spines[["left", "top", "right"]].set_visible(False)
        else:
            points(ax, spread[column], spread[row], groups, cells=64, size=18)
            ax.set_ylim(limits[row])
            variables[row].label_axis(ax.yaxis, most=6)
        ax.set_xlim(limits[column])
        variables[column].label_axis(ax.xaxis, most=6)
        ax.tick_params(labelsize="small")
        if variables[column].labels is None and not variables[column].dates:
            ax.locator_params(axis="x", nbins=3, steps=[1, 2, 5, 10])
        for axis, inner in ((ax.xaxis, row < count - 1), (ax.yaxis, column > 0)):
            if inner:
                axis.set_label_text("")
                axis.set_tick_params(label1On=False)
                axis.get_offset_text().set_visible(False)
    groups.legend(figure, loc="upper right")
    return figure


@hosted()
def parallel_coordinates(x: Any, *, by: Any = None, ax: Axes | None = None) -> Axes:
    """Each row as a line across one axis a column, which runs from its least value to its greatest.

    A line breaks at a missing value. `by` is as in `scatter`.
    """
    variables, groups = read_table(x, by, most=50)
    if len(variables) < 2:
        raise ValueError("x has one column to draw, but lines need at least two")
    ax = axes_or_new(ax, (min(max(1.1 * len(variables) + 1.5, 6.4), 18), 4.4))
    heights, marks = zip(*map(heights_of, variables), strict=True)
    count = len(groups.codes)
    if count > _MOST_LINES:
        parts = [_line_counts(left, right, groups) for left, right in itertools.pairwise(heights)]
        shade(ax, np.concatenate(parts, axis=2), groups, (0, len(variables) - 1, 0, 1))
    else:
        order, crowd = np.random.default_rng(0).permutation(count), max(count / 30, 1)
        lines = np.stack(np.broadcast_arrays(np.arange(len(variables)), np.transpose(heights)), axis=-1)
        style = {"alpha": 0.8 / crowd**0.4, "linewidths": 1.4 / crowd**0.15}
        collection = module("matplotlib.collections").LineCollection
        ax.add_collection(collection(lines[order], colors=groups.colours[groups.codes[order]], **style))
    backing = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1}
    for place, own in enumerate(marks):
        ax.plot([place, place], [0, 1], color="black", linewidth=0.8)
        for height, text in own:
            at = {0: -0.035, 1: 1.035}.get(height, height)
            ax.text(place, at, text, ha="center", va="center", fontsize="small", bbox=backing)
    ax.set(xlim=(-0.35, len(variables) - 0.65), ylim=(-0.08, 1.08), yticks=[], frame_on=False)
    name_ticks(ax.xaxis, [own.name for own in variables], most=50)
    ax.tick_params(length=0)
    groups.legend(ax)
    return ax


def heights_of(own: Plotted) -> tuple[HostArray, list[tuple[Any, str]]]:
    """The values from 0 to 1, and the texts to put at some heights."""
    if not len(present := own.present()):
        return own.values, []
    if own.labels is not None:
        low, high = 0, len(own.labels) - 1
        shown = range(high + 1) if high < 12 else (low, high)
        marks = [(place, plain(own.labels[place], 14)) for place in shown]
    else:
        low, high = present.min(), present.max()
        if own.dates:
            spelling = "%Y-%m-%d" if high - low > 2 else "%Y-%m-%dT%H:%M:%S"
            texts = [f"{day:{spelling}}" for day in module("matplotlib.dates").num2date([low, high])]
        else:
            digits = 4 + (int(math.log10(max(-low, high) / (high - low)) + 0.5) if low < high else 2)
            texts = [
                f"{end:.0f}" if 1e4 <= abs(end) < 1e9 and digits < 6 else f"{end:.{digits}g}"
                for end in (low, high)
            ]
        marks = list(zip((low, high), texts, strict=True))
    if low == high:
        return own.values - low + 0.5, [(0.5, marks[0][1])]
    return (own.values - low) / (high - low), [((value - low) / (high - low), text) for value, text in marks]


def _line_counts(left: HostArray, right: HostArray, groups: Groups) -> HostArray:
    """How many lines of each group cross each cell. Lines with the same two ends are traced once."""
    kept, size = ~(np.isnan(left) | np.isnan(right)), len(groups.colours)
    starts, stops = (cells_of(side[kept], (0, 1), _HEIGHTS) for side in (left, right))
    counts = np.bincount((groups.codes[kept] * _HEIGHTS + starts) * _HEIGHTS + stops)
    (lines,) = counts.nonzero()
    group, start, stop = np.unravel_index(lines, (size, _HEIGHTS, _HEIGHTS))
    weights, slices = counts[lines], []
    for step in range(_STEPS):
        # A steep line covers a run of cells: it is added at the lowest, and taken off above the highest.
        ends = [np.rint(start + (stop - start) * (at / _STEPS)).astype(np.int64) for at in (step, step + 1)]
        first, last = (group * (_HEIGHTS + 1) + end for end in (np.minimum(*ends), np.maximum(*ends) + 1))
        added, removed = (np.bincount(cell, weights, size * (_HEIGHTS + 1)) for cell in (first, last))
        slices.append((added - removed).reshape(size, -1).cumsum(axis=1)[:, :-1])
    return np.stack(slices, axis=2)


@hosted()
def pixels(x: Any, *, order_by: Any = None, figure: Figure | None = None) -> Figure:
    """A window for each column, in which each row is one cell, at the same place in all of them.

    Rows fill a window line by line from the top, in their own order or that of `order_by`: a value for each
    row, or the name of a column. Missing values are grey. A window with fewer pixels than rows shows a
    sample of them.
    """
    data = read_data(x)
    variables, _ = read_table(data, None, most=48)
    order: Any = slice(None)
    if order_by is not None:
        keys = variable(read_labels(order_by, "order_by", data, data.count), "").values
        order = np.argsort(keys, kind="stable")
    down = math.ceil(len(variables) / max(4, math.isqrt(len(variables))))
    across = math.ceil(len(variables) / down)
    figure = figure_or_new(figure, (2.7 * across, 2.2 * down))
    width = math.isqrt(max(data.count - 1, 0)) + 1
    height, maps = max(math.ceil(data.count / width), 1), module("matplotlib").colormaps
    grid = figure.add_gridspec(down, across)
    for place, own in enumerate(variables):
        ax, cells = figure.add_subplot(grid[place]), np.full(height * width, np.nan)
        cells[: data.count] = own.values[order]
        filled = (np.arange(height * width) < data.count).reshape(height, width)
        style: dict[str, Any] = {"cmap": "viridis", "interpolation": "nearest"}
        if own.labels is not None and (count := len(own.labels)):
            palette = maps["viridis"].resampled(min(count, 256))
            if not own.ordered and count <= 9:
                palette = module("matplotlib.colors").ListedColormap(colour_cycle(count))
            style |= {"cmap": palette, "vmin": -0.5, "vmax": count - 0.5}
        ax.imshow(np.where(filled, 0.0, np.nan), cmap="gray", vmin=-4, vmax=1, interpolation="nearest")
        image = ax.imshow(cells.reshape(height, width), **style)
        ax.set(title=own.name, xticks=[], yticks=[], frame_on=False)
        bar = figure.colorbar(image, cax=ax.inset_axes((1.04, 0, 0.06, 1)))
        own._replace(name="").label_axis(bar.ax.yaxis, most=9)
        bar.ax.tick_params(labelsize="small")
    return figure
