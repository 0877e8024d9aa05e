"""The results of `describe`, and how they print."""

from __future__ import annotations

import datetime as dt
import html
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from xpdist._base.pickling import picklable
from xpdist._inputs.columns import listed
from xpdist._inputs.new_frames import Style
from xpdist._statistics.text import cells_wide, printable

_HEADINGS = "column type missing distinct mode mean std min q1 median q3 max"
_LEFT_ALIGNED = ("column", "type", "mode")
_MOST_LINES, _MOST_GROUPS = 60, 12


@picklable("describe.summary")
class Summary(NamedTuple):
    """The statistics of one column. Each is None where it has no meaning.

    `modes` is also None where no value occurs twice. `std` is the population's standard deviation.
    """

    type: Literal["nominal", "binary", "ordinal", "interval", "ratio", "empty", "nested"]
    missing: int | None
    distinct: int | None = None
    modes: tuple[Any, ...] | None = None
    mean: Any = None
    std: Any = None
    minimum: Any = None
    q1: Any = None
    median: Any = None
    q3: Any = None
    maximum: Any = None


@picklable("describe")
class Description(Mapping[Hashable, Summary]):
    """The `Summary` of each column by its name, which prints as a table."""

    library: str | None = None
    """That of the frame which it describes."""

    def __init__(
        self, count: int, summaries: dict[Hashable, Summary], notes: list[str], library: str | None = None
    ) -> None:
        self.count, self.notes, self._summaries, self.library = count, notes, summaries, library

    def __getitem__(self, column: Hashable) -> Summary:
        return self._summaries[column]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._summaries)

    def __len__(self) -> int:
        return len(self._summaries)

    def to_frame(self, library: str | None = None) -> Any:
        """A data frame with a row for each column, under the printed headings. `mode` is the first of them.

        `library` is "pandas", "polars" or "pyarrow": by default that of the data, or the first installed.
        """
        return _frame(library or self.library, _HEADINGS.split(), self._records())

    def _records(self) -> list[tuple[Any, ...]]:
        return [(name, *own[:3], own.modes and own.modes[0], *own[4:]) for name, own in self.items()]

    def _cells(self) -> list[Sequence[str]]:
        """The headings, then a line for each column, without the statistics that none has."""
        lines = [_line(name, self[name]) for name in list(self)[:_MOST_LINES]]
        columns = enumerate(zip(_HEADINGS.split(), *lines, strict=True))
        return list(zip(*(own for place, own in columns if place < 2 or any(own[1:])), strict=True))

    def _footer(self) -> list[str]:
        size = f"{self.count:,} row{'s' * (self.count != 1)}, {len(self):,} column{'s' * (len(self) != 1)}"
        return [size + f" (the first {_MOST_LINES} are shown)" * (len(self) > _MOST_LINES), *self.notes]

    def __repr__(self) -> str:
        lines = self._cells()
        widths = [max(map(cells_wide, cells)) for cells in zip(*lines, strict=True)]

        def padded(cell: str, heading: str, width: int) -> str:
            room = " " * (width - cells_wide(cell))
            return cell + room if heading in _LEFT_ALIGNED else room + cell

        table = ["  ".join(map(padded, line, lines[0], widths)).rstrip() for line in lines]
        return "\n".join([*table, *self._footer()])

    def _repr_html_(self) -> str:
        lines = self._cells()

        def row(line: Sequence[str], tag: str) -> str:
            cell = f'<{tag} style="text-align: {{}}">{{}}</{tag}>'.format
            sides = ("left" if heading in _LEFT_ALIGNED else "right" for heading in lines[0])
            return f"<tr>{''.join(map(cell, sides, map(html.escape, line)))}</tr>"

        body = "".join(row(line, "td") for line in lines[1:])
        table = f"<table><thead>{row(lines[0], 'th')}</thead><tbody>{body}</tbody></table>"
        return _in_html(table, self._footer())


