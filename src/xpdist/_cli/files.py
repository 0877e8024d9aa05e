"""Reading rows from files, writing a file atomically, and writing results as tab-separated text."""

from __future__ import annotations

import contextlib
import functools
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

import xpdist as xd
from xpdist._base.whole_file import whole_file
from xpdist._inputs.fps import TypeLine, read_with_types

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


class Source(NamedTuple):
    rows: Any
    """An array, `Bits` or an `Index`."""
    ids: Sequence[str] | None = None
    types: Sequence[TypeLine] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        if not isinstance(self.rows, xd.Index):
            return self.rows.shape
        *lead, _, width = self.rows._segments[0].rows.shape
        return (*lead, len(self.rows), width)

    def require_flat(self, path: Path) -> None:
        if len(self.shape) != 2:
            raise ValueError(f"{path}: the array has shape {self.shape}, but must be (rows, features)")


def is_named_as_rows(path: Path) -> bool:
    return path.name.lower().endswith((".npy", ".fps", ".fps.gz"))


def _is_archive(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(2) == b"PK"


def read_corpus(path: Path) -> Source:
    """As `read_source`, except that an archive with any other name is an index."""
    if is_named_as_rows(path) or not _is_archive(path):
        return read_source(path)
    if not isinstance(index := xd.load(path, mmap=True), xd.Index):
        raise ValueError(f"{path} holds a measure or a transform, but the corpus must be rows or an index")
    origin, store = index._origin, index._state.store
    assert origin is not None
    origin.verify()
    ids = index.ids.tolist() if store.has_names else None
    return Source(index, ids, [TypeLine(str(path), origin.fps_type)] if origin.fps_type else [])


def read_source(path: Path) -> Source:
    name = path.name.lower()
    if name.endswith((".fps", ".fps.gz")):
        return Source(*read_with_types(str(path)))
    if not name.endswith(".npy"):
        raise ValueError(
            f"{path}: the name must end in .npy (from numpy.save), .fps or .fps.gz, unless it is an index "
            "and the corpus of a search"
        )
    try:
        # Mapping refuses Python objects, so nothing is ever unpickled.
        with np.errstate(over="raise"):
            rows = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:
        # NumPy's parser lets errors of many types escape from a malformed header.
        raise ValueError(f"{path}: not a complete .npy file of numbers ({error})") from None
    # The file's size bounds the number of rows only if each row takes some bytes.
    if not rows.itemsize or 0 in rows.shape[1:]:
        raise ValueError(
            f"{path}: the rows hold no values (shape {rows.shape}, dtype {rows.dtype}); "
            "save an array with at least one feature"
        )
    return Source(rows)


def refuse_overwriting(output: Path, *inputs: Path) -> None:
    for source in inputs:
        if output.exists() and output.samefile(source):
            raise ValueError(f"{output}: the output would overwrite the input {source}; choose another")


@contextlib.contextmanager
def exiting_on_kill() -> Iterator[None]:
    """A block that `kill` or a job scheduler ends with an exception, so that unfinished files are removed."""
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    with exiting_on_kill(), whole_file(path) as stream:
        yield stream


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
    shape = found.values.shape
    offsets = found.offsets if isinstance(found, xd.Matches) else np.arange(shape[0] + 1) * shape[1]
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
