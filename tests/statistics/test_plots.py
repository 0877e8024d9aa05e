"""What the pictures show, read back from their artists."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpdist as xd

pytest.importorskip("scipy")
matplotlib = pytest.importorskip("matplotlib")
Figure = pytest.importorskip("matplotlib.figure").Figure

nan = np.nan
X = np.random.default_rng(0).standard_normal((60, 3))
DOLLARS = ["$a^{$", "_b", r"c\$ to $"]
PICTURES = [name for name in xd.plot.__all__ if name not in ("heatmap_order", "projection_coordinates")]


@pytest.fixture
def ax():
    return Figure().add_subplot()


def written(figure):
    """The figure as SVG, in which text stays text unless it is read as a formula."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(page := io.StringIO(), format="svg")
    return page.getvalue()


def draw(name, *args, **params):
    figure = Figure(figsize=(4, 3))
    given = {"figure": figure} if name in ("scatter_matrix", "pixels") else {"ax": figure.add_subplot()}
    assert getattr(xd.plot, name)(*args, **params, **given) is next(iter(given.values()))
    return figure


def test_points_come_from_any_library(backend, ax):
    x = np.r_[X, [[nan, 1, 1], [np.inf, 1, 1]]]
    xd.plot.scatter(backend.asarray(x[:, :2]), by=backend.asarray(x[:, 2] > 0), ax=ax)
    assert sorted(ax.collections[0].get_offsets().tolist()) == sorted(X[:, :2].tolist())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["False", "True"]


@pytest.mark.parametrize("name", PICTURES)
def test_labels_stay_text(name):
    table = np.rec.fromarrays([X[:, 0], X[:, 1], DOLLARS * 20], names=["$x^{$", "$y$", "$kind$"])
    first, labels = table[["$x^{$"]], table["$kind$"]
    args, params, shown = {
        "histogram": ([table[["$kind$"]]], {}, [*DOLLARS, "$kind$"]),
        "quantile": ([first], {}, ["$x^{$"]),
        "qq": ([first, table[["$y$"]]], {}, ["$x^{$", "$y$"]),
        "pixels": ([table], {"order_by": "$y$"}, [*DOLLARS, "$x^{$"]),
        "heatmap": ([xd.pdist(X[:3])], {"labels": DOLLARS}, DOLLARS),
        "dendrogram": ([xd.pdist(X[:3])], {"labels": DOLLARS}, DOLLARS),
        "faces": ([table[:3][["$x^{$", "$kind$"]]], {"labels": "$kind$"}, DOLLARS),
        "treemap": ([labels], {}, DOLLARS),
        "projection": ([xd.pdist(X)], {"by": labels, "labels": labels}, DOLLARS),
    }.get(name, ([table], {"by": "$kind$"}, [*DOLLARS, "$x^{$", "$kind$"]))
    page = written(draw(name, *args, **params))
    assert [text for text in shown if f">{text}<" not in page] == []


@pytest.mark.parametrize("name", sorted({*PICTURES} - {"heatmap", "projection", "dendrogram"}))
@pytest.mark.parametrize("values", [[], [nan, nan], [1e18, 1e18], [1.5, np.inf]], ids=str)
def test_degenerate_columns_still_draw(name, values):
    x = np.array(values) if name in ("histogram", "quantile", "qq") else np.c_[values, values]
    assert np.isfinite([(*own.get_xlim(), *own.get_ylim()) for own in draw(name, x).axes]).all()


def test_box_matches_matplotlib(ax):
    values = np.r_[X[:, 0], 9, -7]
    xd.plot.box(np.r_[values, nan], ax=ax)
    theirs = Figure().add_subplot()
    theirs.boxplot(values, patch_artist=True)
    for found, expected in zip(ax.lines, theirs.lines, strict=True):
        assert_allclose(np.sort(found.get_ydata()), np.sort(expected.get_ydata()))


def test_histograms_count_every_value():
    def bars(*args, **params):
        return [bar.get_height() for bar in draw("histogram", *args, **params).axes[0].patches]

    assert bars([1, 1, 2, 4, None]) == [2, 1, 0, 1]
    assert bars(["a", "b", "b", None]) == [2, 1]
    assert bars(X[:, 0], bins=7) == np.histogram(X[:, 0], 7)[0].tolist()
    far = bars(np.r_[X[:, 0], 1e12])
    assert (len(far), sum(far)) == (100, 61)
    assert sum(bars(np.arange("2020-01", "2020-03", dtype="M8[D]"))) == 60


def test_the_last_day_of_the_calendar():
    days = np.array(["2020-01-01", "9999-12-31"], dtype="M8[D]")
    for name, x in (("histogram", days), ("scatter_matrix", np.c_[days, days])):
        written(figure := draw(name, x))
        assert figure.axes[0].get_xlim()[1] == days[1].astype(float)


def test_quantile_plots():
    line = draw("quantile", [3, 1, None, 2, 4]).axes[0].lines[0]
    assert line.get_xydata().tolist() == [[0.125, 1], [0.375, 2], [0.625, 3], [0.875, 4]]
    assert draw("qq", [2, 1], [0, 2, 4, 6]).axes[0].lines[0].get_xydata().tolist() == [[1, 1], [2, 5]]
    assert_allclose(draw("qq", [5, 7]).axes[0].lines[0].get_xdata(), [-0.67449, 0.67449], rtol=1e-5)


