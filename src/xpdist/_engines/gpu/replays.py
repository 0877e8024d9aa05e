"""Repeating the launches of an earlier call with the same shapes.

Working out a call's launches takes Python longer than a large GPU takes for a million pairs. They depend
only on the graph and the shapes, so a later call needs just its own addresses filled in.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from xpdist._base.arrays import Array
from xpdist._base.cache import keep
from xpdist._engines.gpu import cuda
from xpdist._engines.gpu.compiling import Kernel, Tiles
from xpdist._engines.gpu.devices import CudaGpu, Gpu
from xpdist._engines.gpu.shapes import round_up
from xpdist._engines.gpu.work import Work
from xpdist._engines.job import Job, ignore_progress

ALIGNMENT = 512


class Place(NamedTuple):
    """An argument that is an address: in which of the call's arrays, counting the scratch last, and where."""

    position: int
    array: int
    offset: int
    tiles: tuple[tuple[int, int], cuda.Layout] | None
    """The shape and layout, if it is to be described to the copy engine."""


class Step(NamedTuple):
    launch: cuda.Launch
    values: list[Any]
    places: list[Place]


class Recording:
    """Launches, with all their scratch in one array."""

    def __init__(self, gpu: CudaGpu, steps: list[Step], scratch_bytes: int, addresses: list[int]) -> None:
        self._context, self._address, self._steps = gpu.context, gpu.address, steps
        self._scratch = gpu.allocator((scratch_bytes,), "uint8") if scratch_bytes else None
        self._offsets = [address % 16 for address in addresses] + [0] * bool(scratch_bytes)
        self._packed_for: list[int] = []
        self._lock = threading.Lock()

    def replay(self, stream: int, addresses: list[int]) -> bool:
        """Does nothing and returns False if the arrays are not aligned as the recorded ones were."""
        if self._scratch is not None:
            scratch = self._scratch()
            addresses.append(self._address(scratch))
        with self._lock:
            if self._context.is_current():
                return self._start(stream, addresses)
            with self._context:
                return self._start(stream, addresses)

    def _start(self, stream: int, addresses: list[int]) -> bool:
        # A caching allocator tends to hand a loop the same memory each time round.
        if addresses != self._packed_for:
            if [address % 16 for address in addresses] != self._offsets:
                return False
            self._pack(addresses)
        for step in self._steps:
            step.launch.start(stream)
        return True

    def _pack(self, addresses: list[int]) -> None:
        # If this is interrupted, the next replay must pack everything.
        before, self._packed_for = self._packed_for, []
        for launch, values, places in self._steps:
            moved = not before
            for position, array, offset, tiles in places:
                if not before or addresses[array] != before[array]:
                    address, moved = addresses[array] + offset, True
                    values[position] = address if tiles is None else cuda.tensor_map(address, *tiles)
            if moved:
                launch.pack(values)
        self._packed_for = addresses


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
        self._steps.append(Step(cuda.Launch(loaded.function, programs), values, places))

    def recording(self, addresses: list[int]) -> Recording | None:
        """`addresses` are those of the arrays that it was given."""
        if self._steps is None:
            return None
        return Recording(self._gpu, self._steps, self._scratch_bytes, addresses)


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
    columns = len(work.graph.feature_params)
    arrays = (*arrays, *work.parameters[:columns])
    addresses, identities = list(map(gpu.address, arrays)), list(map(id, arrays))
    kinds = [(a.shape, at % 16, identities.index(id(a))) for a, at in zip(arrays, addresses, strict=True)]
    scalars = repr(work.parameters[columns:])
    key = (gpu, work.graph, purpose, job.max_memory, work.element_bytes, scalars, *kinds)
    recording = _RECORDINGS.get(key)
    if recording is not None and recording.replay(work.stream, addresses.copy()):
        return recording
    work.recorder = recorder = Recorder(gpu, arrays)
    try:
        run()
    finally:
        work.recorder = None
    return keep(key, recorder.recording(addresses), _RECORDINGS)


class Repeat:
    """Keeps the recording of a job's call, of which only the addresses ever change."""

    def __init__(self, gpu: Gpu, job: Job) -> None:
        assert job.graph is not None
        self._address, self._stream = gpu.address, gpu.stream
        self._columns = tuple(job.formula.parameters[name] for name in job.graph.feature_params)
        self._recording: Recording | None = None

    def __call__(self, arrays: tuple[Array, ...], run: Callable[..., Recording | None], *given: Any) -> None:
        """Replays, or else calls ``run(*given)``, which returns what `repeatable` does.

        That must get views of the `arrays` in this order, as it takes one array given twice for one address.
        """
        recording = self._recording
        if recording is None or not recording.replay(
            self._stream(), [*map(self._address, arrays + self._columns)]
        ):
            self._recording = run(*given)
