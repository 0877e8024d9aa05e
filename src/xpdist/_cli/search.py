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
from xpdist._cli.files import Source, read_source, whole_file, write_table
from xpdist._inputs.fps import require_one_type
from xpdist._inputs.reading import read
from xpdist._run.arguments import read_metric

# The library's messages name its keywords, which are replaced by the flags that do the same.
_AS_FLAGS = {
    "pad=True": "--pad",
    "device='auto'": "--device auto",
    "metric='gower'": "--metric gower",
    "metric='ruzicka'": "--metric ruzicka",
    "pass xd.Bits(packed, n_bits, bitorder=...)": "use an .fps file",
    "xd.measures()": "the list in `xpdist search --help`",
    "; convert its distances with xd.to_similarity(d, method), or use": "; use",
}


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500M or 2G")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def _parameter(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=NUMBER, such as p=3") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("queries", type=Path, metavar="QUERIES", help="a .npy, .fps or .fps.gz file")
    add("corpus", type=Path, metavar="CORPUS", nargs="?", help="likewise; if left out, the other queries")
    request = parser.add_mutually_exclusive_group(required=True).add_argument
    request("-k", type=int, help="the K nearest rows")
    request("--radius", type=float, metavar="R", help="all rows at a distance of at most R")
    request("--min-similarity", type=float, metavar="S", help="all rows with a similarity of at least S")
    default = "by default tanimoto for fingerprints, cosine for similarities, and otherwise euclidean"
    add("--metric", metavar="M", help=f"{default}. One of: {', '.join(xd.measures())}")
    add("--param", type=_parameter, action="append", default=[], metavar="NAME=NUMBER", help="such as p=3")
    add("--similarity", action="store_true", help="with -k, report similarities and not distances")
    add("--pad", action="store_true", help="with -k, accept a corpus of fewer than K rows")
    add("--device", help="cpu (the default), cuda, cuda:N, or auto for a GPU if there is one")
    add("--dtype", choices=("float32", "float64"), help="the precision; by default that of the files")
    add("--threads", type=int, metavar="N", help="by default, as many as the process's CPU limits allow")
    add("--max-memory", type=_size, metavar="SIZE", help="of scratch, such as 500M")
    add("--ignore-type", action="store_true", help="compare fingerprints whose #type= lines differ")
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
    for source in filter(None, (args.queries, args.corpus)):
        if args.output.exists() and args.output.samefile(source):
            raise ValueError(f"{args.output}: the output would overwrite the input {source}; choose another")
    if args.output.suffix.lower() not in (".npz", ".tsv"):
        raise ValueError(f"{args.output}: the output's name must end in .npz or .tsv")


def _read(args: argparse.Namespace) -> tuple[Source, Source]:
    queries = read_source(args.queries)
    corpus = queries if args.corpus is None else read_source(args.corpus)
    if not args.ignore_type:
        require_one_type([*queries.types, *corpus.types], "--ignore-type")
    if corpus.rows.ndim == 2 and queries.rows.shape == corpus.rows.shape[1:]:
        queries = Source(queries.rows[None])
    for path, rows in (args.queries, queries.rows), (args.corpus, corpus.rows):
        if rows.ndim != 2:
            raise ValueError(f"{path}: the array has shape {rows.shape}, but must be (rows, features)")
    if queries.rows.shape[1] != corpus.rows.shape[1]:
        raise ValueError(
            f"{args.queries} has rows of length {queries.rows.shape[1]}, but {args.corpus} of length "
            f"{corpus.rows.shape[1]}; they must be the same"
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
    try:
        # Rows are read under the names of their files, which any complaint about them then gives.
        given = (queries, args.queries), (corpus, args.corpus)
        operands = [read(rows, str(path)) for rows, path in given if path is not None]
        metric = read_metric(args.metric, dict(args.param), operands, _asks_similarity(args))
        with xd.config(progress=sys.stderr is not None and sys.stderr.isatty(), **options):
            if args.k is None:
                bounds = {"radius": args.radius, "min_similarity": args.min_similarity}
                return xd.within(queries, corpus, metric=metric, **bounds)
            return xd.knn(queries, corpus, k=args.k, similarity=args.similarity, pad=args.pad, metric=metric)
    except (ValueError, TypeError) as error:
        message = str(error)
        for keyword, flag in _AS_FLAGS.items():
            message = message.replace(keyword, flag)
        raise ValueError(message) from None


def run(args: argparse.Namespace) -> int:
    _check_request(args)
    queries, corpus = _read(args)
    # The file is opened first, so that a wrong path fails before a long search and not after it.
    with whole_file(args.output) if args.output else contextlib.nullcontext(sys.stdout.buffer) as stream:
        found = _search(args, queries.rows, None if args.corpus is None else corpus.rows)
        if args.output and args.output.suffix.lower() == ".npz":
            np.savez(stream, **found._asdict())
        else:
            value_name = "similarity" if _asks_similarity(args) else "distance"
            write_table(stream, found, value_name, (queries.ids, corpus.ids), args.raw_ids)
    return 0
