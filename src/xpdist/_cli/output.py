"""Writing results: whole or not at all, never over an input, and so that spreadsheets keep text as text."""

from __future__ import annotations

import argparse
import contextlib
import functools
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from datetime import date, time
from numbers import Number
from pathlib import Path
from typing import Any, BinaryIO

from xpdist._base.whole_file import whole_file
from xpdist._cli.files import Source, tables_extra

TABLE_FORMATS = (".tsv", ".csv", ".parquet")
LINES_AT_A_TIME = 2**16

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


def add_output_arguments(parser: argparse.ArgumentParser, formats: tuple[str, ...] = TABLE_FORMATS) -> Any:
    add = (group := parser.add_argument_group("output")).add_argument
    add("-o", "--output", type=Path, metavar="OUT", help=f"{', '.join(formats)}; by default it is printed")
    add("--raw-ids", action="store_true", help="write text as it is, though a spreadsheet may misread it")
    parser.set_defaults(formats=formats)
    return group


def add_row_output_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command whose lines are rows of its input."""
    meaning = "repeat all columns of the table in each line"
    add_output_arguments(parser).add_argument("--with-columns", action="store_true", help=meaning)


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


def output_format(args: argparse.Namespace) -> str:
    return args.output.suffix.lower() if args.output else ".tsv"


@contextlib.contextmanager
def output_stream(args: argparse.Namespace, *inputs: Path) -> Iterator[BinaryIO]:
    """A command opens this before it computes, so that a wrong path fails before long work."""
    if args.output is None:
        if sys.stdout is None:
            raise ValueError("standard output is closed; name a file with -o")
        yield sys.stdout.buffer
        return
    refuse_overwriting(args.output, *inputs)
    if output_format(args) not in args.formats:
        raise ValueError(f"{args.output}: the output's name must end in one of {', '.join(args.formats)}")
    if output_format(args) == ".parquet":
        tables_extra(args.output)
    with exiting_on_kill(), whole_file(args.output) as stream:
        yield stream


def as_text_cell(text: str, delimiter: str = "\t", raw: bool = False) -> str:
    """`text`, after an apostrophe if a spreadsheet would run it, or change it into a number or a date."""
    text = f"'{text}" if not raw and _MISREAD.fullmatch(text) else text
    # In many countries a spreadsheet splits CSV at semicolons, after which a formula could begin.
    special = '[",;\t\r\n]' if delimiter == "," else "[\t\r\n]" if raw else '["\t\r\n]'
    return '"' + text.replace('"', '""') + '"' if re.search(special, text) else text


def unguarded(cell: str) -> str:
    """`cell` without the apostrophe that `as_text_cell` would have put before the rest of it."""
    return cell[1:] if cell.startswith("'") and _MISREAD.fullmatch(cell[1:]) else cell


def write_table(stream: BinaryIO, args: argparse.Namespace, parts: Iterable[dict[str, Any]]) -> None:
    """Writes one or more `parts`, each with the same NumPy or Arrow columns for some further lines."""
    if output_format(args) == ".parquet":
        tables_extra(args.output).write_parquet(stream, parts)
        return
    delimiter = "," if output_format(args) == ".csv" else "\t"
    text_cell = functools.cache(lambda text: as_text_cell(text, delimiter, args.raw_ids))

    def cell(value: Any) -> str:
        if isinstance(value, Number | date | time):
            return str(value)
        return "" if value is None else text_cell(str(value))

    def cells(column: Any) -> Iterable[str]:
        if hasattr(column, "to_pylist"):
            return map(cell, column.to_pylist())
        if column.dtype == object:
            return map(cell, column)
        # NumPy spells each float with the fewest digits that read back exactly in its dtype.
        return column.astype(str).tolist() if column.dtype.kind == "f" else map(str, column.tolist())

    for number, part in enumerate(parts):
        lines = [delimiter.join(map(text_cell, part))] if number == 0 else []
        lines += map(delimiter.join, zip(*map(cells, part.values()), strict=True))
        stream.write("\n".join([*lines, ""]).encode())


def write_rows(stream: BinaryIO, args: argparse.Namespace, source: Source, columns: dict[str, Any]) -> None:
    """Writes `columns`, of which "row" numbers rows of `source`, and then those rows or their ids."""
    columns = dict(columns)
    if source.whole is not None:
        for name, column in zip(source.header, source.whole.take(columns["row"]).columns, strict=True):
            # The table may be the output of an earlier run, with its own "row" and "cluster".
            while name in columns:
                name += "_"
            columns[name] = column
    elif source.ids is not None:
        columns["id"] = source.ids[columns["row"]]
    write_table(
        stream, args, ({n: own[s] for n, own in columns.items()} for s in line_spans(len(columns["row"])))
    )


def line_spans(count: int) -> Iterator[slice]:
    """There is always one, so that a result with no lines still has its header."""
    return (slice(start, start + LINES_AT_A_TIME) for start in range(0, count or 1, LINES_AT_A_TIME))
