"""The `xpdist` command, mostly called in this process, and as a program where signals and pipes matter."""

import contextlib
import csv
import gzip
import io
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import xpdist as xd
from xpdist._cli import demo, main
from xpdist._cli.output import as_text_cell

RNG = np.random.default_rng(0)
QUERIES, CORPUS = (RNG.standard_normal((count, 6), np.float32) for count in (4, 30))
FPS = "#FPS1\n#num_bits=8\n0f\tCHEMBL25\n07\t=1+1\nf0\t007\n01\tβ-pinene\n"
COMMAND = [sys.executable, "-m", "xpdist"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, pipes and file modes")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("q.npy", QUERIES)
    np.save("c.npy", CORPUS)
    Path("m.fps").write_text(FPS, encoding="utf-8")


@pytest.fixture
def table(capsys):
    def run(arguments):
        assert main(["search", *arguments.split()]) == 0
        printed = capsys.readouterr()
        assert printed.err == ""
        return list(csv.reader(io.StringIO(printed.out), "excel-tab"))

    return run


@pytest.fixture
def refusal(capsys):
    def run(arguments):
        before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
        assert main(["search", *arguments.split()]) == 1
        printed = capsys.readouterr()
        assert (printed.out, printed.err.count("\n")) == ("", 1)
        assert before == {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
        return printed.err

    return run


REQUESTS = {
    "q.npy c.npy -k 3": lambda: xd.knn(QUERIES, CORPUS, k=3),
    "c.npy -k 2 --param p=3 --dtype float64": lambda: xd.knn(CORPUS, k=2, p=3, dtype="float64"),
    "q.npy c.npy -k 31 --pad --similarity": lambda: xd.knn(QUERIES, CORPUS, k=31, pad=True, similarity=True),
    "q.npy c.npy --radius 5 --metric L1 --threads 1": lambda: xd.within(
        QUERIES, CORPUS, radius=5, metric="l1"
    ),
    "q.npy c.npy --radius 0 --max-memory 1M --device cpu": lambda: xd.within(QUERIES, CORPUS, radius=0),
    "q.npy c.npy --min-similarity 0.5": lambda: xd.within(QUERIES, CORPUS, min_similarity=0.5),
}


@pytest.mark.parametrize("arguments", REQUESTS)
def test_each_output_holds_the_librarys_result(arguments, table):
    expected = REQUESTS[arguments]()
    header, *lines = table(arguments)
    assert header == ["query", "neighbour", "similarity" if "similarity" in arguments else "distance"]
    real = expected.indices >= 0
    counts = np.diff(expected.offsets) if isinstance(expected, xd.Matches) else real.sum(axis=1)
    queries, indices, values = np.array(lines).reshape(-1, 3).T
    np.testing.assert_array_equal(queries.astype(int), np.repeat(np.arange(len(counts)), counts))
    np.testing.assert_array_equal(indices.astype(int), expected.indices[real])
    np.testing.assert_array_equal(values.astype(expected.values.dtype), expected.values[real])

    assert table(f"{arguments} -o out.tsv") == table(f"{arguments} -o out.NPZ") == []
    assert [line.split("\t") for line in Path("out.tsv").read_text().splitlines()] == [header, *lines]
    with np.load("out.NPZ") as saved:
        np.testing.assert_equal(dict(saved), expected._asdict())


def test_fingerprints_come_with_their_ids(table):
    Path("M.FPS.GZ").write_bytes(gzip.compress(FPS.encode()))
    assert table("m.fps M.FPS.GZ -k 2 --similarity")[:3] == [
        ["query", "neighbour", "similarity", "query_id", "neighbour_id"],
        ["0", "0", "1.0", "CHEMBL25", "CHEMBL25"],
        ["0", "1", "0.75", "CHEMBL25", "'=1+1"],
    ]
    assert [line[3] for line in table("m.fps -k 1")[1:]] == ["CHEMBL25", "'=1+1", "'007", "β-pinene"]
    assert [line[3] for line in table("m.fps -k 1 --raw-ids")[1:]] == ["CHEMBL25", "=1+1", "007", "β-pinene"]


@pytest.mark.parametrize(
    "text",
    [
        *(
            "=A1",
            "+x",
            "-x",
            "@SUM(1)",
            " =1",
            "#N/A",
            "'x",
            "007",
            "1E5",
            "2310009e13",
            "1.10",
            "1,5",
            "50%",
        ),
        *("123456789012345678", "50-01-1", "1/2", "12:30 pm", "(5)", "SEPT2", "MARCH1", "1-Dec", "TRUE"),
    ],
)
def test_ids_that_a_spreadsheet_would_change_are_guarded(text):
    assert as_text_cell(text) == f"'{text}"


@pytest.mark.parametrize(
    "text", ["", "0", "2244", "CHEMBL25", "E5", "AM251", "1abc", "2-butanol", "May", "a=b"]
)
def test_other_ids_are_left_alone(text):
    assert as_text_cell(text) == text


def test_quotes_cannot_unwrap_a_formula():
    assert next(csv.reader([as_text_cell('"=1+1"')], "excel-tab")) == ['"=1+1"']


@pytest.mark.parametrize(
    "saved", [np.asfortranarray(CORPUS), CORPUS.astype(">f4")], ids=["fortran", "big-endian"]
)
def test_any_layout_gives_the_same_result(saved, table):
    np.save("other.npy", saved)
    assert table("q.npy other.npy -k 3") == table("q.npy c.npy -k 3")


def test_one_vector_is_one_query_and_none_give_a_header(table):
    np.save("one.npy", QUERIES[0])
    np.save("none.npy", QUERIES[:0])
    assert table("one.npy c.npy -k 3") == table("q.npy c.npy -k 3")[:4]
    assert table("none.npy c.npy -k 3") == [["query", "neighbour", "distance"]]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: None,
        Path.mkdir,
        Path.touch,
        lambda path: path.write_text("1,2\n3,4\n"),
        lambda path: path.write_bytes(Path("c.npy").read_bytes()[:-1]),
        lambda path: path.write_bytes(Path("c.npy").read_bytes()[:40]),
        lambda path: path.write_bytes(Path("c.npy").read_bytes().replace(b"}", b"(", 1)),
        lambda path: path.write_bytes(pickle.dumps(MakesAFolder())),
        lambda path: np.save(path, np.array([[MakesAFolder()] * 6])),
        lambda path: np.save(path, CORPUS[None]),
        lambda path: np.save(path, CORPUS[:, :5]),
        lambda path: np.save(path, CORPUS.astype(complex)),
        lambda path: np.save(path, CORPUS.astype(str)),
    ],
)
def test_a_bad_array_file_is_named_in_one_line(spoil, refusal):
    spoil(Path("bad.npy"))
    assert "bad.npy" in refusal("q.npy bad.npy -k 1 -o out.tsv")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("descr", "shape"),
    [
        ("<f8", (10**12, 0)),
        ("<f8", (0, 10**12)),
        ("|V0", (10**12, 3)),
        ("<U0", (10**12, 3)),
        ([], (10**12, 3)),
        (("<f8", (0,)), (10**12,)),
        ("<f8", (2**62, 4)),
        ("<f8", (-1, 3)),
        ((), (1, 1)),
        (None, (1, 1)),
        ([("a",)], (1, 1)),
    ],
    ids=str,
)
def test_a_header_with_no_values_is_refused(descr, shape, refusal):
    with open("bad.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    assert "bad.npy" in refusal("bad.npy --radius 1 --metric hamming")


def test_fingerprints_of_different_types_are_searched_only_on_request(table, refusal):
    for name in ("Morgan", "MACCS"):
        Path(f"{name}.fps").write_text(FPS.replace("#FPS1", f"#FPS1\n#type={name}/1"), encoding="utf-8")
    Path("joined.fps").write_bytes(Path("Morgan.fps").read_bytes() + Path("MACCS.fps").read_bytes())
    for arguments in ("Morgan.fps MACCS.fps -k 1", "joined.fps -k 1"):
        message = refusal(arguments)
        assert all(word in message for word in ("Morgan/1", "MACCS/1", "--ignore-type"))
    expected = table("m.fps m.fps -k 2")
    assert table("Morgan.fps MACCS.fps -k 2 --ignore-type") == table("Morgan.fps m.fps -k 2") == expected


@posix_only
def test_closed_standard_streams_matter_only_if_they_are_needed():
    def run(closed, *arguments):
        command = [*COMMAND, "search", "c.npy", "-k", *arguments]
        ended = subprocess.run(command, capture_output=True, preexec_fn=lambda: os.closerange(*closed))
        return ended.returncode, ended.stdout + ended.stderr

    assert run((1, 3), "1", "-o", "out.tsv") == (0, b"")
    assert len(Path("out.tsv").read_text().splitlines()) == 1 + len(CORPUS)
    assert run((1, 2), "1") == (1, b"xpdist: error: standard output is closed; name a file with -o\n")
    assert run((2, 3), "-1") == (1, b"")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bad.fps", b"0f\ta\nzz\tb\n"),
        ("bad.fps", b"\x93NUMPY\xff\xfe"),
        ("bad.fps.gz", gzip.compress(FPS.encode())[:-9]),
        ("bad.dat", b"1,2\n"),
    ],
    ids=["not-hex", "binary", "cut-short", "unknown-kind"],
)
def test_a_bad_fingerprint_file_is_named_in_one_line(name, content, refusal):
    Path(name).write_bytes(content)
    assert name in refusal(f"m.fps {name} -k 1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-k 31", "--pad"),
        ("-k -1", "k must be"),
        ("-k 1 --metric cosin", "'cosine'?"),
        ("-k 1 --param k=2", "no parameter 'k'"),
        ("-k 1 --device gpu", "device must be"),
        ("--radius nan", "NaN"),
        ("--radius 1 --similarity", "--min-similarity"),
        ("--radius 1 --pad", "only to -k"),
        ("-k 1 -o out.txt", ".tsv, .csv, .parquet, .npz"),
        ("-k 1 -o c.npy", "overwrite the input"),
        ("-k 1 -o absent/out.tsv", "out.tsv: No such file"),
    ],
)
def test_a_bad_request_leaves_an_earlier_result_alone(arguments, message, refusal):
    Path("out.tsv").write_text("earlier")
    assert message in refusal(f"q.npy c.npy -o out.tsv {arguments}")


