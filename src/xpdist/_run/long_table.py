"""The result of a search as a data frame with a row for each pair."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xpdist._base.arrays import to_numpy
from xpdist._base.pickling import picklable
from xpdist._inputs.labels import HostArray
from xpdist._inputs.new_frames import Style


@picklable("Neighbours.labels")
class RowLabels(NamedTuple):
    """What the rows of a search are called: a pandas index, an array of ids, or None for their positions."""

    library: str | None = None
    queries: Any = None
    corpus: Any = None

    @classmethod
    def of(cls, queries: Any, corpus: Any) -> RowLabels:
        first, second = Style.of(queries), Style.of(queries if corpus is None else corpus)
        return cls(first.library or second.library, first.labels, second.labels)

    def for_query(self, query: int) -> RowLabels:
        own = np.array([query]) if self.queries is None else self.queries[query : query + 1]
        return self._replace(queries=own)


def long_table(found: Any, labels: RowLabels, library: str | None) -> Any:
    """`found` is `Neighbours` or `Matches`."""
    values, indices = to_numpy(found.values), to_numpy(found.indices)
    if indices.ndim > 2:
        raise ValueError(
            f"a frame needs a result of shape (n, k), not {indices.shape}; search rows without leading axes, "
            "and pass groups= to keep batches apart"
        )
    if hasattr(found, "offsets"):
        counts = np.diff(to_numpy(found.offsets))
    else:
        counts = np.full(len(np.atleast_2d(indices)), indices.shape[-1])
    kept = slice(None) if indices.min(initial=0) == 0 else np.flatnonzero(indices >= 0)
    ids = indices if found.ids is found.indices else found.ids
    queries, neighbours = np.repeat(np.arange(len(counts)), counts)[kept], ids.ravel()[kept]
    columns = [_labelled(queries, labels.queries), _labelled(neighbours, labels.corpus), values.ravel()[kept]]
    return Style(library or labels.library).frame(["query", "neighbour", "value"], columns)


def _labelled(positions: HostArray, labels: Any) -> Any:
    if labels is None:
        return positions
    # The levels of a pandas MultiIndex become tuples.
    return (labels.to_flat_index() if hasattr(labels, "to_flat_index") else labels).take(positions)
