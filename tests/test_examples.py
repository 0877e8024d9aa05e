"""The scripts in docs/examples do their jobs at a small size."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import xpdist as xd


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(str(Path(__file__).parents[1] / "docs" / "examples" / name))
        return capsys.readouterr().out

    return run


def test_the_retrieval_service_keeps_its_changes_over_a_restart(run):
    np.save("rows.npy", np.random.default_rng(0).standard_normal((500, 16), "float32"))
    first, second = (run("retrieval_service.py", "rows.npy", "rows.xpd") for _ in range(2))
    assert (first.split()[0], second.split()[0]) == ("400", "401")
    assert float(second.split()[-1]) >= 0.95
    assert xd.load("rows.xpd").ids[[0, -1]].tolist() == ["doc-2", "new-401-1"]


def test_training_lowers_the_loss(run):
    pytest.importorskip("torch")
    losses = list(map(float, re.findall(r"loss (\S+)", run("contrastive_training.py", "64", "30"))))
    assert np.mean(losses[-5:]) < 0.8 * losses[0]


def test_one_compound_is_picked_from_each_series(run):
    rng = np.random.default_rng(0)
    rows = (rng.random((8, 512)) < 0.2).repeat(5, axis=0) ^ (rng.random((40, 512)) < 0.01)
    xd.write_fps("library.fps", xd.pack_bits(rows), [f"{row // 5}-{row}" for row in range(40)])
    assert "40 molecules in 8 clusters" in run("pick_compounds.py", "library.fps", "8", "plate.fps")
    assert sorted(name[0] for name in xd.read_fps("plate.fps")[1]) == list("01234567")
