"""Figures, labels, colours and clouds of points. Matplotlib is imported only when something is drawn."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xpdist._inputs.columns import Column
from xpdist._inputs.labels import HostArray
from xpdist._knowing.data import coded
from xpdist._knowing.text import printable

Axes: TypeAlias = Any
Figure: TypeAlias = Any

MOST_POINTS = 20_000
"""Beyond this, points hide each other, and their density is drawn."""
_MOST_GROUPS = 9
GREY = "#999999"


def module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        error.add_note("xd.plot needs Matplotlib and SciPy: pip install 'xpdist[plot]'")
        raise


def figure_or_new(figure: Figure | None, size: tuple[float, float] | None = None) -> Figure:
    return (
        module("matplotlib.pyplot").figure(figsize=size, layout="constrained") if figure is None else figure
    )


def axes_or_new(ax: Axes | None, size: tuple[float, float] | None = None) -> Axes:
    return figure_or_new(None, size).add_subplot() if ax is None else ax


def plain(label: Any, longest: int = 30) -> str:
    """A label that Matplotlib will not read as a formula."""
    if isinstance(label, float | np.floating) and label.is_integer() and abs(float(label)) < 1e15:
        label = int(label)
    return printable(label, longest).replace("$", r"\$")


def name_ticks(axis: Any, labels: Sequence[str], most: int = 30) -> None:
    """Labels the positions from 0, or every few of them, slanted if they would run into each other."""
    step = -(-len(labels) // most) or 1
    shown = labels[::step]
    axis.set_ticks(range(0, len(labels), step), shown)
    inches = axis.axes.bbox.width / axis.axes.figure.dpi
    # Only neighbours collide, and about 14 letters fill an inch.
    crowded = max(map(len, map(str.__add__, shown, shown[1:])), default=0) / 2 + 1 > 14 * inches / max(
        len(shown), 1
    )
    if axis.axis_name == "x" and crowded:
        for text in axis.get_ticklabels():
            text.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")


class Groups(NamedTuple):
    """The colour of each row."""

    codes: HostArray
    colours: HostArray
    labels: list[str]
    title: str = ""

    def legend(self, owner: Axes | Figure, **placement: Any) -> None:
        """Beside the axes, where it hides no data."""
        if self.labels:
            patch = module("matplotlib.patches").Patch
            placement = placement or {"loc": "upper left", "bbox_to_anchor": (1.01, 1)}
            handles = [patch(color=colour) for colour in self.colours]
            owner.legend(handles, self.labels, title=self.title or None, frameon=False, **placement)


def colour_cycle(count: int) -> list[str]:
    """The first colours of Matplotlib's cycle, without the eighth, which is grey."""
    return [f"C{place + (place >= 7)}" for place in range(count)]


def grouped(column: Column | None, count: int, title: str = "") -> Groups:
    """A colour for each of the commonest labels. The others share grey, and missing ones are black."""
    as_rgb = module("matplotlib.colors").to_rgba_array
    if column is None:
        return Groups(np.zeros(count, dtype=np.int64), as_rgb("C0")[:, :3], [])
    codes, labels = coded(column)
    counts = np.bincount(codes + 1, minlength=len(labels) + 1)[1:]
    kept = np.sort(np.argsort(-counts, kind="stable")[: min(_MOST_GROUPS, np.count_nonzero(counts))])
    colours = colour_cycle(len(kept))
    names, places = [plain(label) for label in labels[kept]], np.zeros(len(labels) + 1, dtype=np.int64)
    if others := np.count_nonzero(counts) - len(kept):
        places[:] = len(names)
        colours, names = [*colours, GREY], [*names, f"({others:,} more)"]
    if (codes < 0).any():
        places[-1] = len(names)
        colours, names = [*colours, "black"], [*names, "(missing)"]
    places[kept] = np.arange(len(kept))
    return Groups(places[codes], as_rgb(colours or ["C0"])[:, :3], names, title)


def cells_of(values: HostArray, limits: tuple[float, float], count: int) -> HostArray:
    low, high = limits
    return np.clip((values - low) * (count / (high - low)), 0, count - 1).astype(np.int64)


def shade(ax: Axes, counts: HostArray, groups: Groups, extent: Sequence[float]) -> None:
    """Draws counts of shape (groups, y, x). Colours mix by share, and darken with the logarithm of all."""
    total = counts.sum(axis=0)
    colours = np.tensordot(counts, groups.colours, axes=(0, 0)) / np.maximum(total, 1e-9)[..., None]
    depth = np.log(np.maximum(total, 1)) / np.log(max(total.max(), 2))
    # A single row stays visible.
    opacity = np.where(total > 0, 0.25 + 0.75 * depth, 0)
    image = np.clip(np.dstack([colours * (1 - 0.3 * depth**3)[..., None], opacity]), 0, 1)
    ax.imshow(image, origin="lower", extent=extent, aspect="auto", interpolation="auto")


def padded(values: HostArray) -> tuple[float, float]:
    low, high = (float(np.fmin.reduce(values)), float(np.fmax.reduce(values))) if len(values) else (0.0, 1.0)
    if low != low:
        return 0.0, 1.0
    margin = 0.04 * (high - low) or 0.5 + abs(low) * 1e-9
    return low - margin, high + margin


def points(ax: Axes, x: HostArray, y: HostArray, groups: Groups, cells: int = 160, size: float = 24) -> None:
    kept = ~(np.isnan(x) | np.isnan(y))
    count = np.count_nonzero(kept)
    x, y, codes = (x, y, groups.codes) if count == len(x) else (x[kept], y[kept], groups.codes[kept])
    if count <= MOST_POINTS:
        # In random order, so that no group is always on top.
        order, crowd = np.random.default_rng(0).permutation(count), max(count / 200, 1)
        style = {
            "s": size / crowd**0.4,
            "alpha": 0.85 / crowd**0.15,
            "linewidths": 0,
            "rasterized": crowd > 10,
        }
        colours = {"c": groups.colours[codes[order]]} if groups.labels else {"color": groups.colours[0]}
        ax.scatter(x[order], y[order], **colours, **style)
        return
    across, up = padded(x), padded(y)
    places = (codes * cells + cells_of(y, up, cells)) * cells + cells_of(x, across, cells)
    counts = np.bincount(places, minlength=len(groups.colours) * cells**2)
    shade(ax, counts.reshape(-1, cells, cells), groups, (*across, *up))
