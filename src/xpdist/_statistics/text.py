"""Showing users' names and labels as the text that they are."""

from __future__ import annotations

import unicodedata
from typing import Any

# Controls, which move a terminal's cursor, and the marks that break a line or turn its direction.
_UNSAFE = frozenset(("Cc", "Cs", "Zl", "Zp"))
_TURNING = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\u200e\u200f")


def printable(value: Any, longest: int = 40) -> str:
    """On one line, with control characters spelled out. A longer text loses its middle."""
    text = str(value)
    if len(text) > longest:
        text = f"{text[: longest - longest // 3 - 3]}...{text[-(longest // 3) :]}"
    return "".join(
        ascii(letter)[1:-1] if letter in _TURNING or unicodedata.category(letter) in _UNSAFE else letter
        for letter in text
    )


def cells_wide(text: str) -> int:
    """How many cells of a terminal `text` fills."""
    shown = (letter for letter in text if unicodedata.category(letter) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in shown)
