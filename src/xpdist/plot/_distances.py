"""Pictures of a matrix of distances."""

from __future__ import annotations

from typing import Any

import numpy as np

from xpdist._api.squareform import squareform
from xpdist._base.arrays import to_numpy
from xpdist._base.options import whole_number
from xpdist._inputs.frames import is_frame
from xpdist._inputs.labels import HostArray
from xpdist._statistics.data import one_of, read_data, read_square
from xpdist.plot._canvas import Axes, axes_or_new, module, name_ticks
from xpdist.plot._points import GREY, Groups, points, read_groups
from xpdist.plot._variables import row_names

_MOST_NAMES = 50


def _names(d: Any, labels: Any, count: int) -> list[str]:
    labels = [str(name) for name in read_data(d).layout.names] if labels is None and is_frame(d) else labels
    return row_names(labels, count)


def _symmetric(d: HostArray) -> HostArray:
    both = np.add(d, d.T, dtype=np.float64) / 2
    np.fill_diagonal(both, 0)
    return both


def _complete(d: Any, picture: str) -> HostArray:
    """The symmetric matrix of `d`, for a picture that has no way to show a missing distance."""
    matrix = to_numpy(read_square(d))
    if (count := len(matrix)) < 2:
        raise ValueError(f"d has {count} rows, but a {picture} needs at least two")
    if (odd := np.argwhere(~(np.isfinite(matrix) & (matrix >= 0)) & ~np.eye(count, dtype=bool))).size:
        raise ValueError(
            f"d[{odd[0, 0]}, {odd[0, 1]}] is {matrix[tuple(odd[0])]}, but a {picture} needs distances that "
            "are finite and not negative; drop such rows, or fill their missing values with xd.impute"
        )
    return _symmetric(matrix)


def _tree(symmetric: HostArray, method: str = "average") -> HostArray:
    condensed = squareform(symmetric)
    known = condensed[np.isfinite(condensed)]
    # Rows that cannot be compared count as the furthest apart. A shift changes no cluster.
    condensed = np.where(np.isfinite(condensed), condensed, known.max(initial=0)) - known.min(initial=0)
    return module("scipy.cluster.hierarchy").linkage(
        condensed, method, optimal_ordering=len(symmetric) <= 300
    )


def _order(matrix: HostArray, groups: Groups) -> HostArray:
    """The groups in turn, each in the order of its own clustering."""
    parts = [np.flatnonzero(groups.codes == code) for code in range(len(groups.colours))]
    for rows in parts:
        if len(rows) > 2:
            with np.errstate(invalid="ignore"):
                tree = _tree(_symmetric(matrix if len(parts) == 1 else matrix[np.ix_(rows, rows)]))
            rows[:] = rows[module("scipy.cluster.hierarchy").leaves_list(tree)]
    return np.concatenate(parts)


def heatmap_order(d: Any, *, by: Any = None) -> HostArray:
    """The indices of the rows from the top of their `heatmap` down, as a NumPy array. Nothing is drawn."""
    matrix = to_numpy(read_square(d))
    return _order(matrix, read_groups(by, None, len(matrix)))


def heatmap(d: Any, *, labels: Any = None, by: Any = None, ax: Axes | None = None) -> Axes:
    """A square or condensed matrix of distances, in the order of average-linkage clustering.

    Groups of near rows show as dark squares on the diagonal, and missing distances are grey. Up to 50 rows
    are named, by their `labels`, a frame's column names, or their indices. With `by`, a label for each row,
    the rows of each label stay together, and a strip of its colour marks them.
    """
    matrix = to_numpy(read_square(d))
    if not (count := len(matrix)):
        raise ValueError("d has no rows, so there is nothing to draw")
    names, groups = _names(d, labels, count), read_groups(by, None, count)
    order = _order(matrix, groups)
    ax = axes_or_new(ax, (7.2 if groups.labels else 6.2, 5.2))
    colours = module("matplotlib").colormaps["viridis"].with_extremes(bad="lightgrey")
    image = ax.imshow(matrix[np.ix_(order, order)], cmap=colours, interpolation_stage="data")
    ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label="distance")
    if groups.labels:
        _mark_groups(ax, groups._replace(codes=groups.codes[order]))
    if count > _MOST_NAMES:
        grouped = " within their groups" * bool(groups.labels)
        ax.set(xticks=[], yticks=[], xlabel=f"{count:,} rows, ordered by clustering{grouped}")
        return ax
    ax.tick_params(labelsize="medium" if count <= 15 else "small" if count <= 30 else "xx-small", length=0)
    name_ticks(ax.yaxis, [names[place] for place in order], _MOST_NAMES)
    upright = count * (max(map(len, names)) + 1) <= 50
    ax.set_xticks(range(count), [names[place] for place in order], rotation=0 if upright else 90)
    return ax


