"""What searches and `contingency` return."""

from __future__ import annotations

from typing import Any, NamedTuple

from xpdist._base.arrays import Array, to_numpy
from xpdist._base.pickling import picklable


@picklable("Neighbours")
class Neighbours(NamedTuple):
    """The result of `knn`. Both arrays have shape ``(..., n, k)``, best first."""

    values: Array
    indices: Array


class _MatchFields(NamedTuple):
    values: Array
    indices: Array
    offsets: Array


@picklable("Matches")
class Matches(_MatchFields):
    """The result of `within`. Query i owns ``offsets[i]:offsets[i + 1]`` of `values` and `indices`."""

    corpus_size: int

    @classmethod
    def among(cls, corpus_size: int, values: Array, indices: Array, offsets: Array) -> Matches:
        matches = cls(values, indices, offsets)
        matches.corpus_size = corpus_size
        return matches

    def _replace(self, **fields: Array) -> Matches:
        return self.among(self.corpus_size, **(self._asdict() | fields))

    def to_scipy(self) -> Any:
        """A CSR array of queries by corpus rows. Each row is best first, and a value of 0 is stored."""
        from scipy.sparse import csr_array

        shape = self.offsets.shape[0] - 1, self.corpus_size
        # SciPy sorts indices in place when it pleases, which must not reorder this result.
        return csr_array(tuple(map(to_numpy, self)), shape=shape, copy=True)


@picklable("Contingency")
class Contingency(NamedTuple):
    """For each pair of rows, how many features are present in both, in one, and in neither."""

    both: Array
    only_x: Array
    only_y: Array
    neither: Array