@posix_only
@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_not_overwritten_under_another_name(link, refusal):
    link("c.npy", "out.npz")
    assert "overwrite the input" in refusal("q.npy c.npy -k 1 -o out.npz")


@posix_only
def test_the_output_has_ordinary_permissions_and_links_stay_links(table):
    table("q.npy c.npy -k 1 -o new.tsv")
    assert Path("new.tsv").stat().st_mode == Path("q.npy").stat().st_mode
    Path("private.tsv").touch(0o600)
    Path("link.tsv").symlink_to("private.tsv")
    table("q.npy c.npy -k 1 -o link.tsv")
    assert Path("private.tsv").read_text() == Path("new.tsv").read_text()
    assert Path("private.tsv").stat().st_mode & 0o777 == 0o600


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_search_and_leaves_no_file(number):
    np.save("large.npy", RNG.standard_normal((400_000, 8), np.float32))
    arguments = ["search", "large.npy", "-k", "1", "--param", "p=1.7", "--threads", "1", "-o", "out.tsv"]
    before = set(Path().iterdir())

    def heed_interrupts():
        # A test run in the background inherits a SIGINT that is ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        [*COMMAND, *arguments], stderr=subprocess.PIPE, preexec_fn=heed_interrupts
    ) as process:
        try:
            while set(Path().iterdir()) == before and process.poll() is None:
                time.sleep(0.01)
            time.sleep(0.3)
            process.send_signal(number)
            assert process.communicate(timeout=60)[1] == b""
        finally:
            process.kill()
    assert process.returncode == 128 + number
    assert set(Path().iterdir()) == before