def _mark_groups(ax: Axes, groups: Groups) -> None:
    # Matplotlib leaves too little room for a legend beside axes of a fixed shape.
    ax.set_aspect("auto")
    strip = ax.inset_axes((0, 1.01, 1, 0.035), xticks=[], yticks=[], frame_on=False)
    strip.imshow(groups.colours[groups.codes][None], aspect="auto", interpolation="nearest")
    for edge in np.flatnonzero(np.diff(groups.codes)) + 0.5:
        for line in (ax.axhline, ax.axvline):
            line(edge, color="white", linewidth=1)
    # The legend is a fixed distance beyond the colour bar, which leaves room for the bar's own labels.
    shift = module("matplotlib.transforms").ScaledTranslation(0.8, 0, ax.figure.dpi_scale_trans)
    groups.legend(ax, loc="upper left", bbox_to_anchor=(1.07, 1), bbox_transform=ax.transAxes + shift)


def dendrogram(
    d: Any,
    *,
    labels: Any = None,
    method: str = "average",
    clusters: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The tree in which clustering joins the rows of a square or condensed matrix of distances.

    `method` is the linkage: "average", "single", "complete" or, for Euclidean distances, "ward". `clusters`
    cuts the tree into at most so many, and colours them. Rows are named as in `heatmap`. Of more than 50,
    only the last 50 branches are drawn, each with its number of rows.
    """
    method = one_of("method", method, ("average", "single", "complete", "ward"))
    clusters = 1 if clusters is None else whole_number("clusters", clusters, 1, "the number of clusters")
    count = len(matrix := _complete(d, "dendrogram"))
    names, tree = _names(d, labels, count), _tree(matrix, method)
    names += [f"({size:,.0f} rows)" for size in tree[:, 3]]
    # The cut lies between two joins. SciPy colours those below it, which includes any that tie.
    heights = np.r_[0, tree[:, 2]]
    cut = np.nextafter(heights[-min(clusters, count) :][:2].mean(), np.inf) if clusters > 1 else 0
    shape = module("scipy.cluster.hierarchy").dendrogram(
        tree, _MOST_NAMES, "lastp", color_threshold=cut, above_threshold_color="0.25", no_plot=True
    )
    leaves = [names[leaf] for leaf in shape["leaves"]]
    ax = axes_or_new(ax, (6.4, max(0.17 * len(leaves) + 0.8, 3)))
    for across, down, colour in zip(shape["dcoord"], shape["icoord"], shape["color_list"], strict=True):
        # SciPy puts its leaves 10 apart, from 5.
        ax.plot(across, (np.array(down) - 5) / 10, color=colour, linewidth=1.2, clip_on=False)
    if clusters > 1:
        ax.axvline(cut, color=GREY, linestyle="--", linewidth=1)
    name_ticks(ax.yaxis, leaves, _MOST_NAMES)
    ax.tick_params("y", length=0, labelsize="medium" if len(leaves) <= 20 else "small")
    ax.set(xlim=(0, 1.03 * heights[-1] or 1), ylim=(len(leaves) - 0.3, -0.7))
    ax.set_xlabel(f"distance ({method} linkage)")
    ax.spines[["left", "top", "right"]].set_visible(False)
    return ax


def projection_coordinates(d: Any) -> HostArray:
    """The points of the `projection` of `d`, as a NumPy array of shape (rows, 2). Nothing is drawn."""
    return _projected(_complete(d, "projection"))[0]


def _projected(matrix: HostArray) -> tuple[HostArray, float]:
    """The points and their stress. The matrix is overwritten."""
    unit = matrix.max() or 1.0
    matrix /= unit
    places = _classical_scaling(matrix)
    errors = module("scipy.spatial.distance").cdist(places, places) - matrix
    return places * unit, float(np.linalg.norm(errors) / (np.linalg.norm(matrix) or 1))


def projection(d: Any, *, labels: Any = None, by: Any = None, ax: Axes | None = None) -> Axes:
    """The rows of a square or condensed matrix as points whose distances are near those given.

    This is classical multidimensional scaling, which for Euclidean distances is PCA. The title gives the
    stress, the relative error of the distances in the picture. `labels` are written beside the points, and
    `by` colours them; each has one value a row.
    """
    count = len(matrix := _complete(d, "projection"))
    groups, names = read_groups(by, None, count), [] if labels is None else row_names(labels, count)
    places, stress = _projected(matrix)
    ax = axes_or_new(ax)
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
