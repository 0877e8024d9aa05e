"""Reading a column of text cells as the numbers, booleans or dates that they spell."""

from __future__ import annotations

import argparse
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
# Reading these as numbers would lose zeros or digits, so they may well be codes.
_CODES = {pa.int64(): r"^[-+]?(0[\dxX]|\d{19,}$)", pa.float64(): r"^[-+]?(0[\dxX]|\d{16,}$)"}
_MARKERS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N", "?")
_TYPES = (pa.int64(), pa.float64(), pa.bool_(), pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC"))


def tidied(text: Any, form: Literal["NFC", "NFKC"] = "NFC") -> Any:
    """`text` without what no reader can see: spaces around it, and the two ways to encode an accent."""
    text = pc.utf8_trim_whitespace(text)
    if pc.all(pc.string_is_ascii(text)).as_py():
        return text
    # Arrow's own `utf8_normalize` takes accents apart in version 18, whatever the form.
    return respelled(text, partial(unicodedata.normalize, form))


def respelled(text: Any, spell: Callable[[str], str]) -> Any:
    labels = text.unique().drop_null()
    return pa.array(map(spell, labels.to_pylist()), text.type).take(pc.index_in(text, labels))


def typed(name: str, cells: Any, kind: str | None, args: argparse.Namespace, doubts: list[str]) -> Any:
    """`kind` is the declared one, "text", "boolean" or None. What has two readings is added to `doubts`."""
    text, is_amount = _without(tidied(cells), ["", *(args.missing or ())]), kind in ("numeric", "log")
    plain = _without(text, _MARKERS) if args.missing is None else text
    spelled = plain
    if args.decimal == ",":
        # A point then groups thousands, or is a slip, so it must not pass for a decimal mark.
        spelled = pc.replace_substring(pc.replace_substring(plain, ".", "'"), ",", ".")
    if kind in ("asymmetric", "boolean"):
        for word, truth in ("yes", "true"), ("no", "false"):
            spelled = pc.if_else(pc.equal(pc.utf8_lower(spelled), word), truth, spelled)
    values = None if kind in ("text", "ordinal") else _converted(spelled)
    if values is not None:
        code = None if is_amount else _CODES.get(values.type)
        is_code = code and pc.any(pc.match_substring_regex(spelled, code)).as_py()
        # As labels, 1.1 and 1.10 are not the same.
        if not is_code and (kind != "nominal" or len(values.unique()) == len(plain.unique())):
            return values
    if plain.null_count > text.null_count:
        marker = text.filter(plain.is_null()).drop_null()[0].as_py()
        doubts.append(
            f"column {name!r} holds {marker!r}; give --missing {marker!r}, or --missing '' if it is a label"
        )
    if values is None and (is_amount or kind is None):
        is_number = pc.match_substring_regex(spelled, f"^{NUMBER}$")
        if (is_amount or (pc.mean(is_number).as_py() or 0) > 0.5) and (
            row := pc.index(is_number, False).as_py()
        ) >= 0:
            doubts.append(
                f"column {name!r} holds {text[row].as_py()!r:.60} in row {row}, where a number is expected; "
                f"correct it, or give --missing, --decimal, or --nominal {name!r} if the column holds labels"
            )
    if kind is None and (spellings := _alike(text.unique())):
        doubts.append(
            f"column {name!r} holds both {spellings[0]!r:.60} and {spellings[1]!r:.60}; spell them alike, "
            f"or give --nominal {name!r} if they differ"
        )
    return text


def _alike(labels: Any) -> list[str]:
    """Some of the distinct `labels` that differ only in case, in width, or by a final full stop."""
    folded = pc.utf8_rtrim(pc.utf8_lower(tidied(labels, "NFKC")), ".")
    counts = folded.value_counts()
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    return labels.filter(pc.equal(folded, repeated[0])).to_pylist() if len(repeated) else []


def _without(text: Any, missing: Any) -> Any:
    is_missing = pc.is_in(text, pa.array(missing))
    return pc.if_else(is_missing, None, text) if pc.any(is_missing).as_py() else text


def _converted(text: Any) -> Any:
    """`text` in the first type that holds all of it, or None."""
    for dtype in _TYPES:
        try:
            # A cast that fails is slow, so a few cells go first.
            text[:256].cast(dtype)
            return text.cast(dtype)
        except pa.ArrowInvalid:
            continue
    return None
