"""Repeating the launches of an earlier call with the same shapes.

Working out a call's launches takes Python longer than a large GPU takes for a million pairs. They depend
only on the plan and the shapes, so a later call needs just its own addresses filled in.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from xpdist._arrays import Array
from xpdist._engines.gpu import cuda
from xpdist._engines.gpu.compiling import Kernel, Tiles
from xpdist._engines.gpu.devices import CudaGpu, Gpu
from xpdist._engines.gpu.shapes import round_up
from xpdist._engines.gpu.work import Work
from xpdist._engines.job import ignore_progress

MOST_RECORDINGS = 256
ALIGNMENT = 512


class Place(NamedTuple):
    """An argument that is an address: in which of the call's arrays, counting the scratch last, and where."""

    position: int
    array: int
    offset: int
    tiles: tuple[tuple[int, int], Any] | None
    """The shape and layout, if it is to be described to the copy engine."""


class Step(NamedTuple):
    launch: cuda.Launch
    programs: int
    values: list[Any]
    places: list[Place]


class Recording:
    """Launches, with all their scratch in one array."""

    def __init__(self, gpu: CudaGpu, steps: list[Step], scratch_bytes: int) -> None:
        self._gpu, self._steps, self._scratch = gpu, steps, (scratch_bytes,)
        self._packed_for: list[int] = []
        self._packing = threading.Lock()

    def replay(self, stream: int, addresses: list[int]) -> None:
        gpu = self._gpu
        if self._scratch[0]:
            scratch = gpu.empty(self._scratch, "uint8")
            addresses.append(gpu.address(scratch))
        with self._packing, gpu.context:
            # A caching allocator tends to hand a loop the same memory each time round.
            before, self._packed_for = self._packed_for, []
            moved = addresses != before
            for step in self._steps:
                if moved:
                    self._pack(step, addresses, before)
                step.launch.start(step.programs, stream)
            self._packed_for = addresses

    def _pack(self, step: Step, addresses: list[int], before: list[int]) -> None:
        for position, array, offset, tiles in step.places:
            if not before or addresses[array] != before[array]:
                address = addresses[array] + offset
                step.values[position] = address if tiles is None else cuda.tensor_map(address, *tiles)
        step.launch.pack(step.values)


class Recorder:
    """Notes what a call allocates and launches. It gives up on meeting an array that it does not know."""

    def __init__(self, gpu: CudaGpu, arrays: Sequence[Array]) -> None:
        self._gpu, self._scratch_number, self._scratch_bytes = gpu, len(arrays), 0
        # Holding each array keeps its id from being given to another.
        self._known = {id(array): (array, number, 0) for number, array in enumerate(arrays)}
        self._steps: list[Step] | None = []

    def allocated(self, array: Array) -> None:
        if self._steps is not None:
            self._known[id(array)] = array, self._scratch_number, self._scratch_bytes
            self._scratch_bytes += round_up(array.nbytes, ALIGNMENT)

    def launched(
        self, kernel: Kernel, programs: int, args: Sequence[Any], settings: Mapping[str, Any]
    ) -> None:
        if self._steps is None:
            return
        values: list[Any] = []
        loaded, places = self._gpu.loaded(kernel, args, settings, values), []
        layouts = iter(loaded.layouts)
        for position, value in enumerate(values):
            if not isinstance(value, int | float):
                array, tiles = (
                    (value.array, (value.shape, next(layouts))) if isinstance(value, Tiles) else (value, None)
                )
                if id(array) not in self._known:
                    self._steps, self._known = None, {}
                    return
                places.append(Place(position, *self._known[id(array)][1:], tiles))
                values[position] = 0
        self._steps.append(Step(cuda.Launch(loaded.function), programs, values, places))

    def recording(self) -> Recording | None:
        return None if self._steps is None else Recording(self._gpu, self._steps, self._scratch_bytes)


_RECORDINGS: dict[Hashable, Recording | None] = {}


def repeatable(
    work: Work, purpose: Hashable, arrays: Sequence[Array], run: Callable[[], object]
) -> Recording | None:
    """Calls `run`, or repeats what it launched for the same `purpose` and `arrays` of the same shapes.

    It may do nothing but launch kernels, on those arrays, the parameters, and scratch from `Work.empty`.
    """
    gpu, job = work.gpu, work.job
    if not isinstance(gpu, CudaGpu) or job.advance is not ignore_progress:
        run()
        return None
    columns = len(work.plan.columns)
    arrays = (*arrays, *work.parameters[:columns])
    addresses, identities = list(map(gpu.address, arrays)), list(map(id, arrays))
    kinds = [(a.shape, at % 16, identities.index(id(a))) for a, at in zip(arrays, addresses, strict=True)]
    scalars = repr(work.parameters[columns:])
    key = (gpu, work.plan, purpose, job.max_memory, work.element_bytes, scalars, *kinds)
    recording = _RECORDINGS.get(key)
    if recording is not None:
        recording.replay(work.stream, addresses)
        return recording
    work.recorder = recorder = Recorder(gpu, arrays)
    try:
        run()
    finally:
        work.recorder = None
    if len(_RECORDINGS) >= MOST_RECORDINGS:
        _RECORDINGS.clear()
    _RECORDINGS[key] = recording = recorder.recording()
    return recording


class Repeat:
    """Keeps the recording of a call with no column parameters, of which only the addresses ever change."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._recording: Recording | None = None

    def __call__(self, arrays: Sequence[Array], run: Callable[[], Recording | None]) -> None:
        """`run` returns what `repeatable` does, having given it views of the `arrays` in this order."""
        addresses = list(map(self._gpu.address, arrays))
        if math.gcd(*addresses) % 16:
            run()
        elif self._recording is None:
            self._recording = run()
        else:
            self._recording.replay(self._gpu.stream(), addresses)
