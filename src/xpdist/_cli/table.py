"""Search results as tab-separated text."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import BinaryIO

import numpy as np

import xpdist as xd

LINES_AT_A_TIME = 2**14

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_MISREAD = re.compile(
    rf"""
    [\s=+\-@'\#].*                            # a formula or an error value; or the guard itself
    | (?!(0|[1-9]\d{{0,10}})$) (?=.*\d)       # with a digit, but not a short whole number, which survives:
      ([\d\s.,:/%$€£()+-] | (?<=[\d.])e(?=[\d+-]) | {_MONTH})+ ([ap]m)?     # a number, a date or a time
    | true | false
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def as_text_cell(text: str) -> str:
    """`text`, after an apostrophe if a spreadsheet would run it, or change it into a number or a date."""
    guarded = f"'{text}" if _MISREAD.fullmatch(text) else text
    return '"' + guarded.replace('"', '""') + '"' if re.search('["\t\r\n]', guarded) else guarded


def write_table(
    stream: BinaryIO,
    found: xd.Neighbours | xd.Matches,
    value_name: str,
    ids: tuple[Sequence[str] | None, Sequence[str] | None],
    raw_ids: bool,
) -> None:
    """A line for each match, with the `ids` of the queries and of the corpus where there are any."""
    values, indices = found.values.ravel(), found.indices.ravel()
    if isinstance(found, xd.Matches):
        offsets = found.offsets
    else:
        offsets = np.arange(found.values.shape[0] + 1) * found.values.shape[1]
    cell: Callable[[str], str] = str if raw_ids else functools.cache(as_text_cell)
    named = [name for name, own in zip(("query_id", "neighbour_id"), ids, strict=True) if own is not None]
    stream.write("\t".join(["query", "neighbour", value_name, *named]).encode() + b"\n")
    for start in range(0, len(values), LINES_AT_A_TIME):
        places = start + np.flatnonzero(indices[start : start + LINES_AT_A_TIME] >= 0)
        rows = (np.searchsorted(offsets, places, side="right") - 1).tolist(), indices[places].tolist()
        # NumPy spells each value with the fewest digits that read back exactly in its dtype.
        columns = [*(list(map(str, side)) for side in rows), values[places].astype(str).tolist()]
        columns += [
            [cell(own[row]) for row in side] for side, own in zip(rows, ids, strict=True) if own is not None
        ]
        stream.write("".join("\t".join(cells) + "\n" for cells in zip(*columns, strict=True)).encode())
