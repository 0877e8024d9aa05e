"""One table of what each column is, and of the statistics that mean something for it."""

from __future__ import annotations

import datetime as dt
import html
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from xpdist._base.pickling import picklable
from xpdist._inputs.columns import TEMPORAL, Column
from xpdist._inputs.kinds import dated, doubt_about, kind_of
from xpdist._inputs.labels import HostArray, Vocabulary
from xpdist._measures.gower.attributes import Attribute
from xpdist._measures.gower.declarations import declare
from xpdist._statistics.data import coded, label_counts, read_data
from xpdist._statistics.moments import spreads
from xpdist._statistics.quantiles import SortedColumns
from xpdist._statistics.text import cells_wide, printable

_QUARTILES = (0, 0.25, 0.5, 0.75, 1)
_HEADINGS = "column type missing distinct mode mean std min q1 median q3 max"
_LEFT_ALIGNED = ("column", "type", "mode")
_MOST_LINES, _LONGEST_NOTE = 60, 500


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

    def __init__(self, count: int, summaries: dict[Hashable, Summary], notes: list[str]) -> None:
        self.count, self.notes, self._summaries = count, notes, summaries

    def __getitem__(self, column: Hashable) -> Summary:
        return self._summaries[column]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._summaries)

    def __len__(self) -> int:
        return len(self._summaries)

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
        footer = "".join(f"<p>{html.escape(text)}</p>" for text in self._footer())
        table = f"<table><thead>{row(lines[0], 'th')}</thead><tbody>{body}</tbody></table>"
        # The classes keep MathJax from reading the text between two dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{footer}</div>'


def describe(
    data: Any, *, nominal: Iterable[Hashable] = (), ordinal: Mapping[Any, Iterable[Any]] | None = None
) -> Description:
    """The type of each column of an array or a frame, and the statistics that are meaningful for that type.

    Types are inferred as `Gower` infers them, and `nominal` and `ordinal` declare columns in the same way.
    Booleans, two labels, and numbers that are all 0 or 1 are binary. Durations and numbers that are never
    negative are taken to be on a ratio scale; dates, times and other numbers on an interval scale.

    Examples
    --------
    >>> summary = xd.describe([[1, "x"], [2, "y"], [6, "y"], [None, "z"]])
    >>> summary
    column  type     missing  distinct  mode  mean   std  min   q1  median  q3  max
    0       ratio          1         3           3  2.16    1  1.5       2   4    6
    1       nominal        0         3  y
    4 rows, 2 columns
    >>> summary[1].modes
    ('y',)
    """
    rows = read_data(data, "data")
    layout = rows.layout
    declared = declare({"nominal": nominal}, ordinal, None, None).resolved(layout.names, set(), layout.named)
    summaries, notes = {}, []
    for given in rows.columns:
        name = given.name
        column = given if name in declared.kinds else dated(given)
        with np.errstate(all="ignore"):
            summaries[name] = _summary(column, declared.kinds.get(name), declared.levels.get(name))
        if column is not given:
            notes.append(f"Column {name!r} holds ISO 8601 text, which is read as dates.")
        elif name not in declared.kinds and (doubt := doubt_about(column, rows.width == 1)) is not None:
            notes.append(f"Column {name!r} {doubt}")
    return Description(rows.count, summaries, [printable(note, _LONGEST_NOTE) for note in notes])


def _summary(column: Column, declared: str | None, levels: Vocabulary | None) -> Summary:
    if column.content == "nested values":
        return Summary("nested", None)
    if column.is_blank():
        return Summary("empty", len(column), 0)
    kind = declared or kind_of(column)
    if levels is not None:
        ranks = column.per_row(Attribute(column.name, "ordinal", levels=levels).ranks(column, "data"))
        labels, counts = levels.labels, np.bincount(ranks[ranks == ranks].astype(np.int64))
    elif column.codes is None:
        labels, counts = np.unique(column.present(), return_counts=True)
    else:
        codes, labels = coded(column)
        counts = label_counts(codes, labels)
    total, distinct = int(counts.sum()), int(np.count_nonzero(counts))
    modes = _values(labels[np.flatnonzero(counts == counts.max())], column) if counts.max() > 1 else None
    head = len(column) - total, distinct, modes
    if kind == "ordinal":
        # The mean of two levels is no level, so each quartile is the lower of the two.
        places = np.cumsum(counts).searchsorted(np.floor(np.array(_QUARTILES) * (total - 1)), side="right")
        return Summary("ordinal", *head, None, None, *_values(labels[places], column))
    if kind == "nominal":
        return Summary("binary" if distinct == 2 or column.content == "booleans" else "nominal", *head)
    if column.content == "numbers" and distinct == 2 and labels.tolist() == [0, 1]:
        return Summary("binary", *head, float(counts[1] / total))
    (minimum, maximum), low = _values(labels[[0, -1]], column), column.bounds()[0]
    # Times and integers are measured from the least, so that floats keep their differences.
    origin = int(low) if column.content in TEMPORAL or isinstance(low, int) else 0
    spread = spreads(values := column.floats(origin)[:, None])
    middle = [spread.mean().item(), *SortedColumns(values).quantiles(_QUARTILES[1:4])[:, 0].tolist()]
    std = spread.deviation().item()
    if column.content in TEMPORAL:
        ticks = np.array([origin + round(value) for value in middle], dtype=f"{column.pool.dtype.kind}8[us]")
        (mean, *quartiles), std = _values(ticks, column), dt.timedelta(microseconds=std)
    else:
        mean, *quartiles = (origin + value for value in middle)
    ratio = column.content == "durations" or (column.content == "numbers" and low >= 0)
    return Summary._make(("ratio" if ratio else "interval", *head, mean, std, minimum, *quartiles, maximum))


def _values(labels: HostArray, column: Column) -> tuple[Any, ...]:
    """The labels as Python's own numbers, texts and times."""
    if labels.dtype.kind not in "mM":
        return tuple(labels.tolist())
    times = labels.astype(f"{labels.dtype.kind}8[us]").tolist()
    if column.content == "times of day":
        return tuple((dt.datetime.min + time).time() for time in times)
    zoned = column.content == "dates with a time zone"
    return tuple(time.replace(tzinfo=dt.UTC) if zoned else time for time in times)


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
