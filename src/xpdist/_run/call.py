"""One call in progress: its measure and options, and the engine and blocks of rows that they lead to."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from xpdist._base.arrays import (
    Array,
    Namespace,
    Precision,
    contiguous,
    detached,
    free_memory,
    in_transform,
    is_cuda,
    library,
    plain_arithmetic,
    tracks_gradient,
)
from xpdist._base.capacity import always_fits
from xpdist._base.options import Options, limited
from xpdist._engines.base import Engine
from xpdist._engines.choice import Choice, choose, warn_if_slow
from xpdist._engines.job import Job, ignore_progress
from xpdist._engines.narrowing import Narrowing
from xpdist._engines.remote import RemoteEngine, moved
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._ir.graph import graph_of
from xpdist._measures.adapting import adapted
from xpdist._measures.base import Binding, Measure, OwnValues, Setting
from xpdist._measures.integers import refuse_rounded_integers
from xpdist._run.placement import Place, remote_place

CPU_SCRATCH, GPU_SCRATCH = 2**30, 2**32


@dataclass(frozen=True)
class Run:
    """A bound measure with the engine that will run it."""

    binding: Binding
    job: Job
    choice: Choice
    block_bytes: int
    """The most that converting one block of rows may take."""

    @property
    def engine(self) -> Engine:
        return self.choice.engine

    @property
    def from_distance(self) -> Callable[[Array], Array] | None:
        """The formula's, unless its values need gradients or are rounded from wider ones."""
        formula = self.job.formula
        return None if self.job.tracked or formula.double or formula.sparse else formula.from_distance

    def unconverted(self, operands: Sequence[Rows]) -> Run:
        """For matrices and pairs: the same, but with conversion left to an engine that `reads` the rows."""
        binding = self.binding
        if not isinstance(binding.encode, OwnValues) or all(map(binding.is_ready, operands)):
            return self
        if all(
            isinstance(r, ArrayRows) and len(r.shape) < 4 and self.engine.reads(self.job, r.array)
            for r in operands
        ):
            return replace(self, binding=replace(binding, encode=as_given, is_ready=lambda rows: True))
        return self

    def step(self, rows: Rows) -> int:
        """How many of `rows` to encode at a time."""
        if self.binding.is_ready(rows):
            return max(rows.count, 1)
        return max(self.block_bytes // max(rows.row_bytes // (8 if self.job.formula.packed else 1), 1), 1)

    def encode(self, rows: Rows, span: slice) -> Array:
        whole = span.start == 0 and span.stop == rows.count
        rows, encode = rows if whole else rows.window(span), self.binding.encode
        if isinstance(encode, OwnValues) and isinstance(rows, ArrayRows) and not self.binding.is_ready(rows):
            converted = self.engine.converted(self.job, rows.array, encode.dtype)
            return encode(rows) if converted is None else converted
        return encode(rows)

    def batches(self, rows: Rows, span: slice, lead: tuple[int, ...]) -> Array:
        """Some of `rows` as engines take them."""
        return self.with_batches(self.encode(rows, span), lead)

    def with_batches(self, encoded: Array, lead: tuple[int, ...]) -> Array:
        batches = as_batches(self.job.xp, encoded, lead)
        return batches if self.binding.encode is as_given else contiguous(batches)


def as_given(rows: Rows) -> Array:
    return rows.storage


def as_batches(xp: Namespace, array: Array, lead: tuple[int, ...], trailing: int = 2) -> Array:
    """`array` with its leading axes broadcast to `lead` and made into one, or one of length 1."""
    if array.ndim == trailing:
        return array[None, ...]
    tail = tuple(array.shape[-trailing:])
    if math.prod(array.shape[:-trailing]) == 1:
        return xp.reshape(array, (1, *tail))
    return xp.reshape(xp.broadcast_to(array, (*lead, *tail)), (math.prod(lead), *tail))


class Call:
    """A fitted measure and the options for one call over `pairs` pairs."""

    def __init__(
        self,
        measure: Measure,
        options: Options,
        operands: Sequence[Rows],
        pairs: int,
        streamed_to: Place | None = None,
        kept: int = 0,
    ) -> None:
        self.xp, self.device = operands[0].xp, operands[0].device
        self.measure, self.options, self.pairs = measure, options.for_library(self.xp), pairs
        self.remote = remote_place(options.device, operands, streamed_to)
        """Where the work is done, if the rows are on the host and it is not."""
        self.dtype = options.dtype or precision_of(operands)
        refuse_rounded_integers(measure, operands, self.dtype)
        self.is_repeatable = not (options.progress or options.device or self.remote)
        """Whether the same arguments would be run in the same way later, whatever the rows' values."""
        # The last `kept` operands belong to an index, and what is made of them is not scratch.
        self.max_memory = options.max_memory or self._default_memory(operands[: len(operands) - kept])
        self.advance: Callable[[int], object] = ignore_progress

    def _default_memory(self, operands: Sequence[Rows]) -> int:
        place = self.remote or (self.xp, self.device)
        most = GPU_SCRATCH if is_cuda(*place) else CPU_SCRATCH
        # Scratch grows with the rows, and by much less than a byte a pair.
        if sum(rows.count * rows.row_bytes for rows in operands) + self.pairs // 4 < always_fits(*place):
            return most
        self.is_repeatable = False
        return max(min(most, free_memory(*place, 2 * most) // 2), 1)

    def bind(self, operands: Sequence[Rows], similarity: bool = False) -> Binding:
        return adapted(self.measure, Setting(tuple(operands), self.xp, self.device, self.dtype, similarity))

    def run(self, binding: Binding, operands: Sequence[Rows], *, gradients: bool = True) -> Run:
        """Chooses the engine. Without `gradients`, it must be given rows that carry none."""
        formula = binding.formula
        tracked = tracks_gradient(*formula.parameters.values(), *(rows.storage for rows in operands))
        if tracked and not gradients:
            parameters = {name: detached(value) for name, value in formula.parameters.items()}
            formula, tracked = replace(formula, parameters=parameters), False
        traced = graph_of(formula, "float64" if formula.double or formula.sparse else self.dtype)
        graph, untraceable = (None, traced) if isinstance(traced, str) else (traced, None)
        # Blocks that need converting leave half of the memory to the engine.
        ready = all(map(binding.is_ready, operands))
        memory = self.max_memory if ready else self.max_memory // 2 + 1
        tracked = tracked or (in_transform() and library(self.xp) == "torch")
        threads = self.options.cores
        job = Job(
            formula,
            graph,
            self.xp,
            self.device,
            self.dtype,
            memory,
            threads,
            self.advance,
            tracked,
            self.options.plan,
        )
        work = self.pairs * operands[-1].width
        there = moved(job, *self.remote) if self.remote and work else job
        choice = choose(there, self.options.engine, untraceable, work)
        warn_if_slow(choice, self.options.engine, work)
        if there is not job:
            resident = self.options.device is not None
            choice = Choice(RemoteEngine(choice.engine, there, resident=resident), choice.reason)
        if tracked and graph is not None:
            from xpdist._autograd.recording import Differentiable

            choice = choice._replace(engine=Differentiable(choice.engine))
        if formula.double and self.dtype == "float32":
            choice = choice._replace(engine=Narrowing(choice.engine))
        return Run(binding, job, choice, self.max_memory // 8)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """The block in which the call computes, with its progress bar if it has one."""
        there = plain_arithmetic(*self.remote) if self.remote else contextlib.nullcontext()
        with plain_arithmetic(self.xp, self.device), there, limited(self.options):
            if not self.options.progress:
                yield
                return
            from tqdm.auto import tqdm

            with tqdm(total=self.pairs, unit=" pairs", unit_scale=True) as bar:
                counting = threading.Lock()

                def advance(pairs: int) -> None:
                    with counting:
                        bar.update(min(pairs, self.pairs - bar.n))

                self.advance = advance
                yield
                advance(self.pairs)


def precision_of(operands: Sequence[Rows]) -> Precision:
    return "float64" if any(rows.precision == "float64" for rows in operands) else "float32"
