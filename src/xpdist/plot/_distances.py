"""Pictures of a matrix of distances."""

from __future__ import annotations

from typing import Any

import numpy as np

from xpdist._api.squareform import squareform
from xpdist._base.arrays import to_numpy
from xpdist._inputs.frames import is_frame
from xpdist._inputs.labels import HostArray
from xpdist._statistics.data import coded, read_data, read_labels, read_square
from xpdist.plot._canvas import Axes, axes_or_new, module, name_ticks, plain
from xpdist.plot._points import points, read_groups

_MOST_NAMES = 50


def _names(labels: Any, count: int) -> list[str]:
    codes, known = coded(read_labels(labels, "labels", None, count))
    return ["" if code < 0 else plain(known[code], 20) for code in codes]


def _symmetric(d: HostArray) -> HostArray:
    both = np.add(d, d.T, dtype=np.float64) / 2
    np.fill_diagonal(both, 0)
    return both


def heatmap(d: Any, *, labels: Any = None, ax: Axes | None = None) -> Axes:
    """A square or condensed matrix of distances, in the order of average-linkage clustering.

    Groups of near rows show as dark squares on the diagonal, and missing distances are grey. Up to 50 rows
    are named, by their `labels`, a frame's column names, or their indices.
    """
    matrix = to_numpy(read_square(d))
    count, order = len(matrix), np.arange(len(matrix))
    if not count:
        raise ValueError("d has no rows, so there is nothing to draw")
    labels = [str(name) for name in read_data(d).layout.names] if labels is None and is_frame(d) else labels
    names = [str(place) for place in order] if labels is None else _names(labels, count)
    if count > 2:
        hierarchy = module("scipy.cluster.hierarchy")
        with np.errstate(invalid="ignore"):
            condensed = squareform(_symmetric(matrix))
        known = condensed[np.isfinite(condensed)]
        # Rows that cannot be compared count as the furthest apart. A shift changes no cluster.
        condensed = np.where(np.isfinite(condensed), condensed, known.max(initial=0)) - known.min(initial=0)
        order = hierarchy.leaves_list(hierarchy.linkage(condensed, "average", optimal_ordering=count <= 300))
    ax = axes_or_new(ax, (6.2, 5.2))
    colours = module("matplotlib").colormaps["viridis"].with_extremes(bad="lightgrey")
    image = ax.imshow(matrix[np.ix_(order, order)], cmap=colours, interpolation_stage="data")
    ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label="distance")
    if count > _MOST_NAMES:
        ax.set(xticks=[], yticks=[], xlabel=f"{count:,} rows, ordered by clustering")
        return ax
    ax.tick_params(labelsize="medium" if count <= 15 else "small" if count <= 30 else "xx-small", length=0)
    name_ticks(ax.yaxis, [names[place] for place in order], _MOST_NAMES)
    upright = count * (max(map(len, names)) + 1) <= 50
    ax.set_xticks(range(count), [names[place] for place in order], rotation=0 if upright else 90)
    return ax


def projection(d: Any, *, labels: Any = None, by: Any = None, ax: Axes | None = None) -> Axes:
    """The rows of a square or condensed matrix as points whose distances are near those given.

    This is classical multidimensional scaling, which for Euclidean distances is PCA. The title gives the
    stress, the relative error of the distances in the picture. `labels` are written beside the points, and
    `by` colours them; each has one value a row.
    """
    matrix = to_numpy(read_square(d))
    count = len(matrix)
    if count < 2:
        raise ValueError(f"d has {count} rows, but a projection needs at least two")
    if (odd := np.argwhere(~(np.isfinite(matrix) & (matrix >= 0)) & ~np.eye(count, dtype=bool))).size:
        raise ValueError(
            f"d[{odd[0, 0]}, {odd[0, 1]}] is {matrix[tuple(odd[0])]}, but a projection needs distances that "
            "are finite and not negative; drop such rows, or fill their missing values with xd.impute"
        )
    groups, names = read_groups(by, None, count), [] if labels is None else _names(labels, count)
    matrix = _symmetric(matrix)
    unit = matrix.max() or 1.0
    matrix /= unit
    places = _classical_scaling(matrix)
    errors = module("scipy.spatial.distance").cdist(places, places) - matrix
    stress = np.linalg.norm(errors) / (np.linalg.norm(matrix) or 1)
    ax, places = axes_or_new(ax), places * unit
    points(ax, places[:, 0], places[:, 1], groups)
    for name, place in zip(names, places, strict=False):
        ax.annotate(name, place, xytext=(4, 3), textcoords="offset points", fontsize="small")
    ax.set(xlabel="first coordinate", ylabel="second coordinate", title=f"stress {stress:.0%}")
    ax.margins(0.15)
    ax.set_aspect("equal", adjustable="datalim")
    groups.legend(ax)
    return ax


def _classical_scaling(d: HostArray) -> HostArray:
    products = -0.5 * d**2
    products -= products.mean(axis=0)
    products -= products.mean(axis=1, keepdims=True)
    if len(d) <= 200 or not products.any():
        values, vectors = np.linalg.eigh(products)
    else:
        start = np.random.default_rng(0).standard_normal(len(d))
        values, vectors = module("scipy.sparse.linalg").eigsh(products, 2, which="LA", v0=start)
    places = vectors[:, [-1, -2]] * np.sqrt(np.maximum(values[[-1, -2]], 0))
    return places * np.where(places.max(axis=0) >= -places.min(axis=0), 1, -1)
