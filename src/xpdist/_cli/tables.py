"""Reading and writing tables with the libraries of the `tables` extra."""

from __future__ import annotations

import argparse
import contextlib
import glob
import gzip
import itertools
import re
import shutil
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import xpdist as xd
from xpdist._cli.cells import NUMBER, respelled, tidied, typed
from xpdist._cli.files import Source
from xpdist._cli.output import unguarded
from xpdist._cli.table_options import declared_kinds

# DuckDB detects the delimiter and the line ends. Its other guesses would drop lines, add columns from the
# names of folders, or settle whether 01/02/2024 is in January.
_FIXED: dict[str, Any] = {"header": False, "all_varchar": True, "hive_partitioning": False, "comment": ""}
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_CONTENTS = {"text": "text", "booleans": "boolean"}
_OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


def read_table(path: Path, args: argparse.Namespace, corpus: Any, strict: bool) -> Source:
    path.open("rb").close()
    is_text, kinds, doubts = path.suffix.lower() != ".parquet", declared_kinds(args), list[str]()
    try:
        table = _named(_cells(path, args), args, doubts) if is_text else pq.ParquetFile(path).read()
        header, known = table.column_names, _kinds_in(corpus)
        if repeated := [name for name, count in Counter(header).items() if count > 1]:
            raise ValueError(f"more than one column is named {repeated[0]!r}; rename the others")
        # An index keeps no trace of the columns that it left out, so its queries may have any others.
        wanted = known if known and isinstance(corpus, xd.Index) else header
        columns = {n: table[n] for n in header if n in wanted and kinds.get(n) not in ("id", "ignore")}
        if not columns:
            raise ValueError("it has none of the columns to compare")
        saved = table.schema.pandas_metadata or {}
        fields = {own["field_name"]: own for own in saved.get("columns", ())}
        for name, column in columns.items():
            if is_text:
                columns[name] = typed(name, column, known.get(name) or kinds.get(name), args, doubts)
            elif kinds.get(name) == "ordinal":
                columns[name] = column.cast(pa.string())
            elif name not in kinds:
                is_index = name in saved.get("index_columns", ())
                columns[name] = _as_in_pandas(name, column, fields.get(name, {}), is_index, doubts)
            if kinds.get(name) == "nominal" and pa.types.is_primitive(columns[name].type):
                # Measures of amounts refuse categories, even those that are spelled as numbers.
                columns[name] = columns[name].dictionary_encode()
        if doubts and strict:
            raise ValueError(doubts[0])
        ids = table[args.id].cast(pa.string()).fill_null("").to_numpy() if args.id in header else None
        rows = pa.table(columns)
        if rows.num_columns == 1 and hasattr(rows[0].type, "value_field"):
            rows = np.stack(rows[0].to_numpy())
        whole = table if getattr(args, "with_columns", False) else None
        if whole is not None and is_text:
            whole = _whole(table, {n: own for n, own in columns.items() if kinds.get(n) != "nominal"}, args)
    except (ValueError, OSError, pa.ArrowException) as error:
        raise ValueError(f"{path}: {error}") from None
    if args.id is None and corpus is None:
        for name in [name for name, own in columns.items() if name not in kinds and _names_rows(own)][:1]:
            doubts.append(f"column {name!r} differs in every row; if it names them, give --id {name!r}")
    for doubt in doubts if sys.stderr is not None else ():
        print(f"xpdist: note: {doubt}", file=sys.stderr)
    return Source(rows, ids, header=header, whole=whole)


def _names_rows(column: Any) -> bool:
    """Whether `column` holds distinct text or rising integers, in too many rows for that to be chance."""
    if len(column) < 20 or column.null_count:
        return False
    if pa.types.is_integer(column.type):
        return pc.all(pc.less(column[:-1], column[1:])).as_py()
    # The first rows rule out nearly every column of labels.
    return column.type in _TEXT and all(len(own.unique()) == len(own) for own in (column[:256], column))


