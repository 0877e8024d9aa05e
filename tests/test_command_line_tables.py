"""The `xpdist` command on CSV, TSV and Parquet files, as people and their programs write them."""

import csv
import datetime as dt
import gzip
import io
import json
import os
import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import xpdist as xd
from xpdist._cli import main

pytest.importorskip("duckdb")
pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

TEXT = """\
id,city,age,income,joined,member,grade
007,Köln,34,52000.5,2021-03-04,true,low
7,"Paris, TX",51,1234.25,2019-11-23,false,high
=1+1,"Paris, TX",29,,2022-01-02,true,mid
#4,Oslo,45,71000,2020-07-15,false,mid
1e3,Oslo,-3,0.75,2023-12-01,true,low
a;=b,Köln,62,18000.125,2018-05-06,false,high
"""
HEADER, *RECORDS = csv.reader(io.StringIO(TEXT))
IDS, CITIES, AGES, INCOMES, DATES, MEMBERS, GRADES = map(list, zip(*RECORDS, strict=True))
TABLE = pa.table(
    {
        "city": CITIES,
        "age": list(map(int, AGES)),
        "income": [float(cell) if cell else None for cell in INCOMES],
        "joined": list(map(dt.datetime.fromisoformat, DATES)),
        "member": [cell == "true" for cell in MEMBERS],
        "grade": GRADES,
    }
)
LEVELS = {"grade": ["low", "mid", "high"]}
SEARCH = "search t.csv -k 2 --id id"


def written(**dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([HEADER, *RECORDS])
    return text.getvalue()


def save(text, name="t.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch, capsys):
    """Gives the columns that a command printed, or if it is to fail, its message."""
    monkeypatch.chdir(tmp_path)
    save(TEXT)

    def run(arguments, *more, fails=False):
        before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
        status, printed = main([*arguments.split(), *more]), capsys.readouterr()
        assert (status, printed.err.count("\n")) == (fails, fails), printed.err
        if fails:
            assert before == {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
            return printed.err
        return columns_of(printed.out, "excel-tab")

    return run


def columns_of(text, dialect="excel"):
    return {name: cells for name, *cells in zip(*csv.reader(io.StringIO(text), dialect), strict=True)}


def assert_found(columns, expected):
    real = expected.indices >= 0
    assert list(map(int, columns["neighbour"])) == expected.indices[real].tolist()
    values = columns.get("distance", columns.get("similarity"))
    assert list(map(float, values)) == expected.values[real].tolist()


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (TEXT, ""),
        ("\N{BYTE ORDER MARK}" + written(quoting=csv.QUOTE_ALL), ""),
        (written(delimiter="\t", lineterminator="\r"), ""),
        (written(delimiter=";").replace(".", ","), "--decimal ,"),
        (TEXT.replace("\n", ",\n") + ",,,,,,,\n\n", ""),
        (TEXT.replace("Oslo,45", " Oslo , 45").replace("age", "age ").replace("true", "TRUE"), ""),
        (TEXT.replace("Köln", unicodedata.normalize("NFD", "Köln"), 1), ""),
        (TEXT.replace("29,,", "2.9e1,NA,"), ""),
        (TEXT.replace("29,,", "29,-99,"), "--missing=-99"),
        ("Members\n\n" + TEXT, "--skip 2"),
        (TEXT.encode("latin-1"), "--encoding latin-1"),
        (TEXT.encode("utf-16"), "--encoding utf-16"),
        (
            TEXT.replace("Oslo", "O\N{RIGHT SINGLE QUOTATION MARK}Neil €").encode("cp1252"),
            "--encoding cp1252",
        ),
        (written(delimiter="\t").replace("Oslo", '"Big" one'), "--no-quotes"),
    ],
    ids=range(14),
)
def test_every_spelling_gives_the_librarys_result(text, flags, run):
    save(text)
    found = run(f"{SEARCH} --raw-ids {flags}")
    assert_found(found, xd.knn(TABLE, k=2, metric="gower"))
    assert found["query_id"][::2] == IDS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "the file is empty"),
        ("# Exported today\n" + TEXT, "line 1, '# Exported today'"),
        ("Members,,,,,,\n" + TEXT, "--skip"),
        (TEXT.replace(",mid\n", "\n", 1), "line 4"),
        (TEXT.replace("Oslo,45", '"Oslo,45'), "line 5"),
        (TEXT + "x,Oslo,1,2,2020-01-01,true,low\n" * 30_000 + "x,Oslo\n", "Line: 30008"),
        (TEXT + "Total,,218,142235.625,,,\n", "the last row begins with 'Total'"),
        (TEXT.partition("\n")[2], "--no-header"),
        (TEXT.replace("income", "age"), "more than one column is named 'age'"),
        (TEXT.replace("id,", "ID,", 1), "the columns are 'ID', 'city'"),
        (TEXT.replace("71000", "#DIV/0!"), "column 'income' holds '#DIV/0!' in row 3"),
        (TEXT.replace("Oslo", "NA"), "--missing 'NA'"),
        (TEXT.replace("Oslo", "OSLO", 1), "both 'OSLO' and 'Oslo'"),
        (TEXT.replace(",34,", ",034,"), "--nominal 'age'"),
        (TEXT.replace(",34,", f",{2**64 + 1},"), "--nominal 'age'"),
        (written(delimiter=";").replace(".", ","), "--decimal"),
        ("id,day\na,01/02/2024\nb,03/02/2024\nc,01/04/2024\n", "reads as dates, such as '01/02/2024'"),
        ("id;a,b\n1;2,5\n", "--delimiter"),
        (TEXT.encode("latin-1"), "--encoding"),
        ('id\tx\n"Heroes\t1\n12"\t3\nd\t4\ne\t5\n', "--no-quotes"),
        (TEXT.replace("71000", "12345678901234567"), "--nominal 'income'"),
    ],
    ids=range(21),
)
def test_a_file_with_two_readings_or_none_is_refused_with_the_cause(text, cause, run):
    save(text)
    save("earlier", "out.csv")
    assert cause in run(f"{SEARCH} -o out.csv", fails=True)


