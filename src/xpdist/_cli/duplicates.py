"""List the groups of rows in a file that are equal, or nearly so."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

import xpdist as xd
from xpdist._cli.files import FILE_HELP, read_only_source
from xpdist._cli.measure import add_measure_arguments, chosen_measure, configured
from xpdist._cli.output import add_row_output_arguments, output_stream, write_rows
from xpdist._cli.table_options import GOWER_ONLY, add_table_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="FILE", help=FILE_HELP)
    parser.add_argument("--radius", type=float, default=0, metavar="R", help="link rows at most R apart")
    add_measure_arguments(parser)
    add_table_arguments(parser)
    add_row_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # Equal rows are found without a measure, in far less time and whatever the columns' kinds are.
    measures = any(getattr(args, name) for name in ("radius", "metric", "param", *GOWER_ONLY))
    source = read_only_source(args.data, args, strict=measures)
    with output_stream(args, args.data) as stream, configured(args):
        metric = chosen_measure(args, {args.data: source}) if measures else None
        groups = xd.duplicates(source.rows, args.radius, metric)
        numbers = np.repeat(np.arange(len(groups)), list(map(len, groups)))
        write_rows(stream, args, source, {"group": numbers, "row": np.concatenate([numbers[:0], *groups])})
    return 0
