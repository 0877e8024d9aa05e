"""Reading rows from files of any format."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import xpdist as xd
from xpdist._cli.table_options import check_columns
from xpdist._inputs.labels import HostArray

FILE_HELP = "a .csv, .tsv, .parquet, .npy or .fps file"
_TABLES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
_ARRAYS = (".npy", ".fps", ".fps.gz")


class Source(NamedTuple):
    rows: Any
    """An array, `Bits`, an Arrow table or an `Index`."""
    ids: HostArray | None = None
    """Strings, as objects."""
    header: Sequence[str] = ()
    """The names of all columns in the file, if it is a table."""
    whole: Any = None
    """All of those columns as an Arrow table, if the output is to repeat them."""

    @property
    def is_table(self) -> bool:
        return hasattr(self.rows, "column_names")

    @property
    def shape(self) -> tuple[int, ...]:
        if not isinstance(self.rows, xd.Index):
            return self.rows.shape
        *lead, _, width = self.rows._segments[0].rows.shape
        return (*lead, len(self.rows), width)

    def require_flat(self, path: Path) -> None:
        if len(self.shape) != 2:
            raise ValueError(f"{path}: the array has shape {self.shape}, but must be (rows, features)")


def tables_extra(path: Path) -> Any:
    """The module that reads and writes tables, whose libraries are optional."""
    try:
        return importlib.import_module("xpdist._cli.tables")
    except ModuleNotFoundError as error:
        raise ValueError(f"{path}: tables need {error.name}; run pip install 'xpdist[tables]'") from None


def is_named_as_rows(path: Path) -> bool:
    return path.name.lower().endswith(_TABLES + _ARRAYS)


def _is_archive(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"PK\3\4"


def read_only_source(path: Path, args: argparse.Namespace, strict: bool = True) -> Source:
    """The rows of a command that takes one file."""
    source = read_source(path, args, strict=strict)
    source.require_flat(path)
    check_columns(args, source.header)
    if getattr(args, "with_columns", False) and source.whole is None:
        raise ValueError("--with-columns applies only to tables")
    return source


def read_corpus(path: Path, args: argparse.Namespace) -> Source:
    """As `read_source`, except that an archive is an index unless it is named as an array."""
    if path.name.lower().endswith(_ARRAYS) or not _is_archive(path):
        return read_source(path, args)
    if not isinstance(index := xd.load(path, mmap=True), xd.Index):
        raise ValueError(f"{path} holds a measure or a transform, but the corpus must be rows or an index")
    origin, store = index._origin, index._state.store
    assert origin is not None
    origin.verify()
    return Source(index, index.ids.astype(object) if store.has_names else None)


def read_source(path: Path, args: argparse.Namespace, corpus: Any = None, strict: bool = True) -> Source:
    """A table of queries is read to suit its `corpus`. Unless `strict`, doubts about its cells are notes."""
    name = path.name.lower()
    if name.endswith(_TABLES):
        return tables_extra(path).read_table(path, args, corpus, strict)
    if name.endswith((".fps", ".fps.gz")):
        bits, ids = xd.read_fps(path, ignore_type=getattr(args, "ignore_type", False))
        return Source(bits, np.array(ids, object))
    if not name.endswith(".npy"):
        raise ValueError(
            f"{path}: the name must end in one of {', '.join(_ARRAYS + _TABLES)}, unless it is an index "
            "and the corpus of a search"
        )
    try:
        # Mapping refuses Python objects, so nothing is ever unpickled.
        with np.errstate(over="raise"):
            rows = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:
        # NumPy's parser lets errors of many types escape from a malformed header.
        raise ValueError(f"{path}: not a complete .npy file of numbers ({error})") from None
    # The file's size bounds the number of rows only if each row takes some bytes.
    if not rows.itemsize or 0 in rows.shape[1:]:
        raise ValueError(
            f"{path}: the rows hold no values (shape {rows.shape}, dtype {rows.dtype}); "
            "save an array with at least one feature"
        )
    return Source(rows)
