"""The benchmark command runs at a tiny scale, notices wrong results, and renders what it recorded."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import xpdist as xd
from xpdist._engines.cpu.search.producers import Int8Tiles

pytest.importorskip("scipy")
sys.path.append(str(Path(__file__).parents[1]))

from benchmarks import data, rendering, results
from benchmarks.bench import Bench
from benchmarks.case import Case, Contender, Peer, all_cases
from benchmarks.cases.hard import direct_scan
from benchmarks.command import main
from benchmarks.peers import compiled, families
from benchmarks.running import run
from benchmarks.works import Matrix, Nearest, Pairs, Within

TINY = ["--scale", "0.0001"]
# These peers are slow to start, or bring thread pools of their own.
ALONE = [f"--skip-peer={name}" for name in ("faiss", "torch.compile", "flashlib", "keops", "numkong")]
X, Y = data.gaussian(Bench(), 20, 300, 8)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_names_are_unique(device):
    names = [case.name for case in all_cases() if case.runs_on(device)]
    assert len(names) == len(set(names))


def test_results_are_merged_and_rendered(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    where, alone = ["--results", str(tmp_path)], [*ALONE, "--skip-peer=torch"]
    assert main(["matrix/manhattan", *TINY, *alone, "--write", *where]) == 0
    assert "target 3x" in capsys.readouterr().out
    others = ["matrix/gower", "search/tanimoto", "radius-cosine", "search/self", "tenfold"]
    assert main([*others, *TINY, "--no-peers", "--write", *where]) == 0
    rows = json.loads((tmp_path / "cpu.json").read_text("utf-8"))
    assert len(rows) == 6
    assert rows["matrix/manhattan"]["peers"]["SciPy"]["passed"]
    assert rows["matrix/manhattan"]["peers"]["FAISS"] == {"absent": "not run"}
    assert re.fullmatch(r"[0-9a-f]{7,}\+?|unknown", rows["matrix/manhattan"]["commit"])
    assert rows["matrix/manhattan"]["instruction_set"].startswith(("AVX", "SSE", "NEON"))
    capsys.readouterr()
    assert main(["matrix/", "--incomplete", "--list", *where]) == 0
    assert re.findall(r"matrix/\S+", capsys.readouterr().out) == ["matrix/manhattan", "matrix/gower"]
    # Only a row with no absent peer has a ratio to chart.
    for entry in rows["matrix/manhattan"]["peers"].values():
        entry.pop("absent", None)
    results.merge(tmp_path, "cpu", "matrix/manhattan", rows["matrix/manhattan"])

    page, end = tmp_path / "page.md", "<!-- end -->"
    sections = f"<!-- benchmarks cpu matrix -->old{end}B<!-- benchmarks cpu -->{end}"
    page.write_text(f"{sections}<!-- benchmarks chart -->{end}")
    for _ in range(2):
        assert main(["--render", str(page), *where]) == 0
    matrices, rest = page.read_text("utf-8").split(f"{end}B")
    assert ">old" not in matrices
    assert (matrices.count(" matrix, "), rest.count(" matrix, "), rest.count("Tanimoto search")) == (2, 0, 1)
    assert results.machine(rows["matrix/manhattan"]) in matrices
    assert rows["matrix/manhattan"]["commit"] in matrices
    assert "Manhattan matrix" in (tmp_path / "performance.svg").read_text("utf-8")


def test_the_peer_on_hard_data_is_an_unscreened_scan(monkeypatch):
    if not Bench().instruction_set().startswith("AVX"):
        pytest.skip("the int8 screen needs AVX2")
    uses, kernel = [], Int8Tiles.kernel
    monkeypatch.setattr(Int8Tiles, "kernel", lambda *arguments: uses.append(1) or kernel(*arguments))
    work = Nearest(*data.gaussian(Bench(), 301, 100_003, 128))
    # The peer follows our own call, as in a real run, so a cached plan that it reused would show.
    ours = work.ours(Bench()).call()
    assert uses
    uses.clear()
    np.testing.assert_array_equal(direct_scan.set_up(work, Bench()).call(), ours)
    assert not uses


def test_every_row_of_a_family_has_the_same_peers():
    """The family is read from the work that a case builds, not from what the case declares."""
    found = {}
    for case in all_cases():
        # These compare xpdist with itself, time an interface, or need downloads or pandas.
        apart = (
            "sklearn/",
            "real/",
            "statistics/",
            "tables/",
            "measures/read-fps",
            "recall/",
            "centres/",
            "density/",
        )
        own = all(peer.name.startswith("xpdist") for peer in case.peers)
        if own or case.name.startswith(apart):
            continue
        if not isinstance(work := case.build(Bench(scale=1e-6)), Pairs):
            continue
        *_, queries, width = work.x.shape
        family = (
            (case.on, type(work), work.measure.info.name),
            getattr(work.x, "dtype", "") in ("float64", "int64"),
            width <= families.FEW_FEATURES,
            isinstance(work, Nearest) and queries <= families.FEW_QUERIES,
        )
        first = found.setdefault(family, case)
        assert set(case.peers) == set(first.peers), (case.name, first.name)
    assert len(found) > 50


@pytest.mark.parametrize("metric", compiled.FORMULAS)
def test_the_formulas_given_to_torch_compile_are_right(metric, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    bench = Bench(scale=1e-6)
    case = next(c for c in all_cases() if compiled.matrix in c.peers and metric in re.split("[/-]", c.name))
    work = case.build(bench)
    assert work.check(compiled.matrix.set_up(work, bench).call()).passed


@pytest.mark.parametrize("page", rendering.PAGES, ids=lambda page: page.name)
def test_the_published_figures_are_those_recorded(page):
    text = page.read_text("utf-8")
    assert rendering.SECTION.search(text)
    assert rendering.filled(results.FOLDER, text) == text, "run python -m benchmarks --render"


@pytest.mark.parametrize("device", ["cpu", "cuda", "cupy"])
def test_each_recorded_row_states_its_commit_and_instruction_set(device):
    for row in results.load(results.FOLDER, device).values():
        assert re.fullmatch(r"[0-9a-f]{7,}\+?", row["commit"])
        assert bool(row["instruction_set"]) == (device == "cpu")


def test_a_row_from_another_machine_is_kept(tmp_path):
    case = dataclasses.replace(
        next(case for case in all_cases() if case.name == "matrix/euclidean"), peers=()
    )
    for instructions, ours in [("AVX2", 1), ("NEON", 2), ("AVX2", 4), ("AVX2", 8)]:
        row = row_of(ours, {"SciPy": 16}) | {"hardware": "2 cores", "instruction_set": instructions}
        results.merge(tmp_path, "cpu", case.name, row)
    kept = [
        (row["instruction_set"], results.ratio(row)) for _, row in results.recorded(tmp_path, "cpu", [case])
    ]
    assert kept == [("AVX2", 2), ("NEON", 8)]


def test_gpu_cases_run_on_cpu_tensors(capsys):
    pytest.importorskip("torch")
    cases = ["matrix/tanimoto", "matrix/manhattan-gradient", "search/cosine-d128", "search/one-query"]
    assert main([*cases, "--device", "cuda", "--dry-run", *TINY, *ALONE]) == 0
    printed = capsys.readouterr().out
    assert (printed.count("    torch "), printed.count("failed")) == (4, 0)
    assert (printed.count("    torch.addmm "), printed.count("inaccurate")) == (1, 0)


def test_every_call_of_the_sweep_is_checked_and_ranked(tmp_path, capsys):
    pytest.importorskip("torch")
    calls = [
        "pdist-euclidean-30",
        "paired-euclidean-257",
        "to-square-euclidean-150",
        "to-condensed",
        "pack_bits",
    ]
    searches = ["knn-exclude", "knn-similarity-dot", "batched-cdist-manhattan", "parts100"]
    where, alone = ["--results", str(tmp_path)], [*ALONE, "--skip-peer=scikit-learn"]
    assert main([*calls, *searches, *TINY, *alone, "--write", *where]) == 0
    assert "failed" not in capsys.readouterr().out
    assert main(["sweep/", "--rank", *where]) == 0
    ratios = [float(line.split("x")[0].split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(ratios) == 8
    assert ratios == sorted(ratios)


@pytest.mark.parametrize("arguments", [["no-such-case"], ["--skip-peer", "nobody"], [*TINY, "--write"]])
def test_bad_arguments(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_a_peer_that_fails_or_is_missing_is_reported():
    peers = [
        Peer("broken", lambda work, bench: Contender(lambda: 1 / 0)),
        Peer("missing", lambda work, bench: __import__("no_such_library")),
        Peer("wrong", lambda work, bench: Contender(lambda: xd.cdist(X, Y) * 1.01)),
    ]
    row = run(Case("a/b", "", lambda bench: Matrix(X, Y), peers), Bench(scale=0.001), peers)
    assert not results.is_faulty(row)
    assert "ZeroDivisionError" in row["peers"]["broken"]["failure"]
    assert row["peers"]["missing"] == {"absent": "no_such_library is not installed"}
    assert row["peers"]["wrong"]["error"] == pytest.approx(0.01, rel=1e-3)
    assert results.ratio_bound(row) is None


def test_wrong_results_do_not_pass():
    values, indices = xd.knn(X, Y, k=11)
    assert Nearest(X, Y).check((values[:, :10], indices[:, :10])).passed
    assert Nearest(X, Y).check((values[:, 1:], indices[:, 1:])).right == 0
    assert not Nearest(X, Y).check((values[:, :10] * np.nan, indices[:, :10])).passed
    assert Within(X, Y, radius=3).check(xd.within(X, Y, radius=3)).passed
    assert not Within(X, Y, radius=3).check(xd.within(X, Y, radius=2.9)).passed
    assert not Matrix(X, Y).check(xd.cdist(X, Y) * 1.001).passed


def row_of(ours, peers, **fields):
    """Each peer is given as its seconds, or as its whole entry."""
    least = {"memory": 1e-5, "arithmetic": 0.9e-3 if ours > 1e-3 else 0}
    return {
        "target": None,
        "limit": None,
        "ours": {"seconds": ours, "rounds": 1, "least_seconds": least},
        "peers": {
            name: entry if isinstance(entry, dict) else {"seconds": entry} for name, entry in peers.items()
        },
    } | fields


WRONG, ABSENT = {"seconds": 1e-4, "passed": False}, {"absent": "not run"}


@pytest.mark.parametrize(
    ("ours", "peers", "verdict"),
    [
        (1e-3, {"FAISS": 2e-3}, "2x or 70%, met"),
        (2e-3, {"FAISS": 2e-3}, "2x or 70%, MISSED"),
        (1.2e-3, {"FAISS": 1.3e-3}, "2x or 70%, met"),
        (1.2e-3, {"FAISS": 1e-3}, "2x or 70%, MISSED"),
        (2e-4, {"FAISS": 1e-4, "torch": 3e-4}, "1x, MISSED"),
        (2e-4, {"FAISS": WRONG, "torch": 3e-4}, "1x, met"),
        (2e-4, {"FAISS": ABSENT, "torch": 3e-4}, "1x"),
        (2e-4, {"FAISS": ABSENT, "torch": 1e-4}, "1x, MISSED"),
        (2e-4, {"SciPy": 1e-5}, ""),
    ],
)
def test_the_target_of_a_sweep_follows_from_its_size(ours, peers, verdict):
    assert results.target(row_of(ours, peers, by_size=True)) == verdict


@pytest.mark.parametrize("goal", [{"target": 0.8}, {"limit": 2}])
def test_a_result_that_is_slower_than_a_peer_is_never_met(goal):
    assert results.target(row_of(1, {"SciPy": 0.9}, **goal)).endswith(", kept, but slower")
    assert results.target(row_of(1, {"SciPy": 1.1}, **goal)).endswith(", met")


@pytest.mark.parametrize(
    ("peers", "published"),
    [
        ({"torch": 3, "FAISS": 2}, ["2x"]),
        ({"torch": 3, "FAISS": WRONG}, ["3x"]),
        ({"torch": WRONG, "FAISS": WRONG}, []),
        ({"torch": 3, "FAISS": ABSENT}, []),
        ({"torch": 3}, []),
        ({"torch": 0.5}, ["at most 0.5x"]),
    ],
)
def test_a_ratio_is_published_only_against_every_correct_peer(peers, published, tmp_path):
    facts = {"title": "", "hardware": "", "instruction_set": "AVX2", "commit": "", "date": "", "versions": {}}
    results.merge(tmp_path, "cpu", "search/cosine-d768", row_of(1, peers, **facts))
    page = rendering.filled(tmp_path, "<!-- benchmarks cpu --><!-- end -->")
    assert re.findall(r"\*\*(.*?)\*\*", page) == published
