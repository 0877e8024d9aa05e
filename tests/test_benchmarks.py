"""The benchmark command runs at a tiny scale, notices wrong results, and renders what it recorded."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import xpdist as xd

pytest.importorskip("scipy")
sys.path.append(str(Path(__file__).parents[1]))

from benchmarks import data, results
from benchmarks.bench import Bench
from benchmarks.case import Case, Contender, Peer, all_cases
from benchmarks.command import main
from benchmarks.running import run
from benchmarks.works import Matrix, Nearest, Within

TINY = ["--scale", "0.0001"]
X, Y = data.gaussian(Bench(), 20, 300, 8)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_names_are_unique(device):
    names = [case.name for case in all_cases() if case.runs_on(device)]
    assert len(names) == len(set(names))


def test_results_are_merged_and_rendered(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    where, alone = ["--results", str(tmp_path)], [f"--skip-peer={name}" for name in ("faiss", "torch")]
    assert main(["matrix/manhattan", *TINY, *alone, "--write", *where]) == 0
    assert "target 3x" in capsys.readouterr().out
    others = ["matrix/gower", "search/tanimoto", "radius-cosine", "search/self", "tenfold"]
    assert main([*others, *TINY, "--no-peers", "--write", *where]) == 0
    rows = json.loads((tmp_path / "cpu.json").read_text("utf-8"))
    assert len(rows) == 6
    assert rows["matrix/manhattan"]["peers"]["SciPy"]["passed"]

    page, end = tmp_path / "page.md", "<!-- end -->"
    sections = f"<!-- benchmarks cpu matrix -->old{end}B<!-- benchmarks cpu -->{end}"
    page.write_text(f"{sections}<!-- benchmarks chart -->{end}")
    for _ in range(2):
        assert main(["--render", str(page), *where]) == 0
    matrices, rest = page.read_text("utf-8").split(f"{end}B")
    assert ">old" not in matrices
    assert (matrices.count(" matrix, "), rest.count(" matrix, "), rest.count("Tanimoto search")) == (2, 0, 1)
    assert rows["matrix/manhattan"]["hardware"] in matrices
    assert "Manhattan matrix" in (tmp_path / "performance.svg").read_text("utf-8")


def test_hard_data_is_timed_beside_an_unscreened_scan(capsys):
    assert main(["hard/nan-rows", *TINY]) == 0
    assert capsys.readouterr().out.count("100% right") == 2


def test_gpu_cases_run_on_cpu_tensors(capsys):
    pytest.importorskip("torch")
    cases = ["matrix/tanimoto", "matrix/manhattan-gradient", "search/cosine-d128", "search/one-query"]
    alone = [f"--skip-peer={name}" for name in ("torch.compile", "flashlib")]
    assert main([*cases, "--device", "cuda", "--dry-run", *TINY, *alone]) == 0
    printed = capsys.readouterr().out
    assert (printed.count("    torch "), printed.count("failed")) == (4, 0)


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
    where, alone = ["--results", str(tmp_path)], ["--skip-peer=faiss", "--skip-peer=scikit-learn"]
    assert main([*calls, *searches, *TINY, *alone, "--write", *where]) == 0
    assert "failed" not in capsys.readouterr().out
    assert main(["sweep/", "--rank", *where]) == 0
    ratios = [float(line.split("x")[0]) for line in capsys.readouterr().out.splitlines()]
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


def test_wrong_results_do_not_pass():
    values, indices = xd.knn(X, Y, k=11)
    assert Nearest(X, Y).check((values[:, :10], indices[:, :10])).passed
    assert Nearest(X, Y).check((values[:, 1:], indices[:, 1:])).right == 0
    assert not Nearest(X, Y).check((values[:, :10] * np.nan, indices[:, :10])).passed
    assert Within(X, Y, radius=3).check(xd.within(X, Y, radius=3)).passed
    assert not Within(X, Y, radius=3).check(xd.within(X, Y, radius=2.9)).passed
    assert not Matrix(X, Y).check(xd.cdist(X, Y) * 1.001).passed


@pytest.mark.parametrize(
    ("ours", "peers", "verdict"),
    [
        (1e-3, {"FAISS": 2e-3}, "2x or 70%, met"),
        (2e-3, {"FAISS": 2e-3}, "2x or 70%, MISSED"),
        (1.2e-3, {"FAISS": 1e-3}, "2x or 70%, met"),
        (2e-4, {"FAISS": 1e-4, "torch": 3e-4}, "1x, met"),
        (2e-4, {"SciPy": 1e-4}, "1x, MISSED"),
        (2e-4, {"SciPy": 1e-5}, ""),
    ],
)
def test_the_target_of_a_sweep_follows_from_its_size(ours, peers, verdict):
    least = {"memory": 1e-5, "arithmetic": 0.9e-3 if ours > 1e-3 else 0}
    row = {"by_size": True, "target": None, "limit": None}
    row["ours"] = {"seconds": ours, "rounds": 1, "least_seconds": least}
    row["peers"] = {name: {"seconds": seconds} for name, seconds in peers.items()}
    assert results.target(row) == verdict
