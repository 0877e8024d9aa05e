"""`xpdist index`, and `xpdist search` with its file as the corpus."""

from pathlib import Path

import numpy as np
import pytest
from support.saved import ROWS

import xpdist as xd
from xpdist._cli import main

FPS = "#FPS1\n#num_bits=8\n#type=Morgan/1 radius=2\n0f\tCHEMBL25\n07\t=1+1\nf0\t007\n01\tβ-pinene\n"


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)
    Path("m.fps").write_text(FPS, encoding="utf-8")

    def run(arguments, status=0):
        assert main(arguments.split()) == status
        printed = capsys.readouterr()
        assert printed.err.count("\n") == status
        return printed.err if status else printed.out

    return run


@pytest.mark.parametrize(
    ("name", "measure", "asked"),
    [
        ("rows.npy", "", "-k 3"),
        ("rows.npy", "--param p=1 --dtype float32", "--radius 90"),
        ("m.fps", "", "--min-similarity 0.25"),
        ("m.fps", "--metric tanimoto", "-k 9 --pad"),
    ],
)
def test_an_index_gives_what_its_rows_give(name, measure, asked, run):
    run(f"index {name} -o i.xpd {measure}")
    expected = run(f"search {name} {name} {asked} {measure}")
    assert run(f"search {name} i.xpd {asked}") == run(f"search {name} i.xpd {asked} {measure}") == expected


def test_the_type_of_fingerprints_outlasts_an_update(run):
    run("index m.fps -o i.xpd")
    index = xd.load("i.xpd")
    index.remove("007")
    index.save("i.xpd")
    Path("q.fps").write_text(FPS.replace("radius=2", "radius=3"), encoding="utf-8")
    assert "corpus has #type='Morgan/1 radius=2'" in run("search q.fps i.xpd -k 1", 1)
    assert run("search q.fps i.xpd -k 1 --ignore-type").endswith("3\t2\t0.0\tβ-pinene\tβ-pinene\n")


def test_a_search_must_say_which_group_it_may_see(run):
    xd.Index(ROWS, ids=np.arange(12) + 100, groups=[7] + [8] * 11).save("i.xpd")
    assert "--group LABEL" in run("search rows.npy i.xpd -k 1", 1)
    assert "0 groups called '9'" in run("search rows.npy i.xpd -k 1 --group 9", 1)
    for flags, expected in ("--group 7", [100] * 12), ("--all-groups", range(100, 112)):
        run(f"search rows.npy i.xpd -k 1 {flags} -o found.npz")
        with np.load("found.npz") as found:
            np.testing.assert_array_equal(found["indices"][:, 0], expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("index rows.npy -o rows.npy", "overwrite the input"),
        ("index rows.npy -o m.fps", "name for plain rows"),
        ("index rows.npy -o absent/i.xpd", "absent/i.xpd: No such file"),
        ("index rows.npy -o i.xpd --metric cosin", "Did you mean 'cosine'"),
        ("index twice.fps -o i.xpd", "2 rows with the id"),
        ("search rows.npy i.xpd -k 1 --metric cosine", "is an index for euclidean in float64"),
        ("search rows.npy i.xpd -k 1 --param p=3", "is an index for euclidean"),
        ("search rows.npy rows.npy -k 1 --group a", "only to an index"),
        ("search m.fps i.xpd -k 1", "rows of length 8"),
        ("search rows.npy cut.xpd -k 1", "cut.xpd is damaged or truncated"),
        ("search rows.npy rows.dat -k 1", "must end in one of .npy"),
        ("search i.xpd -k 1", "the corpus of a search"),
        ("search rows.npy measure.xpd -k 1", "holds a measure"),
    ],
)
def test_a_bad_request_changes_no_file(arguments, message, run):
    run("index rows.npy -o i.xpd")
    Path("twice.fps").write_text(FPS * 2, encoding="utf-8")
    Path("cut.xpd").write_bytes(Path("i.xpd").read_bytes()[:-1])
    Path("rows.dat").write_text("1,2,3\n")
    xd.save(xd.Gower(), "measure.xpd")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run(arguments, 1)
    assert before == {path: path.read_bytes() for path in Path().iterdir()}