@picklable("describe.groups")
class GroupDescriptions(Mapping[Hashable, Description]):
    """The `Description` of each group by its label."""

    def __init__(self, groups: dict[Hashable, Description], notes: list[str], library: str | None) -> None:
        self._groups, self.notes, self.library = groups, notes, library

    def __getitem__(self, label: Hashable) -> Description:
        return self._groups[label]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def to_frame(self, library: str | None = None) -> Any:
        """As for one `Description`, with the `group` and its number of `rows` in front."""
        records = [(label, own.count, *record) for label, own in self.items() for record in own._records()]
        return _frame(library or self.library, ["group", "rows", *_HEADINGS.split()], records)

    def _parts(self) -> tuple[list[tuple[str, Description]], list[str]]:
        """The groups that are shown, each with its title, and the lines below them."""
        shown = [(f"group {printable(label)}", self[label]) for label in list(self)[:_MOST_GROUPS]]
        count = f"{len(self):,} group{'s' * (len(self) != 1)}"
        return shown, [
            count + f" (the first {_MOST_GROUPS} are shown)" * (len(self) > _MOST_GROUPS),
            *self.notes,
        ]

    def __repr__(self) -> str:
        shown, footer = self._parts()
        return "".join(f"{title}\n{own!r}\n" for title, own in shown) + "\n".join(footer)

    def _repr_html_(self) -> str:
        shown, footer = self._parts()
        tables = "".join(f"<h4>{html.escape(title)}</h4>{own._repr_html_()}" for title, own in shown)
        return _in_html(tables, footer)


def _in_html(tables: str, footer: list[str]) -> str:
    notes = "".join(f"<p>{html.escape(text)}</p>" for text in footer)
    # The classes keep MathJax from reading the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{tables}{notes}</div>'


def _frame(library: str | None, headings: list[str], records: list[tuple[Any, ...]]) -> Any:
    style = Style(library)
    mixes = style.imported().__name__ == "pandas"
    columns = [_cells_of([record[place] for record in records], mixes) for place in range(len(headings))]
    return style.frame(headings, columns)


def _cells_of(values: list[Any], mixes: bool) -> Any:
    """Values of several types stay objects if the library `mixes` them in a column, and else become text."""
    column, types = listed("", values), {type(value) for value in values} - {type(None)}
    if not types:
        return np.full(len(values), np.nan)
    # Among numbers, True would become 1.
    is_mixed = column.content == "mixed values" or (bool in types and len(types) > 1)
    if not is_mixed and (column.content != "numbers" or column.pool.dtype != object):
        return column
    return np.fromiter((value if mixes or value is None else str(value) for value in values), object)


def _line(name: Hashable, summary: Summary) -> list[str]:
    step = _step(summary)
    modes = [_written(value, step) for value in (summary.modes or ())[:2]]
    more = len(summary.modes or ()) - len(modes)
    counts = ("" if count is None else f"{count:,}" for count in (summary.missing, summary.distinct))
    head = printable(name), summary.type, *counts, ", ".join(modes) + f" (+{more:,})" * bool(more)
    return [*head, *(_written(value, step) for value in summary[4:])]


def _step(summary: Summary) -> float:
    """The least difference worth showing, in seconds for times. It is 0 for labels, which are shown whole."""
    if summary.std is None:
        return 0.01 if summary.mean is not None else 0
    spread = summary.std.total_seconds() if isinstance(summary.std, dt.timedelta) else summary.std
    if isinstance(summary.q1, float) and 0 < (middle := summary.q3 - summary.q1) < math.inf:
        spread = min(middle, spread)
    return spread / 100 if 0 < spread < math.inf else 0


def _written(value: Any, step: float) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        if not step or not value or not math.isfinite(value):
            return f"{value:.7g}"
        # Enough digits to tell apart values that are far from 0, and at least three.
        digits = min(max(math.floor(math.log10(abs(value))) - math.floor(math.log10(step)) + 1, 3), 15)
        return f"{value:.0f}" if 10**digits <= abs(value) + 0.5 < 1e15 else f"{value:.{digits}g}"
    if isinstance(value, dt.timedelta):
        seconds = value.total_seconds()
        units = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
        unit, size = next((entry for entry in units if abs(seconds) >= entry[1]), units[-1])
        return f"{_written(seconds / size, step / size)} {unit}"
    if isinstance(value, dt.datetime | dt.time):
        precision = "minutes" if step >= 6 else "seconds" if step >= 0.1 else "auto"
        if isinstance(value, dt.time):
            return value.isoformat(precision)
        return str(value.date()) if step >= 3600 else value.isoformat(" ", precision).replace("+00:00", "Z")
    return printable(value, 24) or "''"
