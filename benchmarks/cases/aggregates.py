"""Sums, maxima and log-sum-exps over pairs, without gradients."""

from dataclasses import dataclass, replace

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Accuracy, Case, Contender, Demand, Work, peer

CHECKED_QUERIES = 16
# torch is quickest when a chunk of the matrix has about this many entries, which stay in the cache.
CHUNK_PAIRS = 2**20


@dataclass
class Gaussian(Work):
    """The log-sum-exp of -|x - y|² / d, or with `values`, the matrix of its exponentials times those."""

    x: np.ndarray
    y: np.ndarray
    values: np.ndarray | None = None

    def ours(self, bench):
        rate = -1 / self.x.shape[1]
        if self.values is None:
            given = {"op": "logsumexp", "kernel": lambda xp, d: rate * d}
        else:
            given = {"values": self.values, "kernel": lambda xp, d: xp.exp(rate * d)}
        return Contender(lambda: xd.reduce(self.x, self.y, "sqeuclidean", **given))

    def check(self, result):
        y, step = self.y.astype(float), max(len(self.x) // CHECKED_QUERIES, 1)
        terms = np.stack([np.exp(-((row - y) ** 2).mean(axis=1)) for row in self.x[::step]])
        found = np.asarray(result)[::step]
        if self.values is None:
            error = abs(found - np.log(terms.sum(axis=1))).max()
        else:
            error = (abs(found - terms @ self.values) / (terms @ abs(self.values))).max()
        return Accuracy(float(error), bool(error <= 1e-5))

    def demand(self, result):
        width = self.x.shape[1] + (0 if self.values is None else self.values.shape[1])
        return Demand(self.x.nbytes + self.y.nbytes, len(self.x) * len(self.y) * width, "float32")


def by_products(x, y, norms, values):
    """The expanded form, with the queries' own norms taken out of the sum."""
    import torch

    rate = 1 / x.shape[1]
    scores, own = torch.addmm(norms, x, y.T, beta=-rate, alpha=2 * rate), -rate * (x * x).sum(1)
    return scores.logsumexp(1) + own if values is None else (scores.exp_() @ values) * own.exp()[:, None]


def by_differences(x, y, norms, values):
    scores = -((x[:, None] - y) ** 2).mean(-1)
    return scores.logsumexp(1) if values is None else scores.exp() @ values


def in_chunks(work, bench, formula):
    import torch

    x, y = bench.tensor(work.x), bench.tensor(work.y)
    values = None if work.values is None else bench.tensor(work.values)
    # A matrix product also needs chunks that are tall enough to repay reading the corpus.
    height = max(CHUNK_PAIRS // len(y), min(2 * x.shape[1], 512), 1)

    def call():
        norms = (y * y).sum(1)
        return torch.cat([formula(chunk, y, norms, values) for chunk in x.split(height)])

    return Contender(call)


@peer("torch in chunks")
def torch_gaussian(work, bench):
    return in_chunks(work, bench, by_products)


@peer("torch.compile")
def compiled_gaussian(work, bench):
    import torch

    torch.compiler.reset()
    formula = by_differences if work.x.shape[1] < 8 and work.values is None else by_products
    return replace(in_chunks(work, bench, torch.compile(formula, dynamic=False)), compiles=True)


def gaussian(name, n, m, width, target, columns=0):
    def build(bench):
        x, y = data.gaussian(bench, n, m, width)
        return Gaussian(x, y, data.normal(len(y), columns, "float32", 2) if columns else None)

    what = f"Gaussian kernel times {columns:,} vector{'s' * (columns > 1)}" if columns else "Log-sum-exp"
    size = f"{n:,}²" if n == m else f"{n:,} × {m:,}"
    return Case(
        f"reduce/{name}", f"{what}, {size} × {width}", build, (torch_gaussian, compiled_gaussian), target
    )


@dataclass
class LateInteraction(Work):
    """For each document, the sum over the query's tokens of the largest product with one of its own."""

    query: np.ndarray
    tokens: np.ndarray
    lengths: np.ndarray

    def documents(self):
        return np.split(self.tokens, np.cumsum(self.lengths)[:-1])

    def stacked(self):
        """The documents as one array, or None if they are ragged."""
        is_even = (self.lengths == self.lengths[0]).all()
        return self.tokens.reshape(len(self.lengths), self.lengths[0], -1) if is_even else None

    def ours(self, bench):
        by = np.repeat(np.arange(len(self.lengths)), self.lengths)
        return Contender(
            lambda: xd.reduce(self.query, self.tokens, "dot", op="max", by=by, similarity=True).sum(axis=0)
        )

    def check(self, result):
        true = [(each @ self.query.T.astype(float)).max(axis=0).sum() for each in self.documents()[::97]]
        error = float(abs(np.asarray(result)[::97] / true - 1).max())
        return Accuracy(error, error <= 1e-5)

    def demand(self, result):
        return Demand(self.tokens.nbytes, len(self.query) * self.tokens.size, "float32")


@peer("maxsim-cpu")
def maxsim(work, bench):
    import maxsim_cpu

    if (stacked := work.stacked()) is not None:
        return Contender(lambda: maxsim_cpu.maxsim_scores(work.query, stacked))
    documents = work.documents()
    return Contender(lambda: maxsim_cpu.maxsim_scores_variable(work.query, documents))


@peer("torch")
def torch_late(work, bench):
    import torch

    query, tokens, lengths = map(bench.tensor, (work.query, work.tokens, work.lengths))
    if (stacked := work.stacked()) is not None:
        chunks = bench.tensor(stacked).split(max(CHUNK_PAIRS // (len(query) * stacked.shape[1]), 1))
        return Contender(lambda: torch.cat([(chunk @ query.T).amax(1).sum(1) for chunk in chunks]))
    return Contender(lambda: torch.segment_reduce(tokens @ query.T, "max", lengths=lengths).sum(1))


def late_interaction(name, shortest, longest):
    def build(bench):
        lengths = np.random.default_rng(0).integers(shortest, longest + 1, bench.rows(5000))
        query, tokens = data.normal(32, 128, "float32", 0), data.normal(int(lengths.sum()), 128, "float32", 1)
        return LateInteraction(query, tokens, lengths)

    length = f"{shortest}" if shortest == longest else f"{shortest} to {longest}"
    title = f"Late interaction, 32 tokens against 5,000 documents of {length} × 128"
    return Case(f"reduce/{name}", title, build, (maxsim, torch_late), 3)


CASES = [
    gaussian("logsumexp-3", 20_000, 20_000, 3, 4),
    gaussian("logsumexp-64", 10_000, 10_000, 64, 2),
    gaussian("logsumexp-384", 8192, 8192, 384, 1.8),
    gaussian("logsumexp-few", 3, 2_000_003, 11, 2),
    gaussian("product-1", 20_000, 20_000, 3, 2, columns=1),
    gaussian("product-21", 9001, 11_003, 9, 2, columns=21),
    late_interaction("late-even", 180, 180),
    late_interaction("late-ragged", 20, 340),
]