@posix_only
@pytest.mark.parametrize("k", ["1", "29"])
def test_a_closed_pipe_ends_it_quietly(k):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        ended = subprocess.run([*COMMAND, "search", "c.npy", "-k", k], stdout=pipe, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_a_terminal_gets_a_progress_bar():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    with contextlib.redirect_stderr(Terminal()) as terminal:
        assert main(["search", "q.npy", "c.npy", "-k", "1", "-o", "out.npz"]) == 0
    assert "100%" in terminal.getvalue()


def test_info_names_the_engine(capsys):
    assert main(["info"]) == 0
    assert "numpy: fused cpu engine" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("spoil", "status"),
    [
        (lambda values, indices: (values, indices), 0),
        (lambda values, indices: (values * 1.001, indices), 1),
        (lambda values, indices: (values[:, [*range(1, 10), 0]], indices[:, [*range(1, 10), 0]]), 1),
    ],
    ids=["right", "wrong-values", "wrong-order"],
)
def test_the_demo_fails_only_if_a_result_is_wrong(spoil, status, monkeypatch, capsys):
    knn = xd.knn
    monkeypatch.setattr(demo, "SIZES", dict.fromkeys(demo.SIZES, (20, 300)))
    monkeypatch.setattr(xd, "knn", lambda *rows, **keywords: spoil(*knn(*rows, **keywords)))
    assert main(["demo"]) == status
    assert capsys.readouterr().out.count("FAILED" if status else " ok,") == 4


def test_a_recall_is_passed_on_and_reported(capsys, refusal):
    np.save("many.npy", np.random.default_rng(1).standard_normal((500, 6), np.float32))
    with xd.config(plan={"partition": True}):
        assert main(["search", "many.npy", "-k", "3", "--recall", "0.8", "-o", "found.npz"]) == 0
    assert 0.8 < float(capsys.readouterr().err.removeprefix("measured recall: ")) < 1
    assert "at most 1" in refusal("many.npy -k 3 --recall 80")
