"""Where a call runs, when that is not where its rows are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import (
    Device,
    Namespace,
    detached,
    is_cuda,
    is_host,
    library,
    to_library,
    tracks_gradient,
)
from xpdist._base.devices import find_device
from xpdist._base.options import Options
from xpdist._inputs.bits import Bits
from xpdist._inputs.reading import read
from xpdist._inputs.rows import ArrayRows, BitRows, Rows


class Place(NamedTuple):
    xp: Namespace
    device: Device


def remote_place(device: str | None, operands: Sequence[Rows], delivery: Place | None) -> Place | None:
    """Where a call works, or None if that is where its rows are."""
    if not any(rows.sparse for rows in operands):
        streams = delivery is not None and operands[-1].xp is np and is_cuda(*delivery)
        return delivery if streams else wanted_place(device, operands[0])
    if device not in (None, "auto", "cpu"):
        raise ValueError(f"sparse rows are worked on by the CPU, not device={device!r}; leave device out")
    return None


def wanted_place(device: str | None, rows: Rows) -> Place | None:
    """The place to which the `device` option sends `rows`, or None if they are worked on where they are."""
    if device is None or (device == "auto" and rows.xp is not np):
        return None
    if rows.xp is np:
        place = Place(*find_device(device))
        return None if place.xp is np else place
    if is_host(rows.xp, rows.device) if device == "cpu" else _is_on(rows, device):
        return None
    raise ValueError(
        f"device={device!r} moves only host data (NumPy arrays, data frames, Bits), but {rows.name} is in "
        f"{library(rows.xp)} on {rows.device}; move it with its own library, or leave device out"
    )


def _is_on(rows: Rows, gpu: str) -> bool:
    return is_cuda(rows.xp, rows.device) and (gpu == "cuda" or find_device(gpu, rows.xp)[1] == rows.device)


def streaming_place(queries: Rows, corpus: Rows) -> Place | None:
    """The GPU that holds `queries`, if `corpus` is on the host and must be streamed to it."""
    if corpus.xp is not np or not is_cuda(queries.xp, queries.device):
        return None
    if tracks_gradient(queries.storage):
        raise ValueError(
            f"{queries.name} requires a gradient, which a corpus streamed from the host cannot give; move "
            "the corpus to the GPU, or search with detached queries and call paired() on the rows found"
        )
    return Place(queries.xp, queries.device)


def on_host(rows: Rows, options: Options) -> Rows:
    """A NumPy copy, so that a measure can encode the queries just as it does a host corpus."""
    wanted_place(options.device, rows)
    return moved(rows, Place(np, "cpu"))


def moved(rows: Rows, place: Place) -> Rows:
    """An array or `Bits` in another library or on another device, without its gradient."""
    there = to_library(detached(rows.storage), *place)
    return read(rows.source.like(there) if isinstance(rows.source, Bits) else there, rows.name)


def brought_to(corpus: Rows, rows: Rows) -> tuple[Rows, Place | None]:
    """`rows` in the place of `corpus`, and the place that they have come from if it is another."""
    home, place = Place(rows.xp, rows.device), Place(corpus.xp, corpus.device)
    if not isinstance(rows, ArrayRows | BitRows) or (rows.xp is corpus.xp and home == place):
        return rows, None
    if tracks_gradient(rows.storage):
        raise ValueError(
            f"{rows.name} requires a gradient, which an Index in another library cannot give; pass it "
            "detached, or load the index with device= set to the torch.device of that tensor"
        )
    return moved(rows, place), home
