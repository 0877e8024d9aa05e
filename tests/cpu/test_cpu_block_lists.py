"""Groups, probes and a radius for each query give, on every plan, what the equivalent mask does."""

import numpy as np
import pytest
from support.processors import following, record_calls, use_processor
from support.searches import check_knn, check_within, probes_of, reduced

import xpdist as xd
from xpdist._engines.cpu.search.streaming import Scanner
from xpdist._engines.pairs import Cells, Filter
from xpdist._engines.reductions.threshold import Threshold
from xpdist._engines.reductions.top_k import TopK
from xpdist._run.results import Matches, Neighbours

STREAMING = [
    {"selection": "streaming", "tiles": tiles, "prefilter": None}
    for tiles in ("single pairs", "packed", "unpacked")
] + [{"selection": "streaming", "prefilter": "int8"}]
KEPT = [plan | {"keeps_prepared": True} for plan in STREAMING[1:]]
MATERIALISING = [{"selection": "materialise", "tiles": plan["tiles"]} for plan in STREAMING[:3]]


def named(plan):
    return "-".join(map(str, plan.values()))


def awkward_rows(count, d, seed):
    """Ties, and a few undefined or tiny rows."""
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((count, d))
    rows[::3] = np.round(rows[::3] / 2)
    rows[5::41] *= 1e-25
    rows[7::53, 0] = np.nan
    return rows.astype("float32")


def exact(x, y, metric="euclidean"):
    return xd.paired(x[..., :, None, :], y[..., None, :, :], metric)


def check_filter(x, y, allow, allowed, metric="euclidean", *, kept=False, ks=(1, 7, 40)):
    values = exact(x, y, metric)
    for k in ks:
        found = reduced(TopK(k), x, y, allow, metric, kept)
        check_knn(Neighbours(found.distances[0], found.indices[0]), values, allowed)
    radii = radii_of(values)
    found = reduced(Threshold(radii), x, y, allow, metric, kept)
    check_within(Matches(*found[:3]), values, radii[:, None], allowed)


def uneven_groups():
    """Some have no queries and some no rows, at both ends too."""
    heights, widths = [3, 0, 1, 70, 5, 9, 2, 30, 4], [0, 9, 130, 67, 1, 0, 15, 301, 0]
    return tuple(np.repeat(np.arange(len(heights)), sizes) for sizes in (heights, widths))


def radii_of(values):
    """Each is one of its query's own values, so it has ties."""
    queries = np.arange(len(values))
    return np.nan_to_num(values[queries, queries % values.shape[1]], nan=np.inf)


def check_calls(x, y, allowed, values, *, within=True, ks=(1, 7, 40), **given):
    for k in ks:
        check_knn(xd.knn(x, y, k=k, pad=True, **given), values, allowed)
    if within:
        radii = radii_of(values)
        check_within(xd.within(x, y, radius=radii, **given), values, radii[:, None], allowed)


@pytest.mark.parametrize("plan", STREAMING + MATERIALISING, ids=named)
def test_groups_on_every_plan(plan):
    groups = uneven_groups()
    x, y = (awkward_rows(len(codes), 100, seed) for seed, codes in enumerate(groups))
    allowed, values, within = groups[0][:, None] == groups[1], exact(x, y), plan not in MATERIALISING
    mask = np.random.default_rng(0).random(allowed.shape) < 0.7
    labels = np.arange(len(x)) % 3, np.arange(len(y)) % 3
    filtered = allowed & mask & (labels[0][:, None] != labels[1])
    others = (groups[1][:, None] == groups[1]) & ~np.eye(len(y), dtype=bool)
    with following(**plan):
        check_calls(x, y, allowed, values, within=within, groups=groups)
        check_calls(x, y, filtered, values, within=within, groups=groups, mask=mask, exclude=labels)
        check_calls(y, None, others, exact(y, y), within=within, ks=[7], groups=groups[1])


@pytest.mark.parametrize("plan", KEPT, ids=named)
def test_groups_start_anywhere_in_kept_panels(plan):
    groups = uneven_groups()
    x, y = (awkward_rows(len(codes), 100, seed) for seed, codes in enumerate(groups))
    with following(**plan):
        check_filter(x, y, Filter(groups=groups), groups[0][:, None] == groups[1], kept=True)


@pytest.mark.parametrize("selection", ["materialise", "streaming"])
def test_groups_of_bits_and_of_batches(selection):
    groups, rng = uneven_groups(), np.random.default_rng(0)
    allowed, given = groups[0][:, None] == groups[1], {"groups": groups, "within": False, "ks": [7]}
    bits = [rng.random((len(codes), 200)) < 0.2 for codes in groups]
    points = [rng.integers(0, 5, (3, len(codes), 3)).astype("float32") for codes in groups]
    with following(selection=selection):
        check_calls(*bits, allowed, exact(*bits, "jaccard"), metric="jaccard", **given)
        check_calls(*points, allowed, exact(*points), **given)


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_probes_of_compact_rows(dtype):
    x, y = (np.random.default_rng(count).integers(0, 9, (count, 100)).astype(dtype) for count in (90, 900))
    probes, allowed = probes_of(90, 900, 12)
    with following(prefilter="int8", keeps_prepared=True):
        check_filter(x.astype("float32"), y, Filter(probes=probes), allowed, kept=True, ks=[7])


