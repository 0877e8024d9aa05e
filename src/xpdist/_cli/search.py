"""Find the neighbours of each row of one file among the rows of another."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

import xpdist as xd
from xpdist._cli.files import Source, output_file, read_corpus, read_source, refuse_overwriting, write_table
from xpdist._cli.measure import add_measure_arguments, flags_for_keywords
from xpdist._inputs.fps import require_one_type
from xpdist._inputs.reading import read
from xpdist._run.arguments import read_metric


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500M or 2G")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("queries", type=Path, metavar="QUERIES", help="a .npy, .fps or .fps.gz file")
    add(
        "corpus", type=Path, metavar="CORPUS", nargs="?", help="likewise, or an index; by default the queries"
    )
    request = parser.add_mutually_exclusive_group(required=True).add_argument
    request("-k", type=int, help="the K nearest rows")
    request("--radius", type=float, metavar="R", help="all rows at a distance of at most R")
    request("--min-similarity", type=float, metavar="S", help="all rows with a similarity of at least S")
    add_measure_arguments(
        parser, "tanimoto for fingerprints, cosine for similarities, and otherwise euclidean"
    )
    add("--similarity", action="store_true", help="with -k, report similarities and not distances")
    add("--pad", action="store_true", help="with -k, accept a corpus of fewer than K rows")
    add("--device", help="cpu (the default), cuda, cuda:N, or auto for a GPU if there is one")
    add("--max-memory", type=_size, metavar="SIZE", help="of scratch, such as 500M")
    among = parser.add_mutually_exclusive_group().add_argument
    among("--group", metavar="LABEL", help="in an index that stores groups, the one to search")
    among("--all-groups", action="store_true", help="in such an index, search all rows")
    add("--raw-ids", action="store_true", help="write ids as they are, though a spreadsheet may misread them")
    add("-o", "--output", type=Path, metavar="OUT", help="a .npz or .tsv file; by default TSV is printed")


def _check_request(args: argparse.Namespace) -> None:
    if args.similarity and args.radius is not None:
        raise ValueError("--radius bounds distances; use --min-similarity S for similarities")
    if args.pad and args.k is None:
        raise ValueError("--pad applies only to -k")
    if args.output is None:
        if sys.stdout is None:
            raise ValueError("standard output is closed; name a file with -o")
        return
    refuse_overwriting(args.output, *filter(None, (args.queries, args.corpus)))
    if args.output.suffix.lower() not in (".npz", ".tsv"):
        raise ValueError(f"{args.output}: the output's name must end in .npz or .tsv")


def _read(args: argparse.Namespace) -> tuple[Source, Source]:
    queries = read_source(args.queries)
    corpus = queries if args.corpus is None else read_corpus(args.corpus)
    if not args.ignore_type:
        require_one_type([*queries.types, *corpus.types], "--ignore-type")
    if len(corpus.shape) == 2 and queries.shape == corpus.shape[1:]:
        queries = Source(queries.rows[None])
    for path, source in (args.queries, queries), (args.corpus, corpus):
        source.require_flat(path)
    if queries.shape[1] != corpus.shape[1]:
        raise ValueError(
            f"{args.queries} has rows of length {queries.shape[1]}, but {args.corpus} of length "
            f"{corpus.shape[1]}; they must be the same"
        )
    # With no row in either file, nothing but a header vouches for the width, which some measures allocate.
    if not len(queries.rows) + len(corpus.rows) and queries.rows.shape[1] > 2**20:
        raise ValueError(
            f"{args.queries}: there are no rows to search (shape {queries.rows.shape}); add some"
        )
    return queries, corpus


def _asks_similarity(args: argparse.Namespace) -> bool:
    return args.similarity or args.min_similarity is not None


def _search(args: argparse.Namespace, queries: Any, corpus: Any) -> xd.Neighbours | xd.Matches:
    options = {name: getattr(args, name) for name in ("device", "dtype", "threads", "max_memory")}
    if args.k is None:
        name, asked = "within", {"radius": args.radius, "min_similarity": args.min_similarity}
    else:
        name, asked = "knn", {"k": args.k, "similarity": args.similarity, "pad": args.pad}
    with flags_for_keywords(), xd.config(progress=sys.stderr is not None and sys.stderr.isatty(), **options):
        asked |= _groups(args, corpus)
        if isinstance(corpus, xd.Index):
            _check_measure(args, corpus)
            return getattr(corpus, name)(queries, **asked)
        # Rows are read under the names of their files, which any complaint about them then gives.
        given = (queries, args.queries), (corpus, args.corpus)
        operands = [read(rows, str(path)) for rows, path in given if path is not None]
        metric = read_metric(args.metric, dict(args.param), operands, _asks_similarity(args))
        return getattr(xd, name)(queries, corpus, metric=metric, **asked)


def _check_measure(args: argparse.Namespace, index: xd.Index) -> None:
    """Options that the index has fixed may only repeat what it has."""
    info, dtype = index.measure.info, index._options["dtype"]
    held: dict[str, Any] = {name: getattr(index.measure, name, None) for name in info.parameters}
    is_same = (args.metric or info.name).lower() in (info.name, *info.aliases) and args.dtype in (None, dtype)
    if not is_same or not all(np.array_equal(held.get(name, ()), value) for name, value in args.param):
        raise ValueError(
            f"{args.corpus} is an index for {info.name} in {dtype}; leave out --metric, --param and --dtype, "
            "or give them to `xpdist index`"
        )


def _groups(args: argparse.Namespace, corpus: Any) -> dict[str, Any]:
    stored = corpus._state.store.groups if isinstance(corpus, xd.Index) else None
    if stored is None:
        if args.group is not None or args.all_groups:
            raise ValueError("--group and --all-groups apply only to an index that stores groups")
        return {}
    if args.group is None:
        if not args.all_groups:
            raise ValueError(f"{args.corpus} stores groups; give --group LABEL, or --all-groups")
        return {"groups": False}
    labels = [label for label in stored.labels.array.tolist() if str(label) == args.group]
    if len(labels) != 1:
        raise ValueError(f"{args.corpus} has {len(labels)} groups called {args.group!r}; name exactly one")
    return {"groups": labels[0]}


def run(args: argparse.Namespace) -> int:
    _check_request(args)
    queries, corpus = _read(args)
    # The file is opened first, so that a wrong path fails before a long search and not after it.
    with output_file(args.output) if args.output else contextlib.nullcontext(sys.stdout.buffer) as stream:
        found = _search(args, queries.rows, None if args.corpus is None else corpus.rows)
        if args.output and args.output.suffix.lower() == ".npz":
            np.savez(stream, **found._asdict())
        else:
            value_name = "similarity" if _asks_similarity(args) else "distance"
            write_table(stream, found, value_name, (queries.ids, corpus.ids), args.raw_ids)
    return 0
