"""Recognising what was passed as rows."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from xpdist._arrays import is_array, library
from xpdist._inputs.bits import Bits
from xpdist._inputs.rows import ArrayRows, BitRows, Rows


def read(data: Any, name: str, *, allow_vector: bool = False) -> Rows:
    """`data` as rows. With `allow_vector`, a single row of shape (features,) is accepted as it is."""
    rows = _recognise(data, name)
    if len(rows.shape) < (1 if allow_vector else 2):
        raise ValueError(
            f"{name} must have shape (rows, features), not {rows.shape}. "
            f"Use {name}[None] for one row, or {name}[:, None] for one feature."
        )
    return rows


def _recognise(data: Any, name: str) -> Rows:
    if type(data) is np.ndarray:
        return ArrayRows(data, name)
    if isinstance(data, Bits):
        return BitRows(data, name)
    if isinstance(data, np.ndarray):
        return ArrayRows(_plain(data, name), name)
    if is_array(data):
        return ArrayRows(data, name)
    if isinstance(data, str | bytes | dict | set) or data is None:
        raise TypeError(f"{name} must be an array, Bits or a list of rows, not {type(data).__name__}")
    try:
        return ArrayRows(np.asarray(data), name)
    except ValueError as error:
        raise ValueError(f"{name} must be a list of rows that all have the same length: {error}") from None


def _plain(array: np.ndarray[Any, Any], name: str) -> np.ndarray[Any, Any]:
    """An ndarray in place of a subclass, whose operators may mean something else."""
    masked = sys.modules.get("numpy.ma")
    if masked is not None and masked.is_masked(array):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(np.nan)")
    return np.asarray(array)


def check_together(first: Rows, second: Rows) -> None:
    """Raises unless both are in one library and on one device."""
    if first.xp is not second.xp or first.device != second.device:
        raise TypeError(
            f"{first.name} is in {library(first.xp)} on {first.device} but {second.name} is in "
            f"{library(second.xp)} on {second.device}; convert one so that both are in the same place"
        )
