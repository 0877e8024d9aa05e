"""The options with which `index` and `search` choose a measure."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator

import xpdist as xd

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


def _parameter(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=NUMBER, such as p=3") from None


def add_measure_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    add = parser.add_argument
    add("--metric", metavar="M", help=f"by default {default}. One of: {', '.join(xd.measures())}")
    add("--param", type=_parameter, action="append", default=[], metavar="NAME=NUMBER", help="such as p=3")
    add("--dtype", choices=("float32", "float64"), help="the precision; by default that of the files")
    add("--threads", type=int, metavar="N", help="by default, as many as the process's CPU limits allow")
    add("--ignore-type", action="store_true", help="compare fingerprints whose #type= lines differ")


@contextlib.contextmanager
def flags_for_keywords() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        message = str(error)
        for keyword, flag in _AS_FLAGS.items():
            message = message.replace(keyword, flag)
        raise ValueError(message) from None
