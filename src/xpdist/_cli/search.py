"""Find the neighbours of each row of one file among the rows of another."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import xpdist as xd
from xpdist._cli.files import FILE_HELP, Source, read_corpus, read_source
from xpdist._cli.measure import add_measure_arguments, chosen_measure, configured, reaching_the_bound
from xpdist._cli.output import (
    TABLE_FORMATS,
    add_output_arguments,
    line_spans,
    output_format,
    output_stream,
    write_table,
)
from xpdist._cli.table_options import add_table_arguments, check_columns, gower_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("queries", type=Path, metavar="QUERIES", help=FILE_HELP)
    add(
        "corpus", type=Path, metavar="CORPUS", nargs="?", help="likewise, or an index; by default the queries"
    )
    add("-k", type=int, help="the K nearest rows; with a bound, at most K of those within it")
    request = parser.add_mutually_exclusive_group().add_argument
    request("--radius", type=float, metavar="R", help="all rows at a distance of at most R")
    request("--min-similarity", type=float, metavar="S", help="all rows with a similarity of at least S")
    add("--similarity", action="store_true", help="with -k, report similarities and not distances")
    add("--recall", type=float, metavar="SHARE", help="skip rows, but find this share of the neighbours")
    add("--pad", action="store_true", help="with -k, accept a corpus of fewer than K rows")
    among = parser.add_mutually_exclusive_group().add_argument
    among("--group", metavar="LABEL", help="in an index that stores groups, the one to search")
    among("--all-groups", action="store_true", help="in such an index, search all rows")
    add_measure_arguments(parser)
    add_table_arguments(parser)
    add_output_arguments(parser, (*TABLE_FORMATS, ".npz"))


def _check_request(args: argparse.Namespace) -> None:
    if args.k is None and args.radius is None and args.min_similarity is None:
        args.parser.error("one of the arguments -k --radius --min-similarity is required")
    if args.similarity and args.radius is not None:
        raise ValueError("--radius bounds distances; use --min-similarity S for similarities")
    if args.pad and args.k is None:
        raise ValueError("--pad applies only to -k")


def _read(args: argparse.Namespace) -> tuple[Source, Source]:
    corpus = read_corpus(args.corpus, args) if args.corpus else read_source(args.queries, args)
    queries = read_source(args.queries, args, corpus.rows) if args.corpus else corpus
    check_columns(args, list(dict.fromkeys([*queries.header, *corpus.header])))
    if len(corpus.shape) == 2 and queries.shape == corpus.shape[1:]:
        queries = Source(queries.rows[None])
    for path, source in (args.queries, queries), (args.corpus, corpus):
        source.require_flat(path)
    # The library matches the columns of tables by name, and names any that one of them lacks.
    if queries.shape[1] != corpus.shape[1] and not queries.is_table:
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


def _search(args: argparse.Namespace, queries: Source, corpus: Source) -> xd.Neighbours | xd.Matches:
    name, asked = "within", {"radius": args.radius, "min_similarity": args.min_similarity}
    if args.k is not None:
        name, asked = "knn", asked | {"k": args.k, "similarity": _asks_similarity(args), "pad": args.pad}
    with configured(args):
        asked |= _groups(args, corpus.rows) | {"recall": args.recall}
        if isinstance(corpus.rows, xd.Index):
            _check_measure(args, corpus.rows)
            return getattr(corpus.rows, name)(queries.rows, **asked)
        sources = {args.queries: queries, args.corpus or args.queries: corpus}
        metric = chosen_measure(args, sources, _asks_similarity(args))
        return getattr(xd, name)(queries.rows, corpus.rows if args.corpus else None, metric=metric, **asked)


def _check_measure(args: argparse.Namespace, index: xd.Index) -> None:
    """Options that the index has fixed may only repeat what it has."""
    if gower_arguments(args):
        raise ValueError(f"{args.corpus} is an index; give the columns' kinds to `xpdist index` alone")
    info, dtype = reaching_the_bound(args, index.measure).info, index._options["dtype"]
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


def _lines(found: xd.Neighbours | xd.Matches, value_name: str, *sources: Source) -> Iterator[dict[str, Any]]:
    """A line for each match, with the ids of the queries and of the corpus where there are any."""
    values, indices, shape = found.values.ravel(), found.indices.ravel(), found.values.shape
    offsets = found.offsets if isinstance(found, xd.Matches) else np.arange(shape[0] + 1) * shape[1]
    for span in line_spans(len(values)):
        places = span.start + np.flatnonzero(indices[span] >= 0)
        rows = {"query": np.searchsorted(offsets, places, side="right") - 1, "neighbour": indices[places]}
        sides = zip(rows, sources, strict=True)
        ids = {f"{side}_id": own.ids[rows[side]] for side, own in sides if own.ids is not None}
        yield {**rows, value_name: values[places], **ids}


def run(args: argparse.Namespace) -> int:
    _check_request(args)
    sources = _read(args)
    with output_stream(args, *filter(None, (args.queries, args.corpus))) as stream:
        found = _search(args, *sources)
        if output_format(args) == ".npz":
            np.savez(stream, **found._asdict())
        else:
            value_name = "similarity" if _asks_similarity(args) else "distance"
            write_table(stream, args, _lines(found, value_name, *sources))
    if args.recall is not None and sys.stderr is not None:
        print(f"measured recall: {found.recall:.4f}", file=sys.stderr)
    return 0
