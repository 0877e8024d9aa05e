"""The ways in which a search can run. All of them give the same result, bit for bit."""

from __future__ import annotations

from typing import Literal, NamedTuple

from xpdist._base.spans import ceil_div
from xpdist._engines.cpu.kernels.program import Program, program_for
from xpdist._engines.pairs import Corpus, Pairs
from xpdist._engines.problem import Problem

TileKind = Literal["single pairs", "packed", "unpacked"]


class SearchPlan(NamedTuple):
    selection: Literal["materialise", "streaming", "adaptive"]
    """To materialise is to store all values of a few queries at a time, and select from those. Streaming
    holds each value against its query's threshold, and stores only those that pass. An adaptive radius
    search streams, unless a sample shows so many hits that materialising is quicker."""
    tiles: TileKind
    """How exact values are computed. Behind int8 codes or a tree, this takes over if those give up."""
    prefilter: Literal["int8", "k-d tree", "popcount"] | None = None
    keeps_prepared: bool = False
    """Whether the corpus keeps its panels, codes or tree for later searches."""
    each_pair_once: bool = False
    """Whether a search of rows among themselves offers each value to both of its rows."""
    sampled_thresholds: bool = False
    """Whether a search of evenly spaced rows sets the first thresholds of a streaming top-k."""
    folded_bits: bool = False
    """Whether packed bits are first compared in a short folded form, which bounds their values."""

    def corpus_of(self, pairs: Pairs) -> Corpus:
        """Where a call puts what it derives from the corpus."""
        corpus = pairs.corpus if self.keeps_prepared and pairs.corpus else Corpus(pairs.y)
        return corpus if pairs.allow.probes is None else pairs.allow.probes[1].ordered(corpus)


class SearchProblem(NamedTuple):
    """A problem with its program: in each batch, n queries against m rows of length d."""

    problem: Problem
    program: Program
    batches: int
    n: int
    m: int
    d: int
    k: int
    """It is 0 in a radius search."""

    @staticmethod
    def of(problem: Problem) -> SearchProblem:
        assert problem.graph is not None
        (x_batches, n, _), (y_batches, m, d) = problem.x_shape, problem.y_shape
        program = program_for(problem.engine.machine, problem.graph, d, (problem.x_dtype, problem.y_dtype))
        k = problem.setting if isinstance(problem.setting, int) else 0
        return SearchProblem(problem, program, max(x_batches, y_batches), n, m, d, k)

    @property
    def is_listed(self) -> bool:
        """Whether the pairs are a list of blocks."""
        return self.problem.blocks is not None

    @property
    def typical(self) -> SearchProblem:
        """A list of blocks as batches of equal size, with about as many queries, rows and pairs in all."""
        if (sizes := self.problem.blocks) is None:
            return self
        batches = ceil_div(self.problem.batches * self.problem.n, sizes.queries)
        return self._replace(batches=batches, n=sizes.queries, m=sizes.rows, k=min(self.k, sizes.rows))

    @property
    def row_bytes(self) -> int:
        """The size of a row once it has been loaded."""
        return self.d * self.program.item_bytes

    @property
    def gathered_bytes(self) -> int:
        """The scratch for each row of a block. The rows of a cell lie apart, and are copied together."""
        return self.stored_bytes * self.problem.filter.probed

    @property
    def stored_bytes(self) -> int:
        """The size of a corpus row in memory, which is less if it is compact."""
        return self.d * self.program.stored.size
