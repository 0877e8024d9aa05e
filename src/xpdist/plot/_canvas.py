"""Figures and labels. Matplotlib is imported only when something is drawn."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from xpdist._base.spans import ceil_div
from xpdist._statistics.text import printable

Axes: TypeAlias = Any
Figure: TypeAlias = Any


def module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        error.add_note("xd.plot needs Matplotlib and SciPy: pip install 'xpdist[plot]'")
        raise


def figure_or_new(figure: Figure | None, size: tuple[float, float] | None = None) -> Figure:
    return figure or module("matplotlib.pyplot").figure(figsize=size, layout="constrained")


def axes_or_new(ax: Axes | None, size: tuple[float, float] | None = None) -> Axes:
    return figure_or_new(None, size).add_subplot() if ax is None else ax


def plain(label: Any, longest: int = 30) -> str:
    """A label that Matplotlib will not read as a formula."""
    return spelling(label, longest).replace("$", r"\$")


def spelling(label: Any, longest: int = 30) -> str:
    """A label as text that can be cut or wrapped. It must be drawn with ``parse_math=False``."""
    if isinstance(label, float | np.floating) and label.is_integer() and abs(float(label)) < 1e15:
        label = int(label)
    if isinstance(label, np.datetime64):
        label = np.datetime_as_string(label, "auto")
    return printable(label, longest)


def name_ticks(axis: Any, labels: Any, most: int = 30, spelled: Callable[[Any], str] = str) -> None:
    """Labels the positions from 0, or every few of them, slanted if they would run into each other."""
    step = ceil_div(len(labels), most) or 1
    shown = [spelled(label) for label in labels[::step]]
    axis.set_ticks(range(0, len(labels), step), shown)
    inches = axis.axes.bbox.width / axis.axes.figure.dpi
    # Only neighbours collide, and about 14 letters fill an inch.
    letters = max(map(len, map(str.__add__, shown, shown[1:])), default=0) / 2 + 1
    if axis.axis_name == "x" and letters * max(len(shown), 1) > 14 * inches:
        for text in axis.get_ticklabels():
            text.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")
