"""Choosing how a search scans, and cutting it into tasks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from xpdist._base.spans import ceil_div, even_step
from xpdist._engines.cpu.methods import SCREEN_GAIN, Method, Pairwise, Screened, Tiled
from xpdist._engines.cpu.symmetry import rounds_symmetrically
from xpdist._engines.cpu.tree import Tree
from xpdist._engines.cpu.tuning import READING, TREE_AFTER, WORTH_A_THREAD
from xpdist._engines.cpu.window import Window
from xpdist._engines.cpu.workload import PAIRWISE_PENALTY, TINY, Workload
from xpdist._engines.pairs import Corpus

# Below these, encoding the rows or scoring the first candidates costs more than the screen saves.
SCREEN_QUERIES, SCREEN_ROWS, SCREEN_FEATURES = 24, 2048, 12
SCREEN_RADIUS_ROWS = 256
# With fewer rows for each neighbour, scoring the screen's candidates takes longer than a direct scan.
ROWS_A_NEIGHBOUR = 64
# Ordering a block by bit counts costs as much as scanning it for about a dozen queries.
PRUNE_QUERIES = 64
# A corpus keeps panels or codes, and a tree, once it has been scanned for so many queries, with `READING`.
KEPT_AFTER = SCREEN_QUERIES + READING
# Lists that threads share pass from cache to cache, so with this many queries for each they take their own,
# if the corpus can be packed for all of them in so many bytes for each place in a list, and in all.
APART_QUERIES, BYTES_A_PLACE, MOST_AHEAD = 32, 256, 2**24
TASKS_A_THREAD = 16
# A task must be short even if a search within a radius finds every one of its pairs.
MOST_PAIRS = 2**24
# A tree passes over most pairs, so each of its tasks spans as many as this many others.
TREE_TASKS = 8
LEAST_TRIANGLE = 2048
GOLDEN_SECTION = (math.sqrt(5) - 1) / 2


class Keeping(IntEnum):
    """What the searches of a corpus so far would have repaid, had it been made at the first."""

    NOTHING = 0
    PANELS = 1
    TREE = 2


_KEEPINGS = tuple(Keeping)


def keeping(reuse: int, batches: int) -> Keeping:
    return Keeping.NOTHING if batches > 1 else _KEEPINGS[(reuse >= KEPT_AFTER) + (reuse >= TREE_AFTER)]


class Strategy:
    """How one call scans: directly, and through the tree or the screen first if there is one."""

    def __init__(self, load: Workload, window: Window, corpus: Corpus, keeps: Keeping, k: int = 0) -> None:
        n, m, has_tiling = window.n, window.m, load.program.graph.tiling is not None
        work = window.batches * (n + READING) * m * load.program.work(load.d)
        self.load, self.threads = load, load.threads_for(work if has_tiling else work * PAIRWISE_PENALTY)
        apart = self.threads > 1 and window.batches == 1 and n >= APART_QUERIES * self.threads and k
        ahead = min(load.job.max_memory // 4, n * (k + 4) * BYTES_A_PLACE - 2**20, MOST_AHEAD) if apart else 0
        ahead = max(ahead, 0)
        self.room = (load.job.max_memory - ahead) // self.threads // 3
        """For each thread: for the direct scan, for the screen or the tree, and for its lists."""
        # A radius is a limit from the start, so there are no first candidates to score.
        early = not k and (corpus.keep or work >= 4 * WORTH_A_THREAD)
        self._least_screened = min(SCREEN_ROWS, SCREEN_RADIUS_ROWS) if early else SCREEN_ROWS
        self.direct: Method = Pairwise(load)
        self.screen: Screened | None = None
        self.tree: Tree | None = None
        if window.batches == 1 and Tree.pays(load, n, m, corpus.keep, keeps is Keeping.TREE):
            self.tree = corpus.derived(("tree", load.program.machine), lambda: Tree(load, window.y[0]))
            self._choose_tiles(window, corpus, keep=False)
        elif has_tiling and work > 4 * TINY:
            keep = keeps >= Keeping.PANELS
            crowded = n >= SCREEN_QUERIES and m < k * _rows_a_neighbour(load)
            if not crowded:
                self._choose_screen(window, corpus, keep)
            # Panels are kept only for a corpus that would never be screened, nor have a tree.
            only_way = keep and not (self._can_screen(window) or Tree.pays(load, n, m, True, True))
            self._choose_tiles(window, corpus, only_way)
        self.is_packed = (
            ahead > 0 and self.tree is None and (self.screen or self.direct).pack_ahead(corpus, ahead)
        )
        """Threads that take separate queries would then repeat no work."""
        self.most_queries = min(self.direct.most_queries, (self.screen or self.direct).most_queries)
        self.pair_work = load.program.work(load.d) * self.direct.slowness
        self.task_pairs = min(load.task_pairs(self.pair_work), MOST_PAIRS)

    def _can_screen(self, window: Window) -> bool:
        large = window.m >= self._least_screened and self.load.d >= SCREEN_FEATURES
        return large and len(window.y) == 1 and Screened.applies(self.load)

    def _choose_screen(self, window: Window, corpus: Corpus, keep: bool) -> None:
        if (keep or window.n >= SCREEN_QUERIES) and self._can_screen(window):
            screen = Screened(self.load, window.n, window.m, self.room)
            if screen.fits:
                screen.adapt(corpus)
                if keep:
                    screen.keep(corpus)
                self.screen = screen

    def _choose_tiles(self, window: Window, corpus: Corpus, keep: bool) -> None:
        if Tiled.pays(self.load, window.n, keep):
            room = self.room * (2 if self.screen is None and self.tree is None else 1)
            prune = keep or window.n >= PRUNE_QUERIES
            tiled = Tiled(self.load, window.n, window.m, room, self.load.program, keep, prune)
            if tiled.fits:
                if keep:
                    tiled.keep(corpus)
                self.direct = tiled


def _rows_a_neighbour(load: Workload) -> int:
    """`ROWS_A_NEIGHBOUR`, raised where a pair on its own costs more: if it is short, or folds its rows."""
    return ROWS_A_NEIGHBOUR * (2 if load.program.row_reductions else 1) * (load.d + 64) // load.d


def parts(strategy: Strategy, window: Window, most_queries: int) -> tuple[Iterable[tuple[slice, slice]], int]:
    """Ranges of batches and of queries, and how many threads take one each, not sharing its corpus."""
    batches, n, m, threads = window.batches, window.n, window.m, strategy.threads
    most = max(min(most_queries, strategy.most_queries, strategy.task_pairs // 256), 1)
    if threads == 1 and batches == 1 and n <= most:
        return [(slice(0, 1), slice(0, n))], 1
    apart = batches * n >= 8 * threads * most or m < 4 * n or batches >= 4 * threads
    apart = apart or strategy.is_packed or (strategy.tree is not None and n >= 64 * threads)
    if apart:
        most = min(most, max(ceil_div(batches * n, 4 * threads), min(256, ceil_div(batches * n, threads))))
    together = max(min(most // n, strategy.task_pairs // (n * m)), 1) if strategy.screen is None else 1
    step = even_step(n, most)
    ranges = (
        (slice(batch, min(batch + together, batches)), slice(top, min(top + step, n)))
        for batch in range(0, batches, together)
        for top in range(0, n, step)
    )
    return ranges, threads if apart else 1


class Task(NamedTuple):
    top: int
    bottom: int
    left: int
    """A multiple of 64."""
    right: int
    both_ways: bool = False
    """The columns are queries too, and each pair is offered to both of its rows."""

    @property
    def pairs(self) -> int:
        return (self.bottom - self.top) * (self.right - self.left) * (1 + self.both_ways)


class Tasks(NamedTuple):
    total: int
    numbered: Callable[[int], Task]
    """Some numbers may give a task with no columns."""
    most_queries: int
    threads: int

    def in_order(self) -> Iterator[Task]:
        return self._taking(range(self.total))

    def scattered(self) -> Iterator[Task]:
        return self._taking(scattered(self.total))

    def _taking(self, numbers: Iterable[int]) -> Iterator[Task]:
        return (task for task in map(self.numbered, numbers) if task.left < task.right)


def scattered(count: int) -> Iterator[int]:
    """The numbers below `count`, in an order of which any beginning is spread evenly over them."""
    step = next(step for step in itertools.count(round(count * GOLDEN_SECTION)) if math.gcd(step, count) == 1)
    return (number * step % count for number in range(count))


def across(strategy: Strategy, window: Window, threads: int) -> Tasks:
    """All of the window's queries against one part of the corpus after another, or for a tree the reverse."""
    if strategy.tree is not None:
        return _by_queries(strategy, window)
    n, m, block = window.n, window.m, (strategy.screen or strategy.direct).columns
    pairs_a_column = window.batches * (n + READING)
    screened_work = strategy.load.program.work(strategy.load.d) // SCREEN_GAIN
    column_work = pairs_a_column * (strategy.pair_work if strategy.screen is None else screened_work)
    threads = min(threads, strategy.load.threads_for(m * column_work))
    most = strategy.task_pairs // pairs_a_column
    if threads > 1:
        # For few queries a task is so quick that handing it out must be rare.
        tasks = min(TASKS_A_THREAD if n > READING else 2, ceil_div(m * column_work, threads * WORTH_A_THREAD))
        most = min(most, ceil_div(m, threads * tasks))
    step = even_step(m, most, block if most >= block and block % 64 == 0 else 64)
    return Tasks(ceil_div(m, step), lambda i: Task(0, n, i * step, min((i + 1) * step, m)), n, threads)