def test_many_rows_are_thinned_but_keep_their_outliers():
    x = np.random.default_rng(1).standard_normal((50_000, 2))
    x[123] = 30
    heights = draw("quantile", x[:, 0]).axes[0].lines[0].get_ydata()
    assert (len(heights) < 5000, heights[0], heights[-1]) == (True, x[:, 0].min(), 30)
    cloud = draw("scatter", x).axes[0].images[0].get_array()[..., 3]
    assert np.count_nonzero(cloud[80:, 80:]) == 1
    lines = draw("parallel_coordinates", x).axes[0].images[0].get_array()[..., 3]
    assert (lines[-1].all(), lines[100:-1].any()) == (True, False)


def test_pixels_keep_a_row_in_one_place():
    windows = draw("pixels", [[3, 30], [1, 10], [2, nan]], order_by=0).axes
    found = [own.images[-1].get_array().filled(nan) for own in windows]
    assert_array_equal(found, [[[1, 2], [3, nan]], [[10, nan], [30, nan]]])


def test_heatmap_brings_clusters_together(backend, ax):
    d = xd.cdist([[0], [50], [1], [51], [2], [nan]])
    xd.plot.heatmap(backend.asarray(d), ax=ax)
    order = [int(text.get_text()) for text in ax.get_yticklabels()]
    assert np.count_nonzero(np.diff([place % 2 for place in order if place != 5])) == 1
    assert_array_equal(ax.images[0].get_array().filled(nan), d[np.ix_(order, order)])


