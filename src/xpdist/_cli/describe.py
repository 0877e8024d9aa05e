"""Give the type of each column of a file, and the statistics that are meaningful for it."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

import xpdist as xd
from xpdist._cli.files import FILE_HELP, read_only_source, tables_extra
from xpdist._cli.measure import configured, in_flags
from xpdist._cli.output import add_output_arguments, output_format, output_stream, write_table
from xpdist._cli.table_options import add_table_arguments

_STATISTICS = ("mode", "mean", "std", "min", "q1", "median", "q3", "max")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="FILE", help=FILE_HELP)
    parser.add_argument("--by", metavar="COLUMN", help="describe the rows of each of its labels apart")
    add_table_arguments(parser)
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.weight:
        raise ValueError("--weight weighs a column in a distance and does not weigh statistics; leave it out")
    rows = read_only_source(args.data, args, strict=False).rows
    with output_stream(args, args.data) as stream, configured(args):
        found = xd.describe(rows, by=args.by, nominal=args.nominal, ordinal=dict(args.ordinal))
        found.notes[:] = map(in_flags, found.notes)
        if args.output is None:
            stream.write(f"{found}\n".encode())
            return 0
        extra, frame = tables_extra(args.output), found.to_frame("pyarrow")
        if output_format(args) == ".parquet":
            extra.pq.write_table(frame, stream)
            return 0
        # Arrow holds mixed values as text, in which a negative number would be guarded as a formula.
        groups = [found] if args.by is None else found.values()
        values = [(own.modes and own.modes[0], *own[4:]) for group in groups for own in group.values()]
        columns = frame.to_pydict() | dict(zip(_STATISTICS, zip(*values, strict=True), strict=False))
        write_table(stream, args, [{name: np.array(own, object) for name, own in columns.items()}])
    return 0