def test_a_point_is_no_decimal_mark_beside_commas(run):
    save("id;x\na;1,5\nb;2,5\nc;1.234\n")
    assert "'1.234' in row 2" in run(f"{SEARCH} --decimal ,", fails=True)


def test_only_the_named_file_is_read(run):
    Path("year=2020").mkdir()
    save(gzip.compress(TEXT.encode()), "year=2020/t[1]'.CSV.gz")
    save(gzip.compress(b"id\nother\n"), "year=2020/t1'.CSV.gz")
    assert run("search year=2020/t[1]'.CSV.gz -k 2 --id id") == run(SEARCH)


def test_flags_declare_gowers_kinds(run):
    save(TEXT.replace("true", "Yes").replace("false", "no"))
    kinds = "--ordinal grade=low,mid,high --log income --asymmetric member --nominal age --ignore joined"
    gower = xd.Gower(["age"], LEVELS, ["member"], log=["income"], ignore=["joined"], weights={"city": 3})
    expected = xd.knn(TABLE, k=3, min_similarity=0.3, metric=gower)
    assert 0 < (expected.indices < 0).sum() < expected.indices.size
    assert_found(run(f"search t.csv -k 3 --min-similarity 0.3 --id id {kinds} --weight city=3"), expected)


def test_labels_stay_as_typed(run):
    save("zip,version,country\n007,1.1,NA\n7,1.1,NA\n7,1.10,NA\n7,1.1,\n7,1.1,NA\n")
    assert run("duplicates t.csv --nominal zip,version --missing", "") == {
        "group": ["0", "0"],
        "row": ["1", "4"],
    }


def test_parquet_keeps_its_types_and_the_order_of_its_categories(run):
    codes = [LEVELS["grade"].index(grade) for grade in GRADES]
    grades = pa.DictionaryArray.from_arrays(codes, LEVELS["grade"], ordered=True)
    pq.write_table(
        TABLE.drop(["grade"]).append_column("grade", grades).append_column("id", [IDS]), "t.parquet"
    )
    expected = run("search t.csv t.csv -k 2 --id id --ordinal grade=low,mid,high")
    assert run("search t.csv t.parquet -k 2 --id id") == expected


