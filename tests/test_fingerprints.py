"""Reading fingerprints, and their similarities against RDKit's."""

import gzip
import pickle
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from support.backends import reference_data

import xpdist as xd
from xpdist._inputs import fps

TEXT = "#FPS1\n#num_bits=12\n#type=any=thing\n0102\tfirst one\nFf0f\tβ-2\textra\n0000\t3\n"
SET_BITS = [[0, 9], list(range(12)), []]


@pytest.fixture(params=[8, fps.CHUNK], ids=["many chunks", "one chunk"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(fps, "CHUNK", request.param)

    def reading(content):
        path = tmp_path / "some.fps"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return xd.read_fps(path)

    return reading


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", " \n\n"),
        TEXT.rstrip(),
        TEXT.replace("0000", "#FPS1\n#num_bits=12\n0000"),
        TEXT.encode("utf-8-sig"),
        gzip.compress(TEXT.encode()),
    ],
    ids=["plain", "crlf", "blank lines", "no last newline", "joined files", "byte order mark", "gzip"],
)
def test_files_as_they_are_saved(read, content):
    bits, ids = read(content)
    assert (bits.shape, ids) == ((3, 12), ["first one", "β-2", "3"])
    assert [np.flatnonzero(row).tolist() for row in bits.unpack()] == SET_BITS


