"""Prepare the rows of a file for searching, and save them as an index."""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path

import xpdist as xd
from xpdist._cli.files import exiting_on_kill, is_named_as_rows, read_source, refuse_overwriting
from xpdist._cli.measure import add_measure_arguments, flags_for_keywords
from xpdist._inputs.fps import require_one_type
from xpdist._inputs.reading import read
from xpdist._run.arguments import read_metric


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", type=Path, metavar="CORPUS", help="a .npy, .fps or .fps.gz file")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", required=True, help="such as corpus.xpd")
    add_measure_arguments(parser, "tanimoto for fingerprints, and otherwise euclidean")


def run(args: argparse.Namespace) -> int:
    from xpdist._index.files import save_index

    refuse_overwriting(args.output, args.corpus)
    if is_named_as_rows(args.output):
        raise ValueError(f"{args.output}: that is a name for plain rows; choose another ending, such as .xpd")
    corpus = read_source(args.corpus)
    corpus.require_flat(args.corpus)
    if not args.ignore_type:
        require_one_type(corpus.types, "--ignore-type")
    if corpus.ids is not None and len(set(corpus.ids)) < len(corpus.ids):
        name, count = Counter(corpus.ids).most_common(1)[0]
        raise ValueError(
            f"{args.corpus} has {count} fingerprints with the id {name!r:.60}, but the ids of an index are "
            "distinct; rename them, or search the file itself"
        )
    with flags_for_keywords(), exiting_on_kill(), xd.config(dtype=args.dtype, threads=args.threads):
        metric = read_metric(args.metric, dict(args.param), [read(corpus.rows, str(args.corpus))], False)
        index = xd.Index(corpus.rows, metric, ids=corpus.ids, copy=False)
        save_index(index, str(args.output), corpus.types[0].text if corpus.types else None)
    return 0