def test_parquet_from_pandas_keeps_its_categories_and_its_index(run):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {"zone": pd.Categorical([1, 2, 30]), "x": [0, 5, 1.0]}, pd.Index([9, 2, 4], name="key")
    )
    frame.to_parquet("t.parquet")
    assert "'key' is a saved index" in run("search t.parquet -k 1", fails=True)
    assert_found(run("search t.parquet -k 1 --id key"), xd.knn(frame, k=1, metric="gower"))
    frame["zone"] = frame["zone"].cat.reorder_categories([30, 1, 2], ordered=True)
    frame.to_parquet("t.parquet")
    assert "--ordinal" in run("search t.parquet -k 1 --id key", fails=True)
    found = run("search t.parquet -k 1 --id key --ordinal zone=30,1,2")
    assert_found(found, xd.knn(frame, k=1, metric="gower"))


def test_an_index_knows_a_column_that_starts_with_many_gaps(run):
    save("x,tag\n" + "0,\n" * 1500 + "0,a\n1,12\n")
    save("x,tag\n1,12\n", "q.csv")
    run("index t.csv -o t.xpd")
    assert run("search q.csv t.xpd -k 1") == run("search q.csv t.csv -k 1")


def test_repeated_columns_lose_nothing_and_read_back_as_they_were(run):
    save("x,phone,sku,month,range\n1,+441234,1E5,2024-01,5-9\n2,+15550100,1.10,2025-01,0-4\n")
    kinds, given = "--nominal phone --ignore sku", columns_of(Path("t.csv").read_text())
    assert given.items() < run(f"cluster kmedoids t.csv -k 1 {kinds} --with-columns --raw-ids").items()
    run(f"cluster kmedoids t.csv -k 1 {kinds} --with-columns -o out.csv")
    again = run(f"search t.csv out.csv -k 2 {kinds},row,cluster,centre")
    assert again == run(f"search t.csv t.csv -k 2 {kinds}")


def test_a_column_of_vectors_is_searched_as_an_array(run):
    vectors = np.random.default_rng(0).standard_normal((6, 4), np.float32)
    pq.write_table(pa.table({"id": range(6), "embedding": list(vectors)}), "e.parquet")
    np.save("e.npy", vectors)
    assert run("search e.npy -k 2").items() < run("search e.parquet -k 2 --id id").items()


@pytest.mark.parametrize("corpus", ["t.csv --asymmetric sold", "t.xpd"])
def test_queries_are_read_as_the_corpus_is(corpus, run):
    save("PK,model,price,sold,note\n01,500,10,yes,a\n02,Panda,20,no,b\n03,Punto,30,no,c\n")
    save("note,sold,price,model\nz,yes,15,500\n", "q.csv")
    run("index t.csv -o t.xpd --id PK --ignore note --asymmetric sold")
    found = run(f"search q.csv {corpus} -k 1", *["--id=PK", "--ignore=note"] * (corpus != "t.xpd"))
    assert (found["neighbour_id"], float(found["distance"][0])) == (["'01"], pytest.approx(0.25 / 3))


def test_each_format_keeps_ids_as_text(run):
    printed = run(SEARCH)
    assert printed["query_id"][::2] == ["'007", "7", "'=1+1", "'#4", "'1e3", "a;=b"]
    for flags in ("-o out.csv", "-o raw.csv --raw-ids", "-o out.parquet"):
        run(f"{SEARCH} {flags}")
    assert columns_of(Path("out.csv").read_text("utf-8")) == printed
    assert ',"a;=b"' in Path("out.csv").read_text("utf-8")
    saved = pq.read_table("out.parquet").to_pydict()
    assert saved["query_id"][::2] == IDS
    as_text = {name: list(map(str, cells)) for name, cells in saved.items()}
    assert as_text == columns_of(Path("raw.csv").read_text("utf-8"))


def test_no_matches_still_give_the_columns(run):
    run("duplicates t.csv --id id -o out.parquet")
    assert pq.read_table("out.parquet").to_pydict() == {"group": [], "row": [], "id": []}


def test_describe_prints_the_librarys_table_and_only_notes_its_doubts(capsys):
    assert main(["describe", "t.csv", "--id", "id", "--ordinal", "grade=low,mid,high"]) == 0
    assert capsys.readouterr().out == f"{xd.describe(TABLE, ordinal=LEVELS)}\n"
    save(TEXT.replace("71000", "unknown"))
    assert main(["describe", "t.csv"]) == 0
    assert "'unknown' in row 3" in capsys.readouterr().err


