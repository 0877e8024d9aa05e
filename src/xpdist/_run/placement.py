"""Where a call runs, when that is not where its rows are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xpdist._base.arrays import Device, Namespace, is_cuda, is_host, library, to_numpy, tracks_gradient
from xpdist._base.devices import find_device
from xpdist._base.options import Options
from xpdist._inputs.bits import Bits
from xpdist._inputs.reading import read
from xpdist._inputs.rows import Rows


class Place(NamedTuple):
    xp: Namespace
    device: Device


def remote_place(device: str | None, operands: Sequence[Rows], streamed_to: Place | None) -> Place | None:
    """Where a call works, or None if that is where its rows are."""
    if not any(rows.sparse for rows in operands):
        return streamed_to or wanted_place(device, operands[0])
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
    host = to_numpy(rows.storage)
    return read(rows.source.like(host) if isinstance(rows.source, Bits) else host, rows.name)
