"""The colour of each row, and the legend that explains it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpdist._inputs.columns import Column
from xpdist._inputs.kinds import kind_of
from xpdist._inputs.labels import HostArray
from xpdist._statistics.data import coded
from xpdist.plot._canvas import Axes, Figure, module, plain

_MOST_GROUPS, _RANGES = 9, 5
_DATE_UNITS: tuple[Any, ...] = "D", "m", "s", "us"
GREY = "#999999"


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
    """A colour for each of the commonest labels. The others share grey, and missing ones are black.

    Amounts with too many values for that are grouped into ranges, which are coloured in their order.
    """
    as_rgb = module("matplotlib.colors").to_rgba_array
    if column is None:
        return Groups(np.zeros(count, dtype=np.int64), as_rgb("C0")[:, :3], [])
    codes, labels = coded(column)
    counts = np.bincount(codes + 1, minlength=len(labels) + 1)[1:]
    amounts = kind_of(column) == "numeric" and labels.dtype.kind in "fM"
    places, colours, names = (_ranges if amounts and len(labels) > _MOST_GROUPS else _commonest)(
        labels, counts
    )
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
    # The shortest that tells the ranges apart.
    for texts in spellings:
        if len(set(texts[::2])) == len(firsts):
            break
    names = [
        low if low == high else f"{low} to {high}" for low, high in zip(texts[::2], texts[1::2], strict=True)
    ]
    return places, list(module("matplotlib").colormaps["viridis"](np.linspace(0, 0.9, len(names)))), names
