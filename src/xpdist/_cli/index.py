"""Prepare the rows of a file for searching, and save them as an index."""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path

import xpdist as xd
from xpdist._cli.files import FILE_HELP, is_named_as_rows, read_only_source
from xpdist._cli.measure import add_measure_arguments, chosen_measure, configured
from xpdist._cli.output import exiting_on_kill, refuse_overwriting
from xpdist._cli.table_options import add_table_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", type=Path, metavar="CORPUS", help=FILE_HELP)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", required=True, help="such as corpus.xpd")
    add_measure_arguments(parser, computes=False)
    add_table_arguments(parser)


def run(args: argparse.Namespace) -> int:
    refuse_overwriting(args.output, args.corpus)
    if is_named_as_rows(args.output):
        raise ValueError(f"{args.output}: that is a name for plain rows; choose another ending, such as .xpd")
    corpus = read_only_source(args.corpus, args)
    if corpus.ids is not None and len(set(corpus.ids)) < len(corpus.ids):
        name, count = Counter(corpus.ids).most_common(1)[0]
        raise ValueError(
            f"{args.corpus} has {count} rows with the id {name!r:.60}, but the ids of an index are "
            "distinct; rename them, or search the file itself"
        )
    with configured(args), exiting_on_kill():
        metric = chosen_measure(args, {args.corpus: corpus})
        xd.Index(corpus.rows, metric, ids=corpus.ids, copy=False).save(args.output)
    return 0
