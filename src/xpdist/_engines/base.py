"""The interface of an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from xpdist._base.arrays import Array, Precision
from xpdist._engines import ranking, sinks
from xpdist._engines.job import Corpus, Filter, Job

if TYPE_CHECKING:
    from xpdist._engines.backward import Backward

Repeated = Callable[[Array, Array], Array]
RepeatedSearch = Callable[[Array, Array, Filter], tuple[Array, Array]]


class Engine(ABC):
    """Computes a job's formula on rows that the calls have already checked.

    Rows are contiguous arrays (batches, rows, features) of the job's library and device, in its dtype,
    or uint8 (batches, rows, bytes) with zero padding if the formula is packed. One operand may have a
    single batch while the other has many. Fused engines are never given an axis of length 0. Results are
    in the same library, on the same device, and the same bit for bit whenever a call is repeated.

    `matrix` and `pairs` are enough. The rest are built from them unless an engine has a faster way.
    """

    name: str
    backward: Backward | None = None
    """Its kernels for gradients. Without any, the library's operations evaluate them tile by tile."""
    self_contained = False
    """Whether its matrices and pairs use no library's arithmetic, and so need no `plain_arithmetic`."""

    @abstractmethod
    def matrix(self, job: Job, x: Array, y: Array | None, out: Array | None = None) -> Array:
        """The values (batches, n, m), in `out` if that is given: contiguous and of that shape and dtype.

        ``y=None`` means `x`, and the result is then exactly symmetric if the formula is.
        """

    @abstractmethod
    def pairs(self, job: Job, x: Array, y: Array, chosen: tuple[Array, Array] | None = None) -> Array:
        """The exact values (count,) of rows of `x` and `y`, which here have no batch axis.

        `chosen` holds two contiguous int64 arrays of row numbers; without it, row i goes with row i.
        A pair's value does not depend on its position or on the other pairs.
        """

    def reads(self, job: Job, rows: Array) -> bool:
        """Whether its matrices, and pairs of row i with row i, take these rows in any dtype and strides."""
        return False

    def converted(self, job: Job, rows: Array, dtype: Precision) -> Array | None:
        """A contiguous copy of any real rows in `dtype`, or None if their library makes one as quickly."""
        return None

    def condensed(self, job: Job, x: Array, out: Array | None = None) -> Array:
        """The values (batches, n * (n - 1) / 2) above the diagonal, row by row. `out` is as in `matrix`."""
        return sinks.condensed(self, job, x, out)

    def nearest(self, job: Job, x: Array, corpus: Corpus, k: int, allow: Filter) -> tuple[Array, Array]:
        """Values and int64 indices (batches, n, k) of the allowed corpus rows with the smallest values.

        1 <= k <= m. Values are those of `pairs`. The order is by value, with NaN last, and then by index.
        Places for which no allowed row is left hold NaN and -1, after everything else.
        In a search of rows among themselves, ``corpus.rows is x``.
        """
        return sinks.nearest(self, job, x, corpus.rows, k, allow)

    def within(
        self, job: Job, x: Array, corpus: Corpus, radius: float, allow: Filter
    ) -> tuple[Array, Array, Array]:
        """Values, int64 indices and int64 offsets (n + 1,) of the allowed pairs with value <= `radius`.

        There is one batch, and the dtype holds `radius` exactly. Values and their order within each query
        are as in `nearest`. Call `capacity.check_hits` as the hits grow.
        """
        return sinks.within(self, job, x, corpus.rows, radius, allow)

    def most_similar_first(
        self, job: Job, distances: Array, values: Array, indices: Array
    ) -> tuple[Array, ...]:
        """As `ranking.most_similar_first`, for lists of equal length whose `values` are this job's."""
        return ranking.most_similar_first(job.xp, distances, values, indices)

    # The calls keep the functions below and give them rows of the same shapes each time, from any thread,
    # so an engine may work out just once all that depends on shapes. Rows come with no batch axis.

    def repeated_matrix(self, job: Job, same: bool) -> Repeated:
        """`matrix`. If the operands are the `same`, y is unused."""
        matrix = self.matrix
        # The gradient of indexing would be copied into a matrix of zeros, and that of squeezing is a view.
        return lambda x, y: matrix(job, x[None], None if same else y[None]).squeeze(0)

    def repeated_batches(self, job: Job) -> Repeated:
        """`matrix`, for rows that do have their batch axis."""
        return partial(self.matrix, job)

    def repeated_condensed(self, job: Job) -> Repeated:
        """`condensed`, of x alone."""
        return lambda x, _: self.condensed(job, x[None]).squeeze(0)

    def repeated_pairs(self, job: Job) -> Repeated:
        """`pairs`, of row i with row i."""
        return partial(self.pairs, job)

    def repeated_nearest(self, job: Job, k: int, kept: Corpus | None) -> RepeatedSearch:
        """`nearest` in the `kept` corpus, or else in y, or if that is None too in x.

        The filter has its batch axis, and each time the same parts, shapes and diagonal, but any strides.
        """

        def nearest(x: Array, y: Array, allow: Filter) -> tuple[Array, Array]:
            x = x[None]
            values, indices = self.nearest(job, x, kept or Corpus(x if y is None else y[None]), k, allow)
            return values[0], indices[0]

        return nearest
