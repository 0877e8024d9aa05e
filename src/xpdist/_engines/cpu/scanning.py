"""One thread's part in a search."""

from __future__ import annotations

import ctypes

import numpy as np

from xpdist._base.spans import ceil_div
from xpdist._engines.cpu.kernels.search.entries import MAX_INT64
from xpdist._engines.cpu.kernels.search.kd_tree import PAIR_WORK, tree_search_kernel
from xpdist._engines.cpu.kernels.search.state import StreamState
from xpdist._engines.cpu.methods import Method
from xpdist._engines.cpu.strategy import Strategy, Task
from xpdist._engines.cpu.tree import Tree
from xpdist._engines.cpu.window import Window, set_filters
from xpdist._engines.cpu.workload import Host, batch_step
from xpdist._llvm.native import Scratch, address

# After giving up, the screen waits for at least this many columns, and four times as many each time.
FIRST_WAIT = 4096


class Scanner:
    """One thread's state and scratch for one window. The caller fills in the state's lists."""

    def __init__(self, strategy: Strategy, window: Window, most_queries: int, warm_up: int) -> None:
        """A query may let `warm_up` pairs through the screen in vain before its limit is expected to hold."""
        self._strategy, self._window, self._most_queries = strategy, window, most_queries
        self._arguments: dict[Method, tuple[list[int], Scratch | None]] = {}
        self._waiting, self._wait = 0, FIRST_WAIT
        x, y, load = window.x, window.y, strategy.load
        self.state = state = StreamState()
        state.parameters, state.d, state.n, state.stride = (
            load.parameters_address,
            load.d,
            window.n,
            window.stride,
        )
        state.x, state.x_batch_step = address(x), x.strides[0] // x.itemsize * (len(x) > 1)
        state.y, state.y_batch_step = address(y), batch_step(y)
        self.address = ctypes.addressof(state)
        state.budget = state.max_budget = most_queries * warm_up + 1024
        if strategy.tree is not None:
            self._earned = window.m * strategy.pair_work + warm_up * PAIR_WORK // 4
            state.budget, state.max_budget = self._earned, 8 * self._earned
        set_filters(state, window.allow)
        if window.numbers is not None:
            state.query_numbers = address(window.numbers)

    def _run(self, method: Method, both_ways: bool, *ranges: int) -> int:
        if method not in self._arguments:
            self._arguments[method] = method.arguments(self._most_queries, self._window.stride == 1)
        return method.kernel(both_ways).run(
            self.address, self._window.batches, *ranges, *self._arguments[method][0]
        )

    def _scan_tree(self, tree: Tree, task: Task) -> None:
        """A query earns what a direct scan would cost. While the tree is in debt, that scan takes over."""
        kernel, (top, bottom, left, right, _) = tree_search_kernel(self._strategy.load.program), task
        top = kernel.run(self.address, 1, top, bottom, left, right, *tree.arguments, self._earned)
        if top < bottom:
            self._run(self._strategy.direct, False, top, bottom, left, right)
            self.state.budget += (bottom - top) * self._earned // 8

    def scan(self, task: Task) -> None:
        if self._strategy.tree is not None:
            self._scan_tree(self._strategy.tree, task)
            return
        top, bottom, left, right, both_ways = task
        screen, direct, state = self._strategy.screen, self._strategy.direct, self.state
        while left < right:
            if screen is None or self._waiting:
                stop = right if screen is None else min(left + self._waiting, right)
                self._run(direct, both_ways, top, bottom, left, stop)
                self._waiting, left = max(self._waiting - ceil_div(stop - left, 64) * 64, 0), stop
                continue
            start, left = left, self._run(screen, both_ways, top, bottom, left, right)
            if left - start >= FIRST_WAIT:
                self._wait = FIRST_WAIT
            if left < right:
                stop = min(left + screen.columns, right)
                if state.stopped_at < bottom:
                    self._run(direct, both_ways, state.stopped_at, bottom, left, stop)
                left, state.budget = stop, 16 * self._most_queries + 1024
                self._waiting, self._wait = self._wait, 4 * self._wait


def open_cuts(count: int, dtype: str, limit: float = np.nan) -> tuple[Host, Host]:
    """Limits and lasts that let any index through. Kernels read whole vectors, so there are some to spare."""
    return np.full(count + 64, limit, dtype), np.full(count + 64, MAX_INT64, np.int64)