@pytest.mark.parametrize("count", [2, 30, 300])
def test_projection_keeps_the_distances_of_a_plane(ax, count):
    d = xd.pdist(np.random.default_rng(2).random((count, 2)))
    xd.plot.projection(d, ax=ax)
    assert_allclose(np.sort(xd.pdist(ax.collections[0].get_offsets().data)), np.sort(d), atol=1e-7)
    assert ax.get_title() == "stress 0%"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.histogram(X), "one column"),
        (lambda p: p.histogram([1, 2], bins=[0, 1, np.inf]), "finite and distinct"),
        (lambda p: p.histogram(2**60 + np.arange(9)), f"subtract {2**60} first"),
        (lambda p: p.quantile(["a", "b"]), "no order"),
        (lambda p: p.box(["a", "b"]), "no column of numbers"),
        (lambda p: p.scatter(X), "from 1 to 2"),
        (lambda p: p.scatter([1, 2], [1]), "2 values but y has 1"),
        (lambda p: p.scatter_matrix(X, by=[1, 2]), "each of 60 rows"),
        (lambda p: p.heatmap(X), "square or condensed"),
        (lambda p: p.projection([1, nan, 1]), r"d\[0, 2\] is nan"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(xd.plot)


def test_amounts_colour_by_range(ax):
    xd.plot.scatter(X[:, :2], by=np.r_[np.arange(50) / 2, [nan] * 10], ax=ax)
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names == ["0 to 4.5", "5 to 9.5", "10 to 14.5", "15 to 19.5", "20 to 24.5", "(missing)"]
    assert np.unique(ax.collections[0].get_facecolors(), axis=0, return_counts=True)[1].tolist() == [10] * 6


def test_dates_as_groups_and_as_bins():
    days = np.datetime64("2020-01-01") + np.arange(60)
    assert "2020-01-01 to 2020-01-12<" in written(draw("scatter", X[:, :2], by=days))
    assert ">2020-01-02<" in written(draw("scatter", X[:2, :2], by=days[:2]))
    bars = draw("histogram", days, bins=np.array(["2020-01", "2020-02", "2020-03"], "M8[D]")).axes[0].patches
    assert [(bar.get_height(), bar.get_width()) for bar in bars] == [(1, 31), (1, 29)]


def test_a_huge_constant_has_a_bar(ax):
    (bar,) = xd.plot.histogram([1e18] * 3, ax=ax).patches
    assert (bar.get_height(), bar.get_width() > 0) == (3, True)


def test_a_frame_names_the_rows_of_a_heatmap(ax):
    frame = pytest.importorskip("pandas").DataFrame(xd.cdist(X[:3]), columns=list("abc"))
    assert {text.get_text() for text in xd.plot.heatmap(frame, ax=ax).get_yticklabels()} == set("abc")


def test_the_area_of_an_unequal_bin_is_its_count(ax):
    bars = xd.plot.histogram(np.arange(100), bins=[0, 10, 20, 100], ax=ax).patches
    assert [bar.get_height() * bar.get_width() for bar in bars] == [10, 10, 80]
    assert ax.get_ylabel() == "count per unit"
    assert draw("histogram", X[:, 0], bins=np.arange(-3, 3, 0.1)).axes[0].get_ylabel() == "count"


def test_iso_text_is_drawn_as_dates():
    days = np.arange("2020-01", "2020-03", dtype="M8[D]")[::-1]
    found, expected = (draw("quantile", x).axes[0].lines[0].get_ydata() for x in (days.astype(str), days))
    assert_allclose(found, expected)


def ticks(axis):
    return [text.get_text() for text in axis.get_ticklabels()]


def test_boxes_of_unlike_columns_have_their_own_scales():
    table = np.rec.fromarrays([X[:, 0], 1000 * X[:, 1]], names=DOLLARS[::2])
    figure = draw("box", table)
    panels = figure.axes[0].child_axes
    assert [np.ptp(own.get_ylim()) > 100 for own in panels] == [False, True]
    assert all(f">{name}<" in written(figure) for name in table.dtype.names)
    assert not draw("box", table, scales="shared").axes[0].child_axes
    assert not draw("box", X).axes[0].child_axes


def test_histograms_count_each_group_in_the_same_bins():
    by = X[:, 1] > 0
    steps = [own.get_data() for own in draw("histogram", X[:, 0], bins=5, by=by).axes[0].patches]
    edges = np.histogram_bin_edges(X[:, 0], 5)
    assert_array_equal(
        [own.values for own in steps], [np.histogram(X[by == on, 0], edges)[0] for on in (0, 1)]
    )
    bars = draw("histogram", ["a", "b", "b", "b", None], by=[0, 0, 1, 1, 1]).axes[0].patches
    assert [bar.get_height() for bar in bars] == [1, 1, 2, 0]


@pytest.mark.parametrize("by", [None, np.arange(12) % 3])
def test_the_order_is_that_of_the_heatmap(by):
    d = xd.cdist(X[:12])
    order, ax = xd.plot.heatmap_order(d, by=by), draw("heatmap", d, by=by).axes[0]
    assert ticks(ax.yaxis) == list(map(str, order))
    assert_array_equal(ax.images[0].get_array(), d[np.ix_(order, order)])
    assert by is None or by[order].tolist() == sorted(by)


def test_the_coordinates_are_those_of_the_projection():
    d = xd.pdist(X[:, :2])
    places = xd.plot.projection_coordinates(d)
    assert_allclose(xd.pdist(places), d)
    assert sorted(draw("projection", d).axes[0].collections[0].get_offsets().tolist()) == sorted(
        places.tolist()
    )


@pytest.mark.parametrize("method", ["average", "single", "complete", "ward"])
def test_a_dendrogram_joins_at_scipy_s_heights(method):
    hierarchy, d = pytest.importorskip("scipy.cluster.hierarchy"), xd.pdist(X)
    heights, ax = hierarchy.linkage(d, method)[:, 2], draw("dendrogram", d, method=method, clusters=3).axes[0]
    *links, cut = ax.lines
    assert_allclose(sorted(link.get_xdata()[1] for link in links), heights[-49:])
    assert heights[-3] < cut.get_xdata()[0] < heights[-2]
    assert sum(int(text[1:].split()[0]) if "rows" in text else 1 for text in ticks(ax.yaxis)) == len(X)
    with pytest.raises(ValueError, match=r"d\[0, 1\] is nan, but a dendrogram"):
        xd.plot.dendrogram([nan, 1, 1])


def test_faces_grow_with_their_values_and_dot_what_is_missing():
    patches = draw("faces", [[1, 0], [2, nan], [3, 1]]).axes[0].patches
    each = len(patches) // 3
    assert_allclose([np.ptp(head.get_xy()[:, 0]) for head in patches[2::each]], [1.24, 1.62, 2])
    assert [place for place, own in enumerate(patches) if own.get_linestyle() == ":"] == [2 * each - 1]
    with pytest.raises(ValueError, match="at most 100 faces"):
        xd.plot.faces(np.ones((101, 2)))


def test_a_tree_map_has_true_areas_that_nest():
    table = np.rec.fromarrays(
        [list("aaabb"), list("xxyxz"), [1, 3, 2, 4, nan]], names=["outer", "inner", "size"]
    )
    ax = draw("treemap", table, size="size").axes[0]
    whole, boxes = ax.get_xlim()[1] * ax.get_ylim()[0], [own.get_bbox() for own in ax.patches]
    assert_allclose([box.width * box.height / whole for box in boxes], [0.6, 0.4, 0.2, 0.4, 0.4])
    assert_allclose(boxes[0].union(boxes[1:3]).extents, boxes[0].extents)
    _, rest = draw("treemap", np.r_[np.arange(1000), [-1] * 5000]).axes[0].texts
    assert rest.get_text().split()[:2] == ["(1,000", "more)"]
    with pytest.raises(ValueError, match="size holds -1"):
        xd.plot.treemap(["a", "b"], size=[1, -1])


def test_a_frame_gives_its_names_to_faces_and_tree_maps():
    table = pytest.importorskip("pandas").DataFrame({"make": ["a", "b"], "fuel": [1, 2]}, ["Ann", "Bo"])
    assert [text.get_text() for text in draw("faces", table).axes[0].texts] == ["Ann", "Bo"]
    assert draw("treemap", table).axes[0].get_xlabel().startswith("make > fuel")
