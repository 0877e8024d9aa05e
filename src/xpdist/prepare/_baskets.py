"""Sparse matrices from texts and from transactions."""

from __future__ import annotations

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import is_array, to_numpy
from xpdist._base.capacity import check_fits
from xpdist._base.options import flag
from xpdist._base.pickling import picklable
from xpdist._inputs.frames import is_frame
from xpdist._inputs.labels import NO_CODE, HostArray, Vocabulary, factorize, is_missing
from xpdist._inputs.new_frames import Style
from xpdist._statistics.data import in_order
from xpdist.prepare._transform import transform

_ASCII_WORDS = re.compile(r"\w+", re.ASCII).findall
# Soft hyphens, word joiners and marks of direction guide the layout, and are no part of a word's spelling.
_HINTS = re.compile("[\xad\u061c\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


class _Baskets(NamedTuple):
    """Row i holds the `labels` at ``codes[offsets[i]:offsets[i + 1]]``."""

    codes: HostArray
    labels: HostArray
    offsets: HostArray
    style: Style


@picklable("prepare.counts")
@dataclass(frozen=True, eq=False)
class Counter:
    known: Vocabulary = field(repr=False)
    of_texts: bool
    as_frame: bool = field(default=False, repr=False)

    @property
    def labels(self) -> list[Any]:
        """The term or item of each column of the result."""
        return self.known.labels.tolist()

    def __call__(self, x: Any, *, as_frame: bool | None = None) -> Any:
        try:
            from scipy.sparse import csr_array
        except ModuleNotFoundError as error:
            error.add_note("Sparse matrices need SciPy: pip install 'xpdist[sparse]'")
            raise
        codes, labels, offsets, style = _read(x, self.of_texts)
        columns = np.append(self.known.codes(labels), NO_CODE)[codes]
        kept = columns != NO_CODE
        starts = np.append(0, np.cumsum(kept))[offsets]
        ones = np.ones(starts[-1], dtype=np.int64 if self.of_texts else bool)
        matrix = csr_array((ones, columns[kept], starts), shape=(len(offsets) - 1, len(self.known)))
        matrix.sum_duplicates()
        if not flag("as_frame", self.as_frame if as_frame is None else as_frame):
            return matrix
        size, advice = ones.itemsize * math.prod(matrix.shape), "Leave as_frame out, for a sparse matrix."
        check_fits(np, "cpu", size, f"A frame with {len(self.known):,} columns", advice)
        return style.frame(self.labels, matrix.T.toarray(order="C"))


def _read(x: Any, of_texts: bool) -> _Baskets:
    if isinstance(x, _Baskets):
        return x
    if isinstance(x, str | bytes | Mapping) or is_frame(x) or not (isinstance(x, Iterable) or is_array(x)):
        meaning = "texts" if of_texts else "transactions"
        raise TypeError(f"x must be a list or a column of {meaning}, not a {type(x).__name__}")
    to_list = getattr(x, "to_pylist", None) or getattr(x, "to_list", None)
    items, offsets = list[Any](), [0]
    for row in to_list() if to_list else to_numpy(x).tolist() if is_array(x) else x:
        items += _words(row) if of_texts else _items(row)
        offsets.append(len(items))
    return _Baskets(
        *factorize(np.fromiter(items, dtype=object, count=len(items))), np.array(offsets), Style.of(x)
    )


def _words(text: Any) -> list[str]:
    if isinstance(text, str):
        if text.isascii():
            return _ASCII_WORDS(text.lower())
        return _any_words()(unicodedata.normalize("NFC", _HINTS.sub("", text.lower())))
    if isinstance(text, list | tuple | np.ndarray):
        return list(text)
    if is_missing(text):
        return []
    raise TypeError(f"x must hold texts or lists of terms, not {text!r:.60}; decode or convert it")


@functools.cache
def _any_words() -> Callable[[str], list[str]]:
    """Many scripts spell words with combining marks and joiners, which Python does not count as letters."""
    letters = map(chr, [*range(0x20000), *range(0xE0100, 0xE01F0)])
    marks = "".join(letter for letter in letters if unicodedata.category(letter) in ("Mn", "Mc"))
    return re.compile(rf"\w[\w{marks}]*(?:[\u180e\u200c\u200d]+[\w{marks}]+)*").findall


def _items(row: Any) -> Iterable[Any]:
    if is_array(row):
        return to_numpy(row).ravel().tolist()
    if isinstance(row, Mapping):
        raise TypeError(
            f"x holds the mapping {row!r:.60}, whose values would be ignored; list the items present"
        )
    if isinstance(row, Iterable) and not isinstance(row, str | bytes):
        return row
    if is_missing(row):
        return ()
    raise TypeError(f"x must hold a list or a set of items for each row, not {row!r:.60}; split a text first")


@transform(functools.partial(_read, of_texts=True))
def term_counts(x: _Baskets, *, as_frame: bool = False) -> Counter:
    """How often each term occurs in each text, as a SciPy CSR array with the terms in sorted order.

    A term is a run of letters, digits and underscores, in lower case, with the combining marks and
    zero-width joiners inside it. For other terms, give lists of them in place of texts. Terms that were not
    fitted are left out. ``term_counts.fit`` has `labels`.

    Examples
    --------
    >>> xd.prepare.term_counts(["To be or not to be", "Be quick"]).toarray()
    array([[2, 1, 1, 0, 2],
           [1, 0, 0, 1, 0]])
    """
    return Counter(
        Vocabulary(x.labels[in_order(x.labels)]), of_texts=True, as_frame=flag("as_frame", as_frame)
    )


@transform(functools.partial(_read, of_texts=False))
def itemsets(x: _Baskets, *, as_frame: bool = False) -> Counter:
    """Which items each transaction holds, as a SciPy CSR array of booleans with the items in sorted order.

    Items that were not fitted are left out. ``itemsets.fit`` has `labels`.

    Examples
    --------
    >>> xd.prepare.itemsets([{"milk", "bread"}, ["milk"]]).toarray()
    array([[ True,  True],
           [False,  True]])
    """
    return Counter(
        Vocabulary(x.labels[in_order(x.labels)]), of_texts=False, as_frame=flag("as_frame", as_frame)
    )
