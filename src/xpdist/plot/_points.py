"""Rows as coloured points: their groups and legend, and clouds drawn one by one or as a density."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xpdist._inputs.kinds import kind_of
from xpdist._inputs.labels import HostArray
from xpdist._statistics.data import Data, coded, label_counts, read_labels
from xpdist.plot._canvas import Axes, Figure, module, plain

_MOST_GROUPS, _RANGES = 9, 5
_DATE_UNITS: tuple[Any, ...] = "D", "m", "s", "us"
GREY = "#999999"
# More points than this would hide each other, so their density is drawn.
MOST_POINTS = 20_000


class Groups(NamedTuple):
    """The colour of each row."""

    codes: HostArray
    colours: HostArray
    labels: list[str]
    title: str = ""

    def legend(self, owner: Axes | Figure, **placement: Any) -> None:
        """Draws the legend beside the axes, where it hides no data."""
        if self.labels:
            patch = module("matplotlib.patches").Patch
            placement = placement or {"loc": "upper left", "bbox_to_anchor": (1.01, 1)}
            handles = [patch(color=colour) for colour in self.colours]
            owner.legend(handles, self.labels, title=self.title or None, frameon=False, **placement)


def colour_cycle(count: int) -> list[str]:
    """The first colours of Matplotlib's cycle, without the eighth, which is grey."""
    return [f"C{place + (place >= 7)}" for place in range(count)]


def read_groups(by: Any, data: Data | None, count: int) -> Groups:
    """A colour for each of the commonest labels. The others share grey, and missing ones are black.

    Amounts with too many values for that are grouped into ranges, which are coloured in their order.
    """
    as_rgb = module("matplotlib.colors").to_rgba_array
    if by is None:
        return Groups(np.zeros(count, dtype=np.int64), as_rgb("C0")[:, :3], [])
    codes, labels = coded(column := read_labels(by, "by", data, count))
    amounts = kind_of(column) == "numeric" and labels.dtype.kind in "fM" and len(labels) > _MOST_GROUPS
    places, colours, names = (_ranges if amounts else _commonest)(labels, label_counts(codes, labels))
    title = "" if column.name in (0, "") else plain(column.name)
    places = np.append(places, len(names))
    if (codes < 0).any():
        colours, names = [*colours, "black"], [*names, "(missing)"]
    return Groups(places[codes], as_rgb(colours or ["C0"])[:, :3], names, title)


def _commonest(labels: HostArray, counts: HostArray) -> tuple[HostArray, list[Any], list[str]]:
    """The group of each label, and the colour and the name of each group."""
    kept = np.sort(np.argsort(-counts, kind="stable")[: min(_MOST_GROUPS, np.count_nonzero(counts))])
    colours, names = colour_cycle(len(kept)), [plain(label) for label in labels[kept]]
    if others := np.count_nonzero(counts) - len(kept):
        colours, names = [*colours, GREY], [*names, f"({others:,} more)"]
    places = np.full(len(labels), len(kept))
    places[kept] = np.arange(len(kept))
    return places, colours, names


def _ranges(labels: HostArray, counts: HostArray) -> tuple[HostArray, list[Any], list[str]]:
    """As `_commonest`, for ranges of the sorted `labels` that hold about as many rows each."""
    shares = (np.cumsum(counts) - counts) * _RANGES // counts.sum()
    _, firsts, places = np.unique(shares, return_index=True, return_inverse=True)
    ends = labels[np.c_[firsts, np.append(firsts[1:], len(labels)) - 1]].ravel()
    if labels.dtype.kind == "M":
        spellings = (np.datetime_as_string(ends, unit).tolist() for unit in _DATE_UNITS)
    else:
        spellings = ([f"{end:.{digits}g}" for end in ends] for digits in range(3, 18))
    # The shortest spelling that tells the ranges apart is used.
    for texts in spellings:
        if len(set(texts[::2])) == len(firsts):
            break
    names = [" to ".join(dict.fromkeys(pair)) for pair in zip(texts[::2], texts[1::2], strict=True)]
    return places, list(module("matplotlib").colormaps["viridis"](np.linspace(0, 0.9, len(names)))), names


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
        # Points are drawn in random order, so that no group is always on top.
        order, crowd = np.random.default_rng(0).permutation(count), max(count / 200, 1)
        style = {"s": size / crowd**0.4, "alpha": 0.85 / crowd**0.15, "rasterized": crowd > 10}
        colours = {"c": groups.colours[codes[order]]} if groups.labels else {"color": groups.colours[0]}
        ax.scatter(x[order], y[order], linewidths=0, **colours, **style)
        return
    across, up = padded(x), padded(y)
    places = (codes * cells + cells_of(y, up, cells)) * cells + cells_of(x, across, cells)
    counts = np.bincount(places, minlength=len(groups.colours) * cells**2)
    shade(ax, counts.reshape(-1, cells, cells), groups, (*across, *up))
