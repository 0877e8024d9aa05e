"""The part of a search that is being worked on."""

from __future__ import annotations

from dataclasses import dataclass, replace

from xpdist._arrays import to_numpy
from xpdist._engines.cpu.workload import Host
from xpdist._engines.job import Filter, broadcast_window
from xpdist._engines.tiles import ceil_div


@dataclass(frozen=True)
class Window:
    """Some queries (batches, n, d), and the rows and the filters that go with them."""

    x: Host
    y: Host
    allow: Filter
    batches: int
    numbers: Host | None = None
    """The places of the queries in the filters, if they are a selection."""
    stride: int = 1
    """Only one in this many rows is searched."""

    @staticmethod
    def whole(x: Host, y: Host, allow: Filter) -> Window:
        if allow.mask is not None or allow.labels is not None:
            mask = None if allow.mask is None else to_numpy(allow.mask)
            labels = None if allow.labels is None else (_labels(allow.labels[0]), _labels(allow.labels[1]))
            allow = Filter(mask, labels, allow.diagonal)
        return Window(x, y, allow, max(len(x), len(y)))

    @property
    def n(self) -> int:
        return self.x.shape[1]

    @property
    def m(self) -> int:
        return ceil_div(self.y.shape[1], self.stride)

    def part(self, batches: slice, queries: slice) -> Window:
        count = batches.stop - batches.start
        if count == self.batches and queries.stop - queries.start == self.n:
            return self
        x, y = broadcast_window(self.x, batches, queries), broadcast_window(self.y, batches)
        return Window(x, y, self.allow.window(queries, slice(None), batches), count)

    def selection(self, queries: Host) -> Window:
        return replace(
            self,
            x=self.x.take(queries, 1),
            numbers=queries if self.numbers is None else self.numbers[queries],
        )


def _labels(given: object) -> Host:
    labels = to_numpy(given)
    return labels if labels.flags.aligned else labels.copy()
