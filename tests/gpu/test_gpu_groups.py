"""Searches within groups, and with a radius for each query."""

import numpy as np
import pytest
from support.cases import Case
from support.gpu import on_gpu_engine
from support.searches import check_knn, check_within, exact_matrix

import xpdist as xd

pytestmark = on_gpu_engine
each_scan = pytest.mark.parametrize("kernel", ["pairs", "unpacked"])


def tied_rows(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(3, size=shape).astype("float32") for shape in shapes]


def own_radii(exact, rank):
    """Each lies exactly on a value, but for one that admits every row and one that admits none."""
    return np.r_[np.inf, -np.inf, np.sort(exact)[2:, rank]].astype(exact.dtype)


@each_scan
def test_groups_of_any_size_combine_with_a_mask(backend, kernel):
    x, y = tied_rows((9, 2), (150, 2))
    y[7], y[100:103] = np.nan, 1e30
    # Group 1 is cut into parts, 2 has no rows, 3 has no queries, and 4 has too few rows.
    groups = np.array([0, 0, 1, 1, 1, 2, 4, 5, 5]), np.repeat([0, 1, 3, 4, 5], [9, 110, 21, 1, 9])
    mask = np.random.default_rng(1).random((9, 150)) < 0.9
    exact, allowed = exact_matrix(backend, x, y, "euclidean"), mask & (groups[0][:, None] == groups[1])
    rows, radii = (backend.asarray(x), backend.asarray(y)), own_radii(exact, 50)
    options = {"groups": groups, "mask": backend.asarray(mask), "plan": {"kernel": kernel}}
    for k in (1, 9):
        check_knn(backend.numpy(xd.knn(*rows, k=k, pad=True, **options)), exact, allowed)
    found = xd.within(*rows, radius=backend.asarray(radii), **options)
    check_within(backend.numpy(found), exact, radii[:, None], allowed)


def test_groups_in_little_memory(backend):
    x, y = tied_rows((5, 2), (40, 2))
    groups, rows = (np.arange(5) // 4, np.arange(40) // 33), (backend.asarray(x), backend.asarray(y))
    exact, allowed = exact_matrix(backend, x, y, "euclidean"), groups[0][:, None] == groups[1]
    check_knn(backend.numpy(xd.knn(*rows, k=7, groups=groups, max_memory=3000)), exact, allowed)
    # The first query has more hits than the scratch holds.
    radii = own_radii(exact, 3)
    found = xd.within(*rows, radius=backend.asarray(radii), groups=groups, max_memory=15_000)
    check_within(backend.numpy(found), exact, radii[:, None], allowed)


def test_launches_do_not_depend_on_the_groups(backend, kernels):
    rows, launches = backend.asarray(tied_rows((24, 2))[0]), []
    for size in (2, 12):
        xd.knn(rows, k=1, groups=np.arange(24) // size)
        launches.append(kernels.copy())
        kernels.clear()
    assert launches[0] == launches[1] == ["best_in_spans", "rescore", "merge_runs"]


@pytest.mark.parametrize("name", ["float16", "int8"])
def test_compact_rows_are_converted_whatever_the_plan(backend, name):
    x, y = tied_rows((3, 4), (20, 4))
    groups, index = (np.arange(3), np.arange(20) // 7), xd.Index(backend.asarray(y, name))
    found = index.knn(backend.asarray(x), k=2, groups=groups, plan={"kernel": "unpacked"})
    check_knn(backend.numpy(found), exact_matrix(backend, x, y, "euclidean"), groups[0][:, None] == groups[1])


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("dot", {"kernel": "pairs"}),
        ("euclidean", {"prefilter": "float16", "kernel": "tiles"}),
        ("manhattan", {"kernel": "tiles", "group": 16, "one_piece": False}),
    ],
)
def test_each_query_may_have_its_own_radius(backend, name, plan):
    x, y = Case(name, {}).draw("float32", (5, 4), (700, 4))
    exact, rows = exact_matrix(backend, x, y, name), (backend.asarray(x), backend.asarray(y))
    for radii in (own_radii(exact, 3), np.sort(exact)[:, 5]):
        found = xd.within(*rows, radius=backend.asarray(radii), metric=name, plan=plan)
        check_within(backend.numpy(found), exact, radii[:, None])


def test_a_large_group_of_long_rows_has_a_plan_of_its_own(backend):
    x, y = tied_rows((8, 16), (50, 16))
    groups = np.array([0, 1, 1, 1, 1, 2, 3, 4]), np.repeat([0, 1, 4], [3, 40, 7])
    exact, allowed = exact_matrix(backend, x, y, "euclidean"), groups[0][:, None] == groups[1]
    rows, options = (
        (backend.asarray(x), backend.asarray(y)),
        {"groups": groups, "plan": {"large_group": 2000}},
    )
    assert xd.explain(*rows, k=4, **options).plan.large_group == 2000
    check_knn(backend.numpy(xd.knn(*rows, k=4, pad=True, **options)), exact, allowed)
    radii = own_radii(exact, 20)
    check_within(backend.numpy(xd.within(*rows, radius=radii, **options)), exact, radii[:, None], allowed)
