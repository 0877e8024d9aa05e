"""The options that say how to read a table, and what its columns are."""

from __future__ import annotations

import argparse
import codecs
import csv
from collections.abc import Sequence
from typing import Any

from xpdist._measures.gower.declarations import places_of

GOWER_ONLY = ("ordinal", "asymmetric", "log", "weight")
_KINDS = {
    "ignore": "columns to leave out",
    "nominal": "labels, which are equal or not, even if they look like numbers",
    "numeric": "amounts, even if they look like labels, as 007 does",
    "log": "amounts that are compared by their logarithms",
    "asymmetric": "traits (1, true or yes), which do not count for two rows that both lack them",
}


def _list(text: str) -> list[str]:
    return next(csv.reader([text])) or [""]


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is no encoding, such as cp1252 or utf-16") from None
    return codecs.lookup(name).name


def _levels(text: str) -> tuple[str, list[str]]:
    name, _, levels = text.partition("=")
    if not levels:
        raise argparse.ArgumentTypeError(f"{text!r} is not COLUMN=LEVELS, such as size=small,medium,large")
    return name, _list(levels)


def named_number(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        return name, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=NUMBER, such as p=3") from None


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("columns of a table").add_argument
    add("--id", metavar="COLUMN", help="names the rows in the output, and is not compared")
    for kind, meaning in _KINDS.items():
        add(f"--{kind}", type=_list, action="extend", default=[], metavar="A,B", help=meaning)
    add("--ordinal", type=_levels, action="append", default=[], metavar="A=LOW,HIGH", help="levels in order")
    add("--weight", type=named_number, action="append", default=[], metavar="A=NUMBER", help="by default 1")
    add = parser.add_argument_group("reading CSV and TSV").add_argument
    add("--missing", type=_list, action="extend", metavar="NA,...", help="what marks a missing value")
    add("--decimal", choices=".,", default=".", metavar="MARK", help="a point (the default) or a comma")
    add("--delimiter", metavar="MARK", help="by default it is detected; '\\t' is a tab")
    add("--skip", type=int, default=0, metavar="N", help="the number of lines above the table")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first line names the columns")
    add("--quotes", action=argparse.BooleanOptionalAction, help="whether double quotes enclose cells")
    add("--encoding", type=_encoding, default="utf-8", metavar="NAME", help="such as cp1252 or utf-16")


def declared_kinds(args: argparse.Namespace) -> dict[str, str]:
    lists = {kind: getattr(args, kind) for kind in _KINDS} | {"ordinal": dict(args.ordinal)}
    kinds = {} if args.id is None else {args.id: "id"}
    for kind, names in lists.items():
        for name in names:
            if kinds.setdefault(name, kind) != kind:
                raise ValueError(f"column {name!r} is given to both --{kinds[name]} and --{kind}; keep one")
    return kinds


def check_columns(args: argparse.Namespace, header: Sequence[str]) -> None:
    """Raises unless each column that an option names is in `header`."""
    flags = declared_kinds(args) | dict.fromkeys(dict(args.weight), "weight")
    flags |= {} if getattr(args, "by", None) is None else {args.by: "by"}
    for name, flag in flags.items():
        if not header:
            raise ValueError(f"--{flag} applies only to tables")
        places_of(f"--{flag}", [name], header, named=True)


def gower_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Those of `xd.Gower` that were given. Ignored columns are left out when a table is read."""
    given = {kind: getattr(args, kind) for kind in _KINDS if kind != "ignore"}
    given |= {"ordinal": dict(args.ordinal), "weights": dict(args.weight)}
    return {name: value for name, value in given.items() if value}
