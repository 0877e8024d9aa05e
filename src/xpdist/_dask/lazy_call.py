"""What every lazy call starts from: checked operands, and a graph that holds the fitted measure."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from xpdist._base.arrays import Array, is_array, library, namespace
from xpdist._base.options import current_options, split_options
from xpdist._inputs.bits import Bits
from xpdist._inputs.reading import is_lazy, read
from xpdist._measures.base import Measure
from xpdist._run.arguments import Metric, matched, read_metric, read_operands
from xpdist._run.call import Call, Request

Key = tuple[Any, ...]
# How many results one task merges.
FAN_IN = 8


def chunked(array: Array, chunks: Any) -> Any:
    if is_lazy(array):
        return array.rechunk(chunks)
    # Hashing a large array for its name would take longer than searching it.
    return da.from_array(array, chunks, name=False, asarray=False)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Operand:
    array: Any
    """A Dask array of whole rows, or of their packed bits."""
    empty: Any
    """None of its rows, in the form of a chunk."""

    @classmethod
    def of(cls, data: Any, name: str) -> Operand:
        given = data
        if not is_lazy(data):
            data = read(data, name).source
        array = data.packed if isinstance(data, Bits) else data
        sample = array._meta if is_lazy(array) else array
        if not is_array(sample) or library(namespace(sample)) not in ("numpy", "cupy"):
            raise TypeError(
                f"with Dask, {name} must be a NumPy or CuPy array, or a Dask array with such chunks, not "
                f"{type(sample if is_lazy(data) else given).__name__}; convert it, "
                "for a table with xd.Gower().fit(table).encode(table)"
            )
        if any(map(math.isnan, array.shape)):
            raise ValueError(f"{name} has chunks of unknown size; call .compute_chunk_sizes() on it first")
        if array.ndim != 2:
            raise ValueError(f"with Dask, {name} must have shape (rows, features), not {data.shape}")
        # Dask cannot tell the size of Python objects, so it cannot choose chunks for them.
        array = chunked(array, {1: -1} if is_lazy(array) else (-1 if array.dtype == object else "auto", -1))
        empty = np.empty_like(sample, shape=(0, array.shape[1]))
        return cls(array, data.like(empty) if isinstance(data, Bits) else empty)

    @property
    def counts(self) -> tuple[int, ...]:
        """Of the rows in each chunk."""
        return self.array.chunks[0]

    def chunk(self, place: int) -> Key:
        """What stands for one chunk's rows among the arguments of a task."""
        key = self.array.name, place, 0
        return (self.empty.like, key) if isinstance(self.empty, Bits) else key


class LazyCall:
    """One lazy call. Everything that can be checked without the values is checked here, at once."""

    def __init__(
        self,
        request: Request,
        first: Any,
        second: Any,
        metric: Metric,
        params: dict[str, Any],
    ) -> None:
        call, names, similarity = request.name, request.operand_names, request.similarity
        self.x = Operand.of(first, names[0])
        absent = second is None or isinstance(second, str | Measure)
        self.y = self.x if absent else Operand.of(second, names[1])
        self._empties = matched(*read_operands(call, names, self.x.empty, second if absent else self.y.empty))
        given, params = split_options(params)
        self.unfitted = read_metric(metric, params, self._empties, similarity)
        options = current_options(given)
        trial = Call(request, self.unfitted, options._replace(device=None), self._empties)
        self.symmetric = self.unfitted.info.symmetric
        if self.unfitted.fitted:
            self.symmetric = trial.bind(self._empties, similarity).formula.symmetric
        # Dask runs one task on each core, and has progress bars of its own.
        self.options = options._replace(dtype=trial.dtype, threads=options.threads or 1, progress=False)
        self.graph: dict[Any, Any] = {}
        self._identity = call, self.x, self.y, absent, similarity, self.unfitted, self.options

    def token(self, *more: Any) -> str:
        call, x, y, *rest = self._identity
        return tokenize(call, x.array, x.empty, y.array, y.empty, *rest, *more)

    def add(self, key: Key, function: Callable[..., Any], *arguments: Any, **constants: Any) -> Key:
        """A task. Dask replaces keys among its `arguments` by their values, and leaves `constants` alone."""
        self.graph[key] = (partial(function, **constants), *arguments)
        return key

    def operands(self, i: int, j: int) -> tuple[Key, Key | None]:
        """Those of the call on chunk i of x and chunk j of y. A chunk that meets itself is passed once."""
        return self.x.chunk(i), None if self.x is self.y and i == j else self.y.chunk(j)

    def merged(self, key: Key, merge: Callable[[Any], Any], parts: list[Key]) -> Key:
        """The root of a tree of tasks, each of which merges a list of consecutive results."""
        while len(parts) > 1:
            starts = range(0, len(parts), FAN_IN)
            parts = [self.add((*key, len(parts), at), merge, parts[at : at + FAN_IN]) for at in starts]
        return parts[0]

    def measure(self, token: str, learn_from: dict[str, Operand]) -> Key:
        """The task whose value is the measure, fitted once over all chunks if it learns from data."""
        digests = [
            self.add(
                (f"xpdist-digest-{token}", name, place),
                _digest,
                operand.chunk(place),
                measure=self.unfitted,
                name=name,
            )
            for name, operand in learn_from.items()
            for place in range(0 if self.unfitted.fitted else len(operand.counts))
        ]
        return self.add((f"xpdist-measure-{token}", 0), _fitted, digests, measure=self.unfitted)

    def collect(self, name: str, chunks: Any, dtype: Any, *others: Any) -> Any:
        """The Dask array whose chunks are the tasks of that name. Tasks may read the Dask arrays `others`."""
        graph = self.layered(name, *others)
        return da.Array(graph, name, chunks, meta=self.meta(dtype))  # type: ignore[no-untyped-call]

    def layered(self, name: str, *others: Any) -> HighLevelGraph:
        return HighLevelGraph.from_collections(name, self.graph, [self.x.array, self.y.array, *others])

    def meta(self, dtype: Any) -> Array:
        return np.empty_like(self._empties[0].storage, shape=(0, 0), dtype=dtype)


def _digest(chunk: Any, *, measure: Measure, name: str) -> Any:
    return measure.digest(read(chunk, name))


def _fitted(digests: list[Any], *, measure: Measure) -> Measure:
    return measure if measure.fitted else measure.learn_digests(digests)
