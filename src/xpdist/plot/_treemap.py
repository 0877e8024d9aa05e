"""Tree maps: nested labels as nested rectangles."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.hosting import hosted
from xpdist._inputs.labels import HostArray
from xpdist._statistics.data import coded, read_data, read_labels
from xpdist.plot._canvas import Axes, axes_or_new, module, plain, spelling
from xpdist.plot._points import GREY, colour_cycle
from xpdist.plot._variables import drawn_columns

_MOST_TILES, _FONT = 60, 9
_LINE = 1.45 * _FONT
# A tile of fewer square points than this is not divided further, or has its small neighbours joined to it.
_LEAST_AREA = 60


class _Tile(NamedTuple):
    """A rectangle in points, measured from the top left."""

    left: float
    top: float
    width: float
    height: float


@hosted()
def treemap(x: Any, *, size: Any = None, ax: Axes | None = None) -> Axes:
    """A rectangle for each label of the first column, divided by those of the second, and so on up to four.

    An area is the number of rows, or the sum of `size`: an amount for each row, or the name of a further
    column. Labels that would be too small to see share one rectangle.
    """
    data = read_data(x)
    columns = drawn_columns(data, 4, size)
    levels, nesting = list(map(coded, columns)), " > ".join(plain(column.name) for column in columns)
    amounts, title = np.ones(data.count), "rows"
    if size is not None:
        column = data.numbers_of(read_labels(size, "size", data, data.count))
        amounts, title = column.floats(), "total" if column.name in (0, "") else plain(column.name)
        amounts = np.where(np.isfinite(amounts), amounts, 0)
        if (least := amounts.min(initial=0)) < 0:
            raise ValueError(f"size holds {least:g}, but an area cannot be negative; drop such rows")
    ax = axes_or_new(ax, (8, 5.5))
    caption = f"{nesting};   " * data.layout.named + f"area: {title} ({_amount(amounts.sum())} in all)"
    ax.set(xticks=[], yticks=[], frame_on=False, xlabel=caption)
    width, height = ax.bbox.size * 72 / ax.figure.dpi
    ax.set(xlim=(0, width), ylim=(height, 0))
    _divide(ax, _Tile(0, 0, width, height), levels, amounts, np.flatnonzero(amounts))
    return ax


def _amount(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e12 else f"{value:.3g}"


def _divide(
    ax: Axes,
    whole: _Tile,
    levels: Sequence[Any],
    amounts: HostArray,
    rows: HostArray,
    colour: Any = None,
    headings: int = 0,
) -> None:
    """Draws the `rows` in `whole`, whose top is covered by so many `headings`, so that areas stay true."""
    (codes, labels), *inner = levels
    present, places = np.unique(codes[rows], return_inverse=True)
    sums = np.bincount(places, amounts[rows])
    is_visible = sums * whole.width * whole.height >= _LEAST_AREA * sums.sum()
    visible = min(int(is_visible.sum()), _MOST_TILES)
    shown, rest = np.split(np.argsort(-sums, kind="stable"), [visible + (len(sums) == visible + 1)])
    names = ["(missing)" if code < 0 else spelling(labels[code]) for code in present[shown]]
    names += [f"({len(rest):,} more)"] * bool(len(rest))
    totals = np.append(sums[shown], sums[rest].sum())[: len(names)]
    # A few labels take their colours in their own order, as they do under `by` in the other plots.
    hues = (shown - (present[0] < 0)) % len(sums) if 0 < len(sums) <= 9 else range(len(shown))
    for place, tile in enumerate(_squarified(whole, totals)):
        own = colour or (colour_cycle(9)[hues[place] % 9] if place < len(shown) else GREY)
        is_parent = bool(inner) and place < len(shown) and tile.width * tile.height > 4 * _LEAST_AREA
        fill = "none" if is_parent else 0.5 + 0.5 * np.array(module("matplotlib.colors").to_rgb(own))
        style = {"fc": fill, "ec": "white", "lw": 0.6 + 1.5 * len(inner), "zorder": 1 + len(inner) / 4}
        ax.add_artist(module("matplotlib.patches").Rectangle(tile[:2], *tile[2:], in_layout=False, **style))
        covered = max(headings * _LINE - (tile.top - whole.top), 0)
        free = tile._replace(top=tile.top + covered, height=tile.height - covered)
        written = _write(ax, free, names[place], f"({_amount(totals[place])})", is_parent)
        if is_parent:
            below = int(np.ceil(covered / _LINE)) + written
            _divide(ax, tile, inner, amounts, rows[places == shown[place]], own, below)


def _write(ax: Axes, tile: _Tile, name: str, amount: str, is_heading: bool) -> bool:
    """Writes as much as fits, and returns whether anything did."""
    letters = int((tile.width - 4) / (_FONT * (0.7 if is_heading else 0.6)))
    if tile.height < _LINE or letters < np.clip(len(name), 1, 4):
        return False
    lines = 1 if is_heading else int(tile.height / _LINE)
    # A word is cut short, as one that ran on to the next line would read as two.
    parts = textwrap.wrap(name, letters, break_long_words=False)
    parts[lines - 1 :] = [" ".join(parts[lines - 1 :])] * (len(parts) >= lines)
    parts = [part if len(part) <= letters else part[: letters - 1] + "…" for part in parts]
    style: dict[str, Any] = {"size": _FONT, "in_layout": False, "parse_math": False}
    if is_heading:
        parts += [amount] * (len(name) + len(amount) < letters)
        backing = {"fc": "white", "alpha": 0.75, "lw": 0, "pad": 1}
        ax.text(tile.left + 3, tile.top + 3, " ".join(parts), va="top", weight="bold", bbox=backing, **style)
    else:
        parts += [amount] * (len(parts) < lines and len(amount) <= letters)
        middle = tile.left + tile.width / 2, tile.top + tile.height / 2
        ax.text(*middle, "\n".join(parts), ha="center", va="center", **style)
    return True


def _squarified(free: _Tile, sizes: HostArray) -> Iterator[_Tile]:
    """Tiles in strips along the shorter side of what is free, each as near to squares as it can be."""
    while len(sizes):
        short, long = sorted(free[2:])
        totals = np.cumsum(sizes)
        depths = totals / totals[-1] * long
        # For each number of tiles in the strip, these are the shapes of its largest and its smallest.
        with np.errstate(all="ignore"):
            most, least = (
                end.accumulate(sizes) / totals * short / depths for end in (np.maximum, np.minimum)
            )
            count = int(np.maximum(most, 1 / least).argmin()) + 1
        depth, lengths = depths[count - 1], sizes[:count] / totals[count - 1] * short
        starts = zip(np.cumsum(lengths) - lengths, lengths, strict=True)
        if free.width >= free.height:
            yield from (_Tile(free.left, free.top + start, depth, length) for start, length in starts)
            free = free._replace(left=free.left + depth, width=free.width - depth)
        else:
            yield from (_Tile(free.left + start, free.top, length, depth) for start, length in starts)
            free = free._replace(top=free.top + depth, height=free.height - depth)
        sizes = sizes[count:]
