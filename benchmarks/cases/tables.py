"""Statistics of a frame with missing values, and relations between its columns, beside pandas and others."""

import importlib

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Accuracy, Case, Contender, Peer, Work

SHAPES = {"long": (100_000, 8), "wide": (300, 100)}


class Table(Work):
    """`classes` has one for each row, and follows the first column."""

    def __init__(self, frame, classes, call, counterpart):
        self.arguments, self.call, self.counterpart = (frame, classes), call, counterpart

    def ours(self, bench):
        return Contender(lambda: self.call(*self.arguments))

    def theirs(self, bench):
        return Contender(lambda: self.counterpart(*self.arguments))

    def check(self, result):
        found, truth = (np.asarray(own, float) for own in (result, self.counterpart(*self.arguments)))
        error = float(np.nanmax(abs(found - truth)) / np.nanmax(abs(truth)))
        return Accuracy(error, error <= 1e-10 and np.array_equal(np.isnan(found), np.isnan(truth)))


def case(name, call, peer, counterpart, shape, missing=0.1):
    count, width = SHAPES[shape]

    def build(bench):
        x, rng = np.exp(data.gaussian(bench, count, 1, width, "float64")[0]), np.random.default_rng(0)
        classes = np.digitize(x[:, 0] + rng.random(len(x)), [1, 1.5, 2, 3])
        x[rng.random(x.shape) < missing] = np.nan
        return Table(
            importlib.import_module("pandas").DataFrame(x).add_prefix("c"), classes, call, counterpart
        )

    title = f"`{name}`, {count:,} × {width}, {missing:.0%} missing"
    return Case(f"tables/{name}-{shape}", title, build, (Peer(peer, Table.theirs),), 1)


def entropies(frame, _):
    entropy = importlib.import_module("scipy.stats").entropy
    return [entropy(column.value_counts(), base=2) for _, column in frame.round().items()]


def best_columns(frame, classes):
    selection = importlib.import_module("sklearn.feature_selection")
    return selection.SelectKBest(k=3).set_output(transform="pandas").fit_transform(frame, classes)


def group_medians(frame, classes):
    return [[own.median for own in group.values()] for group in xd.describe(frame, by=classes).values()]


BESIDE_PANDAS = {
    "pearson": (lambda x, _: xd.associations(x, as_frame=True), lambda x, _: x.corr()),
    "spearman": (lambda x, _: xd.associations(x, "spearman", as_frame=True), lambda x, _: x.corr("spearman")),
    "span": (lambda x, _: xd.stats.span(x), lambda x, _: x.max() - x.min()),
    "skewness": (lambda x, _: xd.stats.skewness(x, ddof=1), lambda x, _: x.skew()),
    "geometric-mean": (lambda x, _: xd.stats.geometric_mean(x), lambda x, _: np.exp(np.log(x).mean())),
    "harmonic-mean": (lambda x, _: xd.stats.harmonic_mean(x), lambda x, _: 1 / (1 / x).mean()),
    "entropy": (lambda x, _: xd.stats.entropy(x.round()), entropies),
    "describe-by": (group_medians, lambda x, by: x.groupby(by).describe().xs("50%", axis=1, level=1)),
    "zscore-as-frame": (
        lambda x, _: xd.prepare.zscore(x, as_frame=True),
        lambda x, _: (x - x.mean()) / x.std(ddof=0),
    ),
}

CASES = [
    *(
        case(name, ours, "pandas", theirs, shape)
        for name, (ours, theirs) in BESIDE_PANDAS.items()
        for shape in SHAPES
    ),
    *(
        case(
            "select", lambda x, y: xd.prepare.select(x, target=y, k=3), "scikit-learn", best_columns, shape, 0
        )
        for shape in SHAPES
    ),
]