@pytest.mark.parametrize("sizes", [[20] * 300 + [9000] + [12] * 300, [6000] * 17])
def test_large_groups_give_what_their_own_searches_do(sizes):
    groups, ends = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes)
    x = np.random.default_rng(0).random((len(groups), 3), "float32")
    nearest, inside = xd.knn(x, k=4, groups=groups), xd.within(x, radius=0.03, groups=groups)
    for group in (0, np.argmax(sizes), -1):
        rows = slice(ends[group] - sizes[group], ends[group])
        own, hits = xd.knn(x[rows], k=4), xd.within(x[rows], radius=0.03)
        np.testing.assert_array_equal(nearest.values[rows], own.values)
        np.testing.assert_array_equal(nearest.indices[rows], own.indices + rows.start)
        found = inside.indices[inside.offsets[rows.start] : inside.offsets[rows.stop]]
        np.testing.assert_array_equal(found, hits.indices + rows.start)


def test_only_the_pairs_of_the_groups_are_searched(monkeypatch):
    x, scans = awkward_rows(20_000, 3, 0), record_calls(monkeypatch, Scanner, "scan")
    xd.within(x, radius=0.1, groups=np.arange(20_000) // 20)
    assert sum(task.pairs for _, task in scans) == 20_000 * 20
    assert len(scans) < 100


@pytest.mark.parametrize(
    "plan",
    [
        {"selection": "materialise"},
        {"selection": "adaptive"},
        {"prefilter": "int8"},
        {"prefilter": "k-d tree"},
        {"each_pair_once": True},
    ],
    ids=str,
)
def test_a_radius_for_each_query_on_every_plan(plan):
    x = awkward_rows(700, 8, 0)
    with xd.config(plan=plan, max_memory=2**20):
        check_calls(x, None, ~np.eye(700, dtype=bool), exact(x, x), ks=[])


def test_sparse_groups_over_many_panels():
    sparse, groups, rng = pytest.importorskip("scipy.sparse"), uneven_groups(), np.random.default_rng(0)
    x, y = (sparse.csr_array(rng.integers(-9, 3, (len(codes), 30)).clip(0) / 4) for codes in groups)
    with xd.config(plan={"panel_rows": 32}):
        check_calls(x, y, groups[0][:, None] == groups[1], xd.cdist(x, y), groups=groups)


@pytest.mark.parametrize("plan", STREAMING + [plan for plan in KEPT if plan["prefilter"]], ids=named)
def test_probes_on_every_plan(plan):
    x, y = awkward_rows(90, 100, 0), awkward_rows(900, 100, 1)
    (probes, allowed), mask = probes_of(90, 900, 12), np.arange(900) % 5 > 0
    with following(**plan):
        check_filter(x, y, Filter(probes=probes), allowed, kept=plan in KEPT)
        check_filter(x, y, Filter(mask[None], probes=probes), allowed & mask, kept=plan in KEPT)


@pytest.mark.parametrize("options", [{"engine": "portable"}, {"max_memory": 2**16}, {"threads": 1}], ids=str)
def test_probes_from_tiles_and_in_little_memory(options):
    x, y = awkward_rows(150, 20, 0), awkward_rows(700, 20, 1)
    probes, allowed = probes_of(150, 700, 9)
    with xd.config(**options):
        check_filter(x, y, Filter(probes=probes), allowed, "cosine", ks=[7])


@pytest.mark.parametrize("kept", [False, True])
def test_exact_tiles_take_over_from_codes_that_rule_nothing_out(kept, monkeypatch):
    x, y = awkward_rows(400, 100, 0), awkward_rows(3000, 100, 1)
    x[:, 1], y[:, 1] = 1e6, np.where(np.arange(3000) % 3, -1e6, 1e6)
    probes, allowed = probes_of(400, 3000, 6)
    rests = record_calls(monkeypatch, Scanner, "_rest_prefilter")
    with following(prefilter="int8", keeps_prepared=kept):
        check_filter(x, y, Filter(probes=probes), allowed, kept=kept, ks=[3])
    assert rests


@pytest.mark.parametrize("processor", ["avx2-vnni", "avx512"])
def test_probes_on_other_processors(processor, monkeypatch):
    use_processor(monkeypatch, processor)
    x, y = awkward_rows(90, 100, 0), awkward_rows(900, 100, 1)
    probes, allowed = probes_of(90, 900, 12)
    with following(prefilter="int8", keeps_prepared=True):
        check_filter(x, y, Filter(probes=probes), allowed, kept=True)


def test_queries_that_probe_nothing_find_nothing():
    x, y = awkward_rows(9, 100, 0), awkward_rows(90, 100, 1)
    for cells in (np.empty((9, 0), np.int64), np.full((9, 2), -1)):
        check_filter(x, y, Filter(probes=(cells, Cells(np.arange(90) % 2, 2))), False, ks=[3])
