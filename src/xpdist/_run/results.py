"""What searches and `contingency` return."""

from __future__ import annotations

import operator
from functools import cache, cached_property
from typing import Any, NamedTuple, NoReturn, Self

from xpdist._base.arrays import Array, in_transform, is_transformed, namespace, to_numpy
from xpdist._base.hosting import hosted, mapped
from xpdist._base.pickling import picklable
from xpdist._engines.reductions.ranking import offsets_of, owners
from xpdist._inputs.reading import is_lazy
from xpdist._run.long_table import RowLabels, long_table

UNREADABLE = object()
"""Stands for the names of rows whose numbers are being traced."""


@cache
def _with_names(kind: Any) -> Any:
    """A transform rebuilds a result from its arrays. This subclass then raises for the names that it lost."""

    def lost(_: Any) -> NoReturn:
        raise ValueError(
            "a result that passes through a transform keeps only its values and indices; look up its "
            "strings with index.ids[found.indices]"
        )

    return type(kind.__name__, (kind,), {"_names": cached_property(lost)})


class _Found:
    """What both kinds of search result can do. They are tuples of arrays, with attributes beside those."""

    values: Array
    indices: Array
    corpus_size: int | None = None
    """How many rows were searched. It is lost where a result is rebuilt from its arrays, as by vmap."""
    recall: float = 1.0
    """The recall that was measured on a sample: 1.0 if the search was exact, and NaN if none was measured."""
    # An index sets these, in the shape of `indices`, unless each of its rows has one number for all purposes.
    _names: Array = None
    _positions: Array = None
    _slots: Array = None
    _row_labels = RowLabels()

    @property
    def ids(self) -> Array:
        """The ids of an `Index`'s rows: `indices`, or a NumPy array of strings with None for padding."""
        return self.indices if self._names is None else self._names

    @property
    def _columns(self) -> Array:
        """The rows by their positions among those that were searched."""
        if self.corpus_size is None:
            raise ValueError(
                "this result was rebuilt from its arrays, and does not know which rows were searched; if its "
                "indices are positions and not the ids of an Index, set its .corpus_size first"
            )
        return self.indices if self._positions is None else self._positions

    def _labelled(
        self, corpus_size: int, indices: Array, names: Array, positions: Array, slots: Array
    ) -> Self:
        """These values with the rows numbered in each of an index's ways."""
        kind: Any = type(self)
        if names is not None and (in_transform() or is_transformed(indices)):
            kind = _with_names(kind)
        found = kind.among(corpus_size, self.values, indices, *self[2:])  # type: ignore[index]
        found._positions, found._slots, found.recall = positions, slots, self.recall
        if names is not UNREADABLE:
            found._names = names
        return found

    @classmethod
    def among(cls, corpus_size: int | None, *arrays: Array) -> Self:
        found = cls(*arrays)
        found.corpus_size = corpus_size
        return found

    def _replace(self, **fields: Array) -> Self:
        found = super()._replace(**fields)  # type: ignore[misc]
        vars(found).update(vars(self))
        return found

    def _hits(self) -> tuple[Array, Array, Array]:
        """Flat values and corpus rows without padding, and where each query's start."""
        raise NotImplementedError

    @hosted()
    def edges(self) -> Array:
        """int64 ``(2, E)``, without padding: corpus rows over their queries, as in PyTorch Geometric."""
        _, rows, offsets = self._hits()
        xp = namespace(rows)
        return xp.stack([rows, owners(xp, offsets, rows.shape[0])])

    def _about(self, labels: RowLabels) -> Self:
        if labels.library or labels.queries is not None:
            self._row_labels = labels
        return self

    def to_frame(self, library: str | None = None) -> Any:
        """A data frame of `query`, `neighbour` and `value`, with a row for each pair and none for padding.

        Rows go by the ids of an `Index`, by the index of a pandas frame, or else by position. `library` is
        "pandas", "polars" or "pyarrow": by default that of the rows, or the first that is installed.
        """
        return long_table(self, self._row_labels, library)

    @hosted()
    def to_scipy(self) -> Any:
        """A CSR array of queries by corpus rows. Each row is best first, and a value of 0 is stored."""
        from scipy.sparse import csr_array

        values, rows, offsets = map(to_numpy, self._hits())
        # SciPy sorts indices in place when it pleases, which must not reorder this result.
        return csr_array((values, rows, offsets), shape=(len(offsets) - 1, self.corpus_size), copy=True)


class _NeighbourFields(NamedTuple):
    values: Array
    indices: Array


@picklable("Neighbours")
class Neighbours(_Found, _NeighbourFields):
    """The result of `knn`. Both arrays have shape ``(..., n, k)``, best first."""

    def _hits(self) -> tuple[Array, Array, Array]:
        if self.indices.ndim != 2:
            raise ValueError(
                f"a graph needs a result of shape (n, k), not {tuple(self.indices.shape)}; search rows "
                "without leading axes, and pass groups= to keep batches apart"
            )
        if is_lazy(self.indices):
            return mapped(to_numpy, self)._hits()
        xp, found = namespace(self.indices), self.indices >= 0
        queries = xp.astype(xp.nonzero(found)[0], xp.int64, copy=False)
        return self.values[found], self._columns[found], offsets_of(xp, queries, self.indices.shape[0])


class _MatchFields(NamedTuple):
    values: Array
    indices: Array
    offsets: Array


@picklable("Matches")
class Matches(_Found, _MatchFields):
    """The result of `within`. Query i owns ``offsets[i]:offsets[i + 1]`` of `values` and `indices`."""

    def row(self, query: int) -> Neighbours:
        """The matches of one query, best first."""
        count, query = self.offsets.shape[0] - 1, operator.index(query)
        if not -count <= query < count:
            raise IndexError(f"query {query} is out of range for a search of {count} queries")
        own = slice(int(self.offsets[query % count]), int(self.offsets[query % count + 1]))
        found = Neighbours.among(self.corpus_size, self.values[own], self.indices[own])
        found._names = None if self._names is None else self._names[own]
        found.recall = self.recall
        return found._about(self._row_labels.for_query(query % count))

    def _hits(self) -> tuple[Array, Array, Array]:
        return self.values, self._columns, self.offsets


@picklable("Contingency")
class Contingency(NamedTuple):
    """For each pair of rows, how many features are present in both, in one, and in neither."""

    both: Array
    only_x: Array
    only_y: Array
    neither: Array
