"""Clouds of points, drawn one by one or as their density."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xpdist._inputs.labels import HostArray
from xpdist.plot._canvas import Axes
from xpdist.plot._groups import Groups

MOST_POINTS = 20_000
"""Beyond this, points hide each other, and their density is drawn."""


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
