"""Put the rows of a file into clusters, and list the cluster of each."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

import xpdist as xd
from xpdist._cli.files import FILE_HELP, read_only_source
from xpdist._cli.measure import add_measure_arguments, chosen_measure, configured
from xpdist._cli.output import add_row_output_arguments, output_stream, write_rows
from xpdist._cli.table_options import add_table_arguments
from xpdist._inputs.labels import HostArray

_METHODS = {
    "butina": ("radius", "min_similarity"),
    "dbscan": ("radius", "min_similarity", "min_samples"),
    "hdbscan": ("min_cluster_size", "min_samples"),
    "kmeans": ("k", "seed"),
    "kmedoids": ("k", "seed"),
}
_FLAGS = {
    "k": ("-k", int, "the number of clusters"),
    "seed": ("--seed", int, "decides the start; by default 0"),
    "radius": ("--radius", float, "rows are neighbours at up to this distance"),
    "min_similarity": ("--min-similarity", float, "rows are neighbours from this similarity up"),
    "min_samples": ("--min-samples", int, "the neighbours of a core row, itself included"),
    "min_cluster_size": ("--min-cluster-size", int, "by default 5"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("method", choices=_METHODS)
    parser.add_argument("data", type=Path, metavar="FILE", help=FILE_HELP)
    for name, (flag, kind, meaning) in _FLAGS.items():
        methods = ", ".join(method for method, names in _METHODS.items() if name in names)
        parser.add_argument(flag, type=kind, metavar="N", help=f"{meaning} ({methods})")
    parser.add_argument("--silhouette", action="store_true", help="add how well each row fits its cluster")
    add_measure_arguments(parser)
    add_table_arguments(parser)
    add_row_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    asked, own = {n: getattr(args, n) for n in _FLAGS if getattr(args, n) is not None}, _METHODS[args.method]
    if strays := [name for name in asked if name not in own]:
        raise ValueError(f"{_FLAGS[strays[0]][0]} does not apply to {args.method}")
    needed = [name for name in own if name in ("k", "radius", "min_similarity")]
    if needed and len(asked.keys() & needed) != 1:
        raise ValueError(f"{args.method} needs {' or else '.join(_FLAGS[name][0] for name in needed)}")
    if args.method == "kmeans" and args.metric is None:
        args.metric = "euclidean"
    source = read_only_source(args.data, args)
    with output_stream(args, args.data) as stream, configured(args):
        metric = chosen_measure(args, {args.data: source}, "min_similarity" in asked)
        found = getattr(xd.cluster, args.method)(source.rows, metric=metric, **asked)._asdict()
        columns = {"row": np.arange(len(source.rows)), "cluster": found["labels"]}
        if (centres := found.get("medoids", found.get("indices"))) is not None:
            columns["centre"] = centres[found["labels"]]
        columns |= {
            n: found[key] for n, key in (("core", "core"), ("probability", "probabilities")) if key in found
        }
        if args.silhouette:
            # A poor choice of bound leaves nothing to compare, which should not cost the user the result.
            columns["silhouette"] = np.full(len(source.rows), np.nan)
            if found["labels"].max(initial=0) > 0:
                columns["silhouette"] = xd.cluster.silhouette(source.rows, found["labels"], metric)
        write_rows(stream, args, source, columns)
    if args.output is not None:
        print(_summary(columns["cluster"], columns.get("silhouette")))
    return 0


def _summary(labels: HostArray, silhouettes: HostArray | None) -> str:
    """One line, by which to compare runs with other settings."""
    sizes = np.unique(labels[labels >= 0], return_counts=True)[1]
    facts = [f"{len(sizes):,} cluster{'s' * (len(sizes) != 1)}"]
    if len(sizes):
        facts[0] += f" of {' to '.join(f'{size:,}' for size in sorted({sizes.min(), sizes.max()}))} rows"
    if noise := len(labels) - sizes.sum():
        facts.append(f"{noise:,} in no cluster")
    if silhouettes is not None and len(sizes) > 1:
        facts.append(f"mean silhouette {silhouettes[labels >= 0].mean():.3f}")
    return ", ".join(facts)