def test_a_saved_description_guards_text_but_not_numbers(run):
    save("=name,team,x\n=A1,-a,-3\n=A1,-a,-1\nb,c,5\n")
    run("describe t.csv --by team -o out.csv")
    saved = columns_of(Path("out.csv").read_text("utf-8"))
    assert [saved[name][:2] for name in ("group", "column", "mode", "mean")] == [
        ["'-a", "'-a"],
        ["'=name", "x"],
        ["'=A1", ""],
        ["", "-2.0"],
    ]
    run("describe t.csv -o out.parquet")
    assert pq.read_table("out.parquet")["median"].to_pylist() == [None, None, -1]


def test_duplicates_are_equal_or_within_a_radius(run):
    save(TEXT + "x,Oslo,45,71000.0,2020-07-15,false,mid\ny,Köln,35,52000.5,2021-03-04,true,low\n")
    assert run("duplicates t.csv --id id") == {"group": ["0", "0"], "row": ["3", "6"], "id": ["'#4", "x"]}
    assert run("duplicates t.csv --id id --radius 0.01")["row"] == ["0", "7", "3", "6"]


@pytest.mark.parametrize(
    ("method", "asked", "column"),
    [
        ("butina", {"min_similarity": 0.5}, "centre"),
        ("dbscan", {"radius": 0.45, "min_samples": 2}, "core"),
        ("hdbscan", {"min_cluster_size": 2}, "probability"),
        ("kmedoids", {"k": 2, "seed": 1}, "centre"),
    ],
)
def test_clusters_are_the_librarys(method, asked, column, run):
    if method == "hdbscan":
        pytest.importorskip("sklearn")
    flags = [f"{'-' if name == 'k' else '--'}{name.replace('_', '-')}={asked[name]}" for name in asked]
    found = run(f"cluster {method} t.csv --id id --raw-ids --silhouette", *flags)
    labels, detail, *_ = getattr(xd.cluster, method)(TABLE, metric="gower", **asked)
    expected = {"row": range(6), "cluster": labels, column: detail[labels] if column == "centre" else detail}
    expected |= {"silhouette": xd.cluster.silhouette(TABLE, labels, "gower"), "id": IDS}
    assert found == {name: list(map(str, values)) for name, values in expected.items()}


def test_a_saved_clustering_is_summed_up_and_repeats_the_table(run, capsys):
    save(TEXT.replace("grade", "=grade").replace("member", "cluster"))
    asked = "cluster kmedoids t.csv -k 2 --id id --ignore age --silhouette --with-columns -o"
    for name in "out.csv", "out.parquet":
        assert main([*asked.split(), name]) == 0
    saved, printed = pq.read_table("out.parquet"), columns_of(Path("out.csv").read_text("utf-8"))
    sizes, mean = sorted(set(np.bincount(saved["cluster"]))), np.mean(saved["silhouette"].to_numpy())
    summary = f"2 clusters of {' to '.join(map(str, sizes))} rows, mean silhouette {mean:.3f}\n"
    assert capsys.readouterr().out == summary * 2
    assert saved.select(["city", "age", "income"]) == TABLE.select(["city", "age", "income"])
    assert (saved["id"].to_pylist(), saved["cluster_"]) == (IDS, TABLE["member"])
    assert [printed[name] for name in ("age", "joined", "'=grade")] == [AGES, DATES, GRADES]
    assert printed["id"][:3] == ["'007", "7", "'=1+1"]


def test_rows_in_no_cluster_have_no_silhouette(run):
    found = run("cluster dbscan t.csv --id id --radius 0 --silhouette")
    assert (found["cluster"], found["silhouette"]) == (["-1"] * 6, ["nan"] * 6)


@pytest.mark.parametrize("key", ["c{}", "{}"])
def test_a_forgotten_id_is_pointed_out(key, run, capsys):
    save("key,x\n" + "".join(f"{key.format(row)},{row % 10}\n" for row in range(20)))
    assert main(["duplicates", "t.csv"]) == 0
    assert "give --id 'key'" in capsys.readouterr().err
    assert len(run("duplicates t.csv --id key")["row"]) == 20


@pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")
def test_the_example_finds_its_segments_and_duplicates():
    script = Path(__file__).parents[1] / "docs/examples/segment_a_table.sh"
    # The environment's programs need not be on the PATH.
    commands = 'python3() { "$PYTHON" "$@"; }; xpdist() { python3 -m xpdist "$@"; }; . "$0"'
    given = os.environ | {"PYTHON": sys.executable, "ROWS": "200", "TRY": "4"}
    done = subprocess.run(["sh", "-c", commands, script], env=given, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    modes = re.findall(r"^channel .* (\w+)$", done.stdout.partition("A profile")[2], re.MULTILINE)
    assert sorted(modes) == ["app", "phone", "shop", "web"]
    assert [line.split("\t")[2] for line in done.stdout.splitlines()[-3:]] == ["customer", "C7", "C7-again"]


def test_kmeans_takes_numbers_without_a_header(run):
    save("0,0\n0,1\n9,9\n9,8\n")
    first, second, third, fourth = run("cluster kmeans t.csv -k 2 --no-header")["cluster"]
    assert first == second != third == fourth


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((f"{name} t.csv --id id -o t.csv", "overwrite the input") for name in ("describe", "duplicates")),
        ("cluster kmedoids t.csv --id id -k 2 -o t.csv", "overwrite the input"),
        ("cluster kmedoids t.csv --id id -k 7 -o out.parquet", "k=7 is more than"),
        ("cluster kmedoids t.csv", "needs -k"),
        ("describe t.csv --by citty", "Did you mean 'city'?"),
        ("describe t.csv --weight age=2", "does not weigh statistics"),
        ("cluster dbscan t.csv -k 2", "-k does not apply"),
        ("index t.csv --id city -o t.xpd", "2 rows with the id"),
        (f"{SEARCH} --nominal citty", "Did you mean 'city'?"),
        (f"{SEARCH} --nominal age --ignore age", "both --ignore and --nominal"),
        (f"{SEARCH} --ordinal grade=low,high", "add it to --ordinal"),
        (f"{SEARCH} --metric cosine --log age", "only to --metric gower"),
        (
            f"{SEARCH} --metric cosine --nominal age --ignore city,joined,grade",
            "'age' of t.csv holds categories",
        ),
        (f"{SEARCH} --min-similarity 70", "such as 0.7"),
        (f"{SEARCH} --metric cosine", "--metric gower for mixed columns"),
        ("search out.parquet -k 1", "out.parquet: "),
    ],
)
def test_a_bad_request_changes_no_file(arguments, message, run):
    save("earlier", "out.parquet")
    assert message in run(arguments, fails=True)


def test_without_the_extra_it_says_how_to_install_it(run, monkeypatch):
    np.save("rows.npy", np.eye(3))
    monkeypatch.delitem(sys.modules, "xpdist._cli.tables", raising=False)
    monkeypatch.setitem(sys.modules, "duckdb", None)
    for arguments in (SEARCH, "search rows.npy -k 1 -o out.parquet"):
        assert "pip install 'xpdist[tables]'" in run(arguments, fails=True)
    run("search rows.npy -k 1 -o out.csv")
    assert columns_of(Path("out.csv").read_text())["neighbour"] == ["1", "0", "0"]


@pytest.mark.parametrize("name", ["flower_asym_log_weights", "survey_missing", "survey_log_weights"])
def test_distances_are_those_of_daisy(name, run):
    if not (folder := Path(os.environ.get("XPDIST_REFERENCE", "absent"), "gower", name)).is_dir():
        pytest.skip("needs the reference values")
    case = json.loads((folder / "case.json").read_text())
    flags = [f"--{kind}={column}" for kind in ("nominal", "asymmetric", "log") for column in case[kind]]
    flags += [f"--nominal={column}" for column in case["binary"]]
    flags += [f"--ordinal={key}={','.join(map(str, levels))}" for key, levels in case["ordinal"].items()]
    flags += [f"--weight={column}={weight}" for column, weight in (case["weights"] or {}).items()]
    found = run("search --radius 1", str(folder / "data.csv"), *flags)
    matrix = xd.squareform(np.array(case["condensed"], float))
    pairs = tuple(np.array(found[side], int) for side in ("query", "neighbour"))
    assert len(pairs[0]) == 2 * len(case["condensed"])
    np.testing.assert_allclose(np.array(found["distance"], float), matrix[pairs], atol=1e-12)
