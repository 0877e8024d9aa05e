"""The options with which commands choose a measure."""

from __future__ import annotations

import argparse
import re
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import xpdist as xd
from xpdist._cli.files import Source
from xpdist._cli.table_options import GOWER_ONLY, gower_arguments, named_number
from xpdist._inputs.reading import read
from xpdist._run.arguments import read_metric

# The library's messages name its keywords, which are replaced by the flags that do the same.
_AS_FLAGS = {
    "pad=True": "--pad",
    "device='auto'": "--device auto",
    "metric='gower'": "--metric gower",
    "metric='ruzicka'": "--metric ruzicka",
    "pass xd.Bits(packed, n_bits, bitorder=...)": "use an .fps file",
    "metric='euclidean' or 'cosine'": "--metric euclidean or cosine",
    "read_fps(ignore_type=True)": "--ignore-type",
    "xd.cluster.": "xpdist cluster ",
    "fill their gaps with xd.impute": "fill their gaps",
    "drop or convert the column": "--ignore the column",
    "replace it by NaN": "leave the cell empty",
    "xd.measures()": "the list in `xpdist search --help`",
    "; convert its distances with xd.to_similarity(d, method), or use": "; use",
    "Convert the column to dates, giving its format and missing values": "Write them like 2024-03-09",
    "convert the column, with null for a marker such as 'NA',": "give --decimal or --missing, rewrite them,",
    "add it in ordinal=": "add it to --ordinal",
    "xd.Gower(ignore=[...])": "--ignore",
    "xd.Gower takes ignore=[...] or numeric=[...] for it": "--ignore '' leaves out a column with no name",
}
_DECLARATION = re.compile(r"(?:xd\.Gower\()?(nominal|numeric|ignore)=\[('.*?'|\".*?\")\]\)?")


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500M or 2G")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def add_measure_arguments(parser: argparse.ArgumentParser, computes: bool = True) -> None:
    add = parser.add_argument_group("measure").add_argument
    default = "gower for tables, tanimoto for fingerprints, cosine for similarities, and otherwise euclidean"
    add("--metric", metavar="M", help=f"by default {default}. One of: {', '.join(xd.measures())}")
    add("--param", type=named_number, action="append", default=[], metavar="NAME=NUMBER", help="such as p=3")
    add("--dtype", choices=("float32", "float64"), help="the precision; by default that of the files")
    add("--threads", type=int, metavar="N", help="by default, as many as the process's CPU limits allow")
    add("--ignore-type", action="store_true", help="compare fingerprints whose #type= lines differ")
    if computes:
        add("--device", help="cpu (the default), cuda, cuda:N, or auto for a GPU if there is one")
        add("--max-memory", type=_size, metavar="SIZE", help="of scratch, such as 500M")


def chosen_measure(
    args: argparse.Namespace, sources: dict[Path, Source], similarity: bool = False
) -> xd.Measure:
    metric: Any = args.metric
    params = dict(args.param)
    if metric is None and "p" not in params and any(source.is_table for source in sources.values()):
        metric = "gower"
    if str(metric).lower() == "gower":
        params |= gower_arguments(args)
    elif flags := [name for name in GOWER_ONLY if getattr(args, name)]:
        raise ValueError(f"--{flags[0]} applies only to --metric gower")
    # Rows are read under the names of their files, which any complaint about them then gives.
    operands = [read(own.rows, str(path)) for path, own in sources.items()]
    return reaching_the_bound(args, read_metric(metric, params, operands, similarity))


def reaching_the_bound(args: argparse.Namespace, measure: xd.Measure) -> xd.Measure:
    """A percentage given as a similarity would silently match nothing."""
    least = getattr(args, "min_similarity", None)
    if least is not None and measure.distance_at(least) < measure.info.range[0]:
        raise ValueError(
            f"--min-similarity {least:g} is more than {measure.info.name} can give; give a share, such as 0.7"
        )
    return measure


def in_flags(message: str) -> str:
    for keyword, flag in _AS_FLAGS.items():
        message = message.replace(keyword, flag)
    return _DECLARATION.sub(r"--\1 \2", message)


def configured(args: argparse.Namespace) -> AbstractContextManager[None]:
    """A block in which the library's calls follow the options."""
    options = {name: getattr(args, name, None) for name in ("device", "dtype", "threads", "max_memory")}
    return xd.config(progress=sys.stderr is not None and sys.stderr.isatty(), **options)