def _as_in_pandas(name: str, column: Any, own: dict[str, Any], is_index: bool, doubts: list[str]) -> Any:
    """What Parquet's types do not keep of a column, from its `own` entry in the metadata of pandas."""
    if is_index:
        doubts.append(f"column {name!r} is a saved index; give --id, --ignore, --numeric or --nominal for it")
    if own.get("pandas_type") != "categorical" or pa.types.is_dictionary(column.type):
        return column
    if own["metadata"]["ordered"]:
        doubts.append(f"column {name!r} has lost the order of its categories; give --ordinal or --nominal")
    return column.dictionary_encode()


def _whole(table: pa.Table, values: dict[str, Any], args: argparse.Namespace) -> pa.Table:
    """All columns of `table`: the `values` that were compared, and text unless a type spells it the same."""
    columns = {name: table[name] for name in table.column_names} | values
    for name in columns.keys() - values.keys() - {args.id}:
        own = typed(name, table[name], None, args, [])
        if own.cast(pa.string()).fill_null("").equals(table[name].fill_null("")):
            columns[name] = own
    return pa.table(columns)


@contextlib.contextmanager
def _in_utf8(path: Path, encoding: str) -> Iterator[Path]:
    """DuckDB would have to download an extension for most other encodings."""
    if encoding == "utf-8":
        yield path.resolve()
        return
    opened = gzip.open if path.suffix.lower() == ".gz" else open
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "table.csv").resolve()
        with (
            opened(path, "rt", encoding=encoding, newline="") as text,
            copy.open("w", encoding="utf-8", newline="") as target,
        ):
            try:
                shutil.copyfileobj(text, target)
            except (UnicodeError, EOFError, zlib.error) as error:
                raise ValueError(f"it cannot be read as {encoding} ({error}); check --encoding") from None
        yield copy


def _cells(path: Path, args: argparse.Namespace) -> pa.Table:
    """All lines of the file, the header too, as text."""
    config, quote = _OFFLINE | {"temp_directory": ""}, "" if args.quotes is False else '"'
    with _in_utf8(path, args.encoding) as path, duckdb.connect(config=config) as connection:
        pattern = glob.escape(str(path))
        connection.execute("SET allowed_paths = ?", [[str(path), pattern]])
        connection.execute("SET enable_external_access = false; SET enable_progress_bar = false")
        try:
            given = _FIXED | {"skip": args.skip, "quote": quote, "escape": quote}
            given |= {} if args.delimiter is None else {"delim": args.delimiter}
            query = f"FROM read_csv($path, {', '.join(f'{name} = ${name}' for name in given)})"
            return connection.sql(query, params=given | {"path": pattern}).to_arrow_table()
        except duckdb.Error as error:
            # The rest of DuckDB's message is about its own options.
            cause = re.split(r"\n+(?:Possible|The search space)", str(error).partition(": ")[2])[0]
            fix = "check its line ends, numbers of cells and quotes, or give --no-quotes"
            fix = "give --encoding, such as cp1252 for Excel's CSV" if "encod" in cause else fix
            raise ValueError(f"{cause.rstrip('. ')}; {fix}") from None