def _by_queries(strategy: Strategy, window: Window) -> Tasks:
    n, m = window.n, window.m
    step = even_step(n, TREE_TASKS * strategy.task_pairs // m)
    return Tasks(ceil_div(n, step), lambda i: Task(i * step, min((i + 1) * step, n), 0, m), step, 1)


def triangle(strategy: Strategy, window: Window) -> Tasks | None:
    """Tasks that compute each pair once, if the queries are the corpus and that pays."""
    direct, n = strategy.direct, window.n
    if window.x is not window.y or window.batches > 1 or n < LEAST_TRIANGLE or strategy.tree is not None:
        return None
    # Tall bands repeat more pairs on the diagonal, and short ones pack the columns more often.
    height = min(math.isqrt(128 * n), n // (2 * strategy.threads), strategy.most_queries) // 64 * 64
    suitable = isinstance(direct, Tiled) and not direct.layout.by_popcount and height >= 256
    if not suitable or not rounds_symmetrically(strategy.load.program.graph):
        return None
    width = ceil_div(min(strategy.task_pairs // height, 4 * height), 64) * 64 or 64
    bands, on_diagonal = ceil_div(n, height), ceil_div(height, width)

    def numbered(number: int) -> Task:
        """The diagonal comes first, and neighbours are in different bands so that threads keep apart."""
        turn, top = number // bands, number % bands * height
        bottom = min(top + height, n)
        if turn < on_diagonal:
            return Task(top, bottom, top + turn * width, min(top + (turn + 1) * width, bottom))
        left = bottom + (turn - on_diagonal) * width
        return Task(top, bottom, left, min(left + width, n), both_ways=True)

    return Tasks(bands * (on_diagonal + ceil_div(n, width)), numbered, height, strategy.threads)