def test_the_header_or_the_records_may_be_absent(read):
    assert read("0102\ta\n")[0].shape == (1, 16)
    assert read("#num_bits=12\n")[0].shape == (0, 12)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0102", "no tab and id"),
        ("0102 a", "no tab and id"),
        ("\ta", "'a' is empty"),
        (" \t0102\tb", "'0102' is empty"),
        ("01\ta", "2 hex digits, but 12 bits take 4"),
        ("010203\ta", "6 hex digits"),
        ("01é2\ta", "not an even number of hex digits"),
        ("0112\ta", "beyond num_bits=12"),
        ("#num_bits=16", "follows fingerprints of 12 bits"),
        ("#num_bits=many", "whole number"),
    ],
)
def test_a_malformed_line_is_reported_by_number(read, line, message):
    with pytest.raises(ValueError, match=f"line 7: .*{message}"):
        read(f"{TEXT}{line}\n0102\tlast\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "no fingerprints"), (TEXT.encode("utf-16"), "UTF-8"), (gzip.compress(TEXT.encode())[:-9], "gzip")],
    ids=["empty", "utf-16", "cut short"],
)
def test_an_unreadable_file_is_refused(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize("n_bits", [1, 7, 13, 64, 167])
def test_bit_orders_mix_at_any_length(backend, n_bits):
    present = np.random.default_rng(n_bits).random((9, n_bits)) < 0.5
    big, little = (
        backend.asarray(xd.Bits(np.packbits(present, axis=1, bitorder=order), n_bits, bitorder=order))
        for order in ("big", "little")
    )
    truth = (present[:, None] != present).sum(-1)
    for x, y in ((big, little), (little, big), (backend.asarray(present), little)):
        np.testing.assert_array_equal(backend.numpy(xd.cdist(x, y, "hamming_count")), truth)


@pytest.mark.parametrize("name", ["morgan2_2048", "maccs_167"])
@pytest.mark.skip_backends("strict-no-float64", reason="the results must be float64")
def test_similarities_are_rdkit_s(backend, name):
    data = np.load(reference_data("tanimoto", f"{name}.npz"))
    bits = backend.asarray(xd.Bits(data["packed"], int(data["n_bits"]), bitorder="big"))

    def similarities(rows, metric, **params):
        return backend.numpy(xd.similarity(rows[:20], rows, metric, dtype="float64", **params))

    np.testing.assert_array_equal(similarities(bits, "tanimoto"), data["tanimoto"])
    np.testing.assert_array_equal(similarities(bits, "dice"), data["dice"])
    tversky = similarities(bits, "tversky", alpha=0.7, beta=0.3)
    np.testing.assert_allclose(tversky, data["tversky_07_03"], rtol=0, atol=1e-15)


def test_a_file_and_counts_from_rdkit(backend):
    data = np.load(reference_data("tanimoto", "morgan2_2048.npz"))
    bits, ids = xd.read_fps(reference_data("tanimoto", "morgan2_2048.fps"))
    assert ids == data["ids"].tolist()
    queries = xd.Bits(data["packed"][:20], 2048, bitorder="big")
    found = backend.numpy(xd.knn(backend.asarray(queries), backend.asarray(bits), k=5, similarity=True))
    np.testing.assert_array_equal(found.indices, np.argsort(-data["tanimoto"], kind="stable")[:, :5])
    counts = backend.asarray(data["counts"], "float64")
    found = backend.numpy(xd.similarity(counts[:20, :], counts, "ruzicka"))
    np.testing.assert_array_equal(found, data["count_tanimoto"])


def test_from_rdkit():
    structs = pytest.importorskip("rdkit.DataStructs")
    vectors = [structs.ExplicitBitVect(12) for _ in SET_BITS]
    for vector, places in zip(vectors, SET_BITS, strict=True):
        vector.SetBitsFromList(places)
    bits = xd.Bits.from_rdkit(iter(vectors))
    assert [np.flatnonzero(row).tolist() for row in bits.unpack()] == SET_BITS
    found = xd.similarity(xd.Bits.from_rdkit(vectors[0]), bits, dtype="float64")
    assert found.tolist() == [structs.BulkTanimotoSimilarity(vectors[0], vectors)]
    with pytest.raises(TypeError, match=r"fingerprints\[3\] is NoneType"):
        xd.Bits.from_rdkit([*vectors, None])
    with pytest.raises(TypeError, match="ruzicka"):
        xd.Bits.from_rdkit(structs.UIntSparseIntVect(12))
    with pytest.raises(ValueError, match="has 13 bits"):
        xd.Bits.from_rdkit([*vectors, structs.ExplicitBitVect(13)])
    with pytest.raises(ValueError, match="empty"):
        xd.Bits.from_rdkit([])


def test_a_length_that_no_array_can_have_is_refused(read):
    with pytest.raises(ValueError, match=r"line 1: num_bits=9+ is more"):
        read("#num_bits=" + "9" * 30)


def mutated(rng, content):
    pieces = (
        b"",
        b"\t",
        b"\n",
        b"\r",
        b"#",
        b" ",
        b"0",
        b"f",
        b"\0",
        b"\xff",
        b"#num_bits=",
        b"9" * 30,
        "٣".encode(),
    )
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(len(content) + 1)
        content = content[:start] + pieces[rng.integers(len(pieces))] + content[start + rng.integers(3) :]
    return content


def test_a_damaged_file_is_read_whole_or_refused_by_name(read):
    rng, refusals = np.random.default_rng(0), []
    for content in [TEXT.encode(), TEXT.encode()[:19], gzip.compress(TEXT.encode(), mtime=0)] * 150:
        try:
            bits, ids = read(mutated(rng, content))
        except ValueError as error:
            refusals.append(str(error))
        else:
            assert len(bits) == len(ids)
    assert 0 < len(refusals) < 450
    assert [message for message in refusals if "some.fps" not in message] == []


@pytest.mark.parametrize("header", ["", "#num_bits=16\n"])
def test_an_id_may_be_blank(read, header):
    bits, ids = read(f"{header}0100\t\n0200\t \r\n0300\t\textra\n0400\ta\n0500\t")
    assert (bits.packed[:, 0].tolist(), ids) == ([1, 2, 3, 4, 5], ["", "", "", "a", ""])


def test_joined_files_must_be_of_one_type(read, tmp_path):
    assert len(read("#type=Morgan r=2 n=8\n01\ta\n#type= Morgan  n=8 r=2\n02\tb\n#type=\n")[0]) == 2
    with pytest.raises(ValueError, match=r"line 1 has .*r=2.*line 3 has .*r=3.*ignore_type=True"):
        read("#type=Morgan r=2\n01\ta\n#type=Morgan r=3\n02\tb\n")
    assert xd.read_fps(tmp_path / "some.fps", ignore_type=True)[1] == ["a", "b"]


def test_fingerprints_keep_their_type_and_meet_no_other(read, tmp_path):
    morgan, maccs, plain = (read(f"#type={name}\n01\ta\n03\tb\n")[0] for name in ("Morgan r=2", "MACCS", ""))
    xd.write_fps(tmp_path / "again.fps", xd.Bits.concatenate([plain, morgan[1:]]), ["a", "b", "c"])
    assert xd.read_fps(tmp_path / "again.fps")[0].fps_type == "Morgan r=2"
    index = xd.Index(morgan)
    index.add(plain)
    index.save(tmp_path / "index.xpd")
    indexes = index, xd.load(tmp_path / "index.xpd"), pickle.loads(pickle.dumps(index))
    for call in (
        lambda rows: xd.cdist(rows, morgan),
        lambda rows: xd.paired(rows, morgan),
        lambda rows: xd.knn(rows, morgan, k=1),
        lambda rows: xd.Bits.concatenate([plain, morgan, rows]),
        *(partial(each.knn, k=1) for each in indexes),
        *(each.add for each in indexes),
    ):
        call(morgan), call(plain)
        with pytest.raises(ValueError, match=r"#type='MACCS'.*ignore_type=True"):
            call(maccs)
    assert xd.read_fps(tmp_path / "again.fps", ignore_type=True)[0].fps_type is None


def test_signed_bytes_are_refused_with_their_conversion(backend):
    present = np.random.default_rng(0).random((3, 16)) < 0.5
    signed = (np.packbits(present, axis=1).astype(int) - 128).astype(np.int8)
    with pytest.raises(TypeError, match=r"packed.view\(uint8\) \^ 128"):
        xd.Bits(backend.asarray(signed), 16, bitorder="big")
    np.testing.assert_array_equal(xd.Bits(signed.view(np.uint8) ^ 128, 16, bitorder="big").unpack(), present)


@pytest.mark.parametrize("name", ["out.fps", "out.fps.gz"])
def test_joined_bits_are_written_and_read_back(backend, tmp_path, name):
    x = np.random.default_rng(0).random((5, 21)) < 0.5
    little = xd.Bits(np.packbits(x[3:], -1, "little"), 21, bitorder="little")
    first, second = backend.asarray(xd.pack_bits(x[:3])), backend.asarray(little)
    joined, ids = xd.Bits.concatenate([first, second[0], second[1:]]), ["a b", "", "#é\u2028.", 7, "=1"]
    xd.write_fps(tmp_path / name, joined, ids)
    bits, names = xd.read_fps(tmp_path / name)
    assert (bits.unpack().tolist(), names) == (x.tolist(), list(map(str, ids)))
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b" if name.endswith("gz") else b"#FPS1\n")


@pytest.mark.parametrize("ids", [["a"], ["a", "b\tc"], ["a", "b\n"], ["a", " b"], ["a", "\ud800"], "ab"])
def test_bad_ids_leave_the_file_alone(tmp_path, ids):
    (path := tmp_path / "kept.fps").write_text("kept")
    with pytest.raises((ValueError, TypeError), match=r"^ids"):
        xd.write_fps(path, xd.pack_bits(np.eye(2)), ids)
    assert path.read_text() == "kept"


def test_only_bits_of_one_length_are_joined():
    with pytest.raises(ValueError, match=r"parts\[1\] has 3 bits a row.*first has 2"):
        xd.Bits.concatenate([xd.pack_bits(np.eye(2)), xd.pack_bits(np.eye(3))])
    with pytest.raises(TypeError, match=r"parts\[0\] is ndarray"):
        xd.Bits.concatenate([np.eye(2)])


@pytest.mark.parametrize("kind", ["Count", "SparseCount", "Sparse"])
def test_counts_and_unfolded_fingerprints_give_rdkit_s_values(kind):
    pytest.importorskip("scipy")
    chem, structs = pytest.importorskip("rdkit.Chem"), pytest.importorskip("rdkit.DataStructs")
    morgan = pytest.importorskip("rdkit.Chem.rdFingerprintGenerator").GetMorganGenerator(radius=2)
    smiles = "CC(=O)Oc1ccccc1C(=O)O", "Oc1ccccc1C(=O)O", "CCCCCCO", "CCCO", ""
    rows = [getattr(morgan, f"Get{kind}Fingerprint")(chem.MolFromSmiles(text)) for text in smiles]
    tanimoto = [structs.BulkTanimotoSimilarity(row, rows) for row in rows[:4]]
    dice = [structs.BulkDiceSimilarity(row, rows) for row in rows[:4]]
    with xd.config(dtype="float64"):
        assert xd.similarity(rows[:4], rows).tolist() == tanimoto
        assert xd.similarity(rows[:4], rows, "braycurtis").tolist() == dice
        assert xd.Index(rows).knn(rows[1:2], k=2, similarity=True).values.tolist() == [[1, tanimoto[1][0]]]
        assert xd.paired(rows[1], rows, similarity=True).tolist() == tanimoto[1]
    with pytest.raises(ValueError, match=r"x\[1\] is NoneType"):
        xd.pdist([rows[0], None])
    if kind != "Sparse":
        with pytest.raises(ValueError, match="'ruzicka' for its Tanimoto"):
            xd.pdist(rows, "tanimoto")


def test_the_cosine_of_bits_meets_its_bound_and_ties_exactly(backend):
    rows = np.random.default_rng(0).random((300, 64)) < 0.15
    rows[0], rows[1] = np.arange(64) < 10, (np.arange(64) >= 6) & (np.arange(64) < 16)
    query, bits = (backend.asarray(xd.pack_bits(some)) for some in (rows[:1], rows))
    found = backend.numpy(xd.within(query, bits, metric="cosine", min_similarity=0.4))
    assert 1 in found.indices
    squares = [Fraction(int((row & rows[0]).sum()) ** 2, int(row.sum())) for row in rows]
    nearest = backend.numpy(xd.knn(query, bits, k=99, metric="cosine")).indices[0]
    assert nearest.tolist() == sorted(range(300), key=lambda row: -squares[row])[:99]