def _named(cells: pa.Table, args: argparse.Namespace, doubts: list[str]) -> pa.Table:
    """`cells` under their header, without the rows and the nameless columns that are empty."""
    for column in cells.columns if args.quotes is None else ():
        if (row := pc.index(pc.match_substring_regex(column, r"\t.*[\r\n]|[\r\n].*\t"), True).as_py()) >= 0:
            doubts.append(
                f"the cell {column[row].as_py()!r:.60} spans lines of cells; give --no-quotes if its quotes "
                "are part of the text, or else --quotes"
            )
    cells = pa.table(list(map(_without_guards, cells.columns)), cells.column_names)
    if cells.num_columns == 1:
        _refuse_uneven_lines(cells[0][: 2**15].fill_null("").to_pylist(), args)
    filled = [pc.not_equal(pc.utf8_trim_whitespace(column), "").fill_null(False) for column in cells.columns]
    kept = np.flatnonzero(np.any(filled, axis=0))
    if not len(kept):
        raise ValueError("the file is empty")
    names = tidied(pa.array([column[kept[0]] for column in cells.columns])).fill_null("").to_pylist()
    if args.delimiter is None and (mark := re.search("[;\t]", " ".join(names))):
        doubts.append(f"the first line could also be split at {mark[0]!r}; give --delimiter")
    if args.header is False:
        return cells.take(kept).rename_columns(list(map(str, range(cells.num_columns))))
    if args.header is None and (number := next(filter(re.compile(NUMBER).fullmatch, names), None)):
        raise ValueError(f"the first line holds the number {number}; give --header or --no-header")
    used = [place for place, own in enumerate(filled) if pc.any(own).as_py()]
    # A saved index has no name, and comes first.
    if nameless := [place for place in used[1:] if not names[place]]:
        raise ValueError(
            f"column {nameless[0] + 1} has no name; give it one, or --skip N lines above the header"
        )
    table = cells.rename_columns(names).select(used)
    table = table[1:] if len(kept) == len(table) else table.take(kept[1:])
    first = next(filter(None, (column[kept[-1]].as_py() for column in cells.columns)))
    if re.fullmatch(r"(grand )?(totals?|sum):?", first.strip(), re.IGNORECASE):
        doubts.append(
            f"the last row begins with {first!r}; remove it if it sums the others, or else move it up"
        )
    return table


def _without_guards(cells: Any) -> Any:
    """A table that a command wrote then reads as the one that it came from."""
    return respelled(cells, unguarded) if pc.any(pc.starts_with(cells, "'")).as_py() else cells


def _refuse_uneven_lines(lines: list[str], args: argparse.Namespace) -> None:
    """If no delimiter gives all lines the same number of cells, DuckDB reads each line as one cell."""
    for mark in "\t;,|" if args.delimiter is None and any(lines) else "":
        counts = {at: re.sub('"[^"]*"', "", line).count(mark) + 1 for at, line in enumerate(lines) if line}
        usual = Counter(counts.values()).most_common(1)[0][0]
        if next(iter(counts.values())) > 1 or usual > 1:
            odd = next((at for at in counts if counts[at] != usual or lines[at].count('"') % 2), 0)
            raise ValueError(
                f"line {args.skip + odd + 1}, {lines[odd]!r:.60}, does not split at {mark!r} into {usual} "
                "cells as others do; correct it, --skip N lines above the table, or give --delimiter"
            )


def _kinds_in(corpus: Any) -> dict[str, str | None]:
    """Which columns of `corpus` hold text or booleans. A few queries alone could be read otherwise."""
    if isinstance(corpus, xd.Index):
        rows = corpus._segments[0].rows
        held = zip(getattr(rows, "names", ()), *(each.contents for each in corpus._segments), strict=False)
        return {name: _CONTENTS.get(max(own, key="nothing".__ne__)) for name, *own in held}
    if not hasattr(corpus, "columns"):
        return {}
    kinds = dict.fromkeys(_TEXT, "text") | {pa.bool_(): "boolean"}
    return {own.name: kinds.get(getattr(own.type, "value_type", own.type)) for own in pa.table(corpus).schema}


def write_parquet(stream: BinaryIO, parts: Iterator[dict[str, Any]]) -> None:
    def column(own: Any) -> Any:
        # Ids are strings even in a part that has none to show it.
        return pa.array(own, pa.string()) if isinstance(own, np.ndarray) and own.dtype == object else own

    tables = (pa.table({name: column(own) for name, own in part.items()}) for part in parts)
    first = next(tables)
    with pq.ParquetWriter(stream, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)
