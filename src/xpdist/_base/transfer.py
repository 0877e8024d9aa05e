"""Copying host arrays to a GPU through pinned memory, while kernels run on what was sent before."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from xpdist._base.arrays import Array, Device, Namespace, is_cuda, library, to_library

# One core cannot fill pinned memory as fast as the bus empties it.
COPYING_THREADS = 4


def uploads(blocks: Iterable[Array], xp: Namespace, device: Device) -> Iterator[Array]:
    """Each block on `device`, if it is not there yet. The next is copied while the caller works."""
    if not is_cuda(xp, device):
        yield from (to_library(block, xp, device) for block in blocks)
        return
    reserve = _reserve_with_torch if library(xp) == "torch" else _reserve_with_cupy
    with ThreadPoolExecutor(1 + COPYING_THREADS, thread_name_prefix="xpdist-upload") as pool:
        arriving: Future[Array] | None = None
        for block in blocks:
            arrived = None if arriving is None else arriving.result()
            if isinstance(block, np.ndarray):
                arriving = pool.submit(_upload, pool, block, *reserve(block, device))
            else:
                arriving = pool.submit(to_library, block, xp, device)
            if arrived is not None:
                yield arrived
        if arriving is not None:
            yield arriving.result()


def _upload(pool: ThreadPoolExecutor, block: Array, pinned: Array, send: Callable[[], Array]) -> Array:
    shares = (np.array_split(array, COPYING_THREADS, axis=-2) for array in (pinned, block))
    list(pool.map(np.copyto, *shares))
    return send()


def _reserve_with_torch(block: Array, device: Device) -> tuple[Array, Callable[[], Array]]:
    """Pinned memory for `block`, and a function that sends it on a stream of its own and waits."""
    torch = sys.modules["torch"]
    dtype = getattr(torch, block.dtype.name)
    pinned = torch.empty(block.shape, dtype=dtype, pin_memory=True)
    target = torch.empty(block.shape, dtype=dtype, device=device)
    # The allocator may reuse memory that kernels already queued by the caller still read.
    stream, free = torch.cuda.Stream(device), torch.cuda.current_stream(device).record_event()
    inference = torch.is_inference_mode_enabled()

    def send() -> Array:
        stream.wait_event(free)
        with torch.inference_mode(inference), torch.cuda.stream(stream):
            target.copy_(pinned, non_blocking=True)
        stream.synchronize()
        return target

    return pinned.numpy(), send


def _reserve_with_cupy(block: Array, device: Device) -> tuple[Array, Callable[[], Array]]:
    cupy = sys.modules["cupy"]
    with device:
        pinned = importlib.import_module("cupyx").empty_pinned(block.shape, block.dtype)
        target = cupy.empty(block.shape, block.dtype)
        stream, free = cupy.cuda.Stream(non_blocking=True), cupy.cuda.get_current_stream().record()

    def send() -> Array:
        with cupy.cuda.Device(device.id):
            stream.wait_event(free)
            target.set(pinned, stream)
            stream.synchronize()
        return target

    return pinned, send
