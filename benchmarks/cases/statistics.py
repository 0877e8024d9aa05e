"""Statistics and transforms of columns, beside their counterparts in NumPy, SciPy and scikit-learn."""

import importlib

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Accuracy, Case, Contender, Peer, Work

SHAPES = {
    "column": (4_000_000, 1, "float32"),
    "narrow": (500_000, 8, "float64"),
    "wide": (8000, 512, "float32"),
    "short": (20, 50_000, "float64"),
    "middling": (500, 400, "float32"),
    "small": (100, 5, "float64"),
}
LARGE = ("column", "narrow", "wide")


class Columns(Work):
    def __init__(self, x, call, counterpart):
        self.x, self.call, self.counterpart = x, call, counterpart

    def ours(self, bench):
        return Contender(lambda: self.call(self.x))

    def theirs(self, bench):
        return Contender(lambda: self.counterpart(self.x))

    def check(self, result):
        truth = self.counterpart(self.x.astype(np.float64))
        error = float(np.nanmax(abs(result - truth)) / np.nanmax(abs(truth)))
        return Accuracy(error, error <= (1e-5 if self.x.dtype == np.float32 else 1e-10))


def down(name, **params):
    """NumPy's function of that name, down the columns."""
    return "NumPy", lambda x: getattr(np, name)(x, axis=0, **params)


def scipy(name, *args):
    return "SciPy", lambda x: getattr(importlib.import_module("scipy.stats"), name)(x, *args, axis=0)


def sklearn(module, name, **params):
    def call(x):
        estimator = getattr(importlib.import_module(f"sklearn.{module}"), name)(**params)
        return estimator.fit_transform(x.reshape(len(x), -1)).reshape(*x.shape[:1], *[-1] * (x.ndim - 1))

    return "scikit-learn", call


def mean_absolute_deviation(x):
    return abs(x - x.mean(axis=0)).mean(axis=0)


def case(name, call, counterpart, shape, missing=0.0):
    count, width, dtype = SHAPES[shape]

    def build(bench):
        x = data.gaussian(bench, count, 1, width, dtype)[0] * np.arange(1, width + 1, dtype=dtype) + 5
        x[np.random.default_rng(0).random(x.shape) < missing] = np.nan
        return Columns(x[:, 0] if width == 1 else x, call, counterpart[1])

    return Case(
        f"statistics/{name}-{shape}",
        f"`{name}`, {count:,} × {width}, {dtype}",
        build,
        (Peer(counterpart[0], Columns.theirs),),
        1 / 1.2,
    )


COMPLETE = {
    "mean": (lambda x: xd.stats.mean(x), down("mean")),
    "variance": (lambda x: xd.stats.variance(x), down("var")),
    "median": (lambda x: xd.stats.median(x), down("median")),
    "quantile": (lambda x: xd.stats.quantile(x, [0.1, 0.9]), down("quantile", q=[0.1, 0.9])),
    "trimmed-mean": (lambda x: xd.stats.mean(x, trim=0.1), scipy("trim_mean", 0.1)),
    "zscore": (lambda x: xd.prepare.zscore(x), scipy("zscore")),
    "minmax": (lambda x: xd.prepare.minmax(x), sklearn("preprocessing", "MinMaxScaler")),
}
INCOMPLETE = {
    "mean-with-nan": (lambda x: xd.stats.mean(x), down("nanmean")),
    "variance-with-nan": (lambda x: xd.stats.variance(x), down("nanvar")),
    "median-with-nan": (lambda x: xd.stats.median(x), down("nanmedian")),
}

CASES = [
    *(case(name, *pair, shape) for name, pair in COMPLETE.items() for shape in LARGE),
    *(case(name, *pair, "narrow", missing=0.1) for name, pair in INCOMPLETE.items()),
    case("pca", lambda x: xd.prepare.pca(x, 2), sklearn("decomposition", "PCA", n_components=2), "narrow"),
    *(case("variance", *COMPLETE["variance"], shape) for shape in ("short", "middling", "small")),
    *(
        case(
            "mean-absolute-deviation",
            lambda x: xd.stats.mean_absolute_deviation(x),
            ("NumPy", mean_absolute_deviation),
            shape,
        )
        for shape in ("short", "middling")
    ),
    case(
        "discretize",
        lambda x: xd.prepare.discretize(x),
        sklearn("preprocessing", "KBinsDiscretizer", encode="ordinal", strategy="uniform"),
        "middling",
    ),
]
