"""The files of earlier releases open, and damaged, forged and newer ones are refused."""

import contextlib
import json
import pickle
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.files import description, forged
from support.saved import KINDS, MANY, STORED, kind

import xpdist as xd
from xpdist._file.archive import VERSION
from xpdist._file.labels import FORMS
from xpdist._file.values import RECORDS, fields_of

both_ways = pytest.mark.parametrize("mmap", [False, True], ids=["read", "mapped"])


@pytest.fixture
def stored(tmp_path):
    """A copy of a stored file of the current version."""

    def copy(name):
        kind(name)
        (path := tmp_path / "copy.xpd").write_bytes((STORED / f"format-{VERSION}/{name}.xpd").read_bytes())
        return path

    return copy


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("name", KINDS)
def test_stored_files_give_their_answers(name, version, tmp_path):
    folder, (make, use, _) = STORED / f"format-{version}", kind(name)
    expected = json.loads((folder / "answers.json").read_text())[name]
    xd.save(make(), tmp_path / "new")
    with xd.config(engine="auto" if name in ("coded", "calibrated") else "portable"):
        for path in folder / f"{name}.xpd", tmp_path / "new":
            for floats, rest in (use(xd.load(path, mmap=mmap)) for mmap in (False, True)):
                # Processors of different vector widths add in different orders.
                np.testing.assert_allclose(floats, expected[0], rtol=1e-6, atol=1e-7)
                assert rest == expected[1]


def test_the_manual_lists_every_type_and_field():
    page = (Path(__file__).parents[2] / "docs/file-format.md").read_text("utf-8")
    for tag in RECORDS:
        assert f"| `{tag}` | {', '.join(f'`{field}`' for field in fields_of(tag))} |" in page
    assert all(f"`{name}`" in page for name in FORMS)


@both_ways
@pytest.mark.parametrize("name", ["dense", "sparse", "table", "bits", "gower", "zscore"])
def test_any_damage_is_refused(name, mmap, stored):
    path, rng = stored(name), np.random.default_rng(len(name) + mmap)
    whole = path.read_bytes()
    for place in 0, len(whole) - 1, *rng.integers(len(whole), size=40):
        before, flipped, after = whole[:place], whole[place] ^ 1 << rng.integers(8), whole[place + 1 :]
        for damaged in before, before + after, before + bytes([flipped]) + after, whole + after + b"\0":
            path.unlink()
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=f"{re.escape(str(path))} .*is damaged"):
                xd.load(path, mmap=mmap)


def leaves(plain):
    """Each container within JSON, with each of its keys."""
    for key in plain if isinstance(plain, dict) else range(len(plain)) if isinstance(plain, list) else ():
        yield plain, key
        yield from leaves(plain[key])


@pytest.mark.parametrize("name", ["dense", "coded", "sparse", "table", "bits"])
def test_a_forged_file_fails_in_python_and_never_in_a_kernel(name, stored):
    path, rng, refused = stored(name), np.random.default_rng(0), 0
    odd = [None, -1, 0, 1, 3, 2**31, 2**62, 0.5, "os.system", "<i8", "|O", [], {}, {"type": "custom"}]

    def change(found, arrays):
        if rng.integers(3):
            holder, key = (places := list(leaves(found)))[rng.integers(len(places))]
            holder[key] = odd[rng.integers(len(odd))]
        elif (array := list(arrays.values())[rng.integers(len(arrays))]).size:
            array.reshape(-1).view(np.uint8)[rng.integers(array.nbytes, size=3)] = rng.choice([127, 255])

    for _ in range(50):
        try:
            index = xd.load(forged(path, change), mmap=True)
        except ValueError:
            refused += 1
            continue
        with contextlib.suppress(Exception):
            KINDS[name].use(index)
    assert refused > 15


@both_ways
@pytest.mark.parametrize(
    ("name", "entry", "place", "value"),
    [
        ("sparse", "segments/0/rows/indices", 0, 3),
        ("sparse", "segments/0/rows/indices", 0, -1),
        ("sparse", "segments/0/rows/indptr", slice(1, 3), [2**31 - 1, -2]),
        ("sparse", "segments/0/rows/indptr", -1, 99),
        ("dense", "ids/offsets", 1, 999),
        ("dense", "groups/codes", 0, 2),
        ("bits", "ids", 0, 12),
        ("bits", "segments/0/rows", (0, 1), 255),
        ("coded", "segments/0/int8.v1.form", 0, 99),
    ],
)
def test_offsets_are_checked_even_if_their_checksums_match(name, entry, place, value, mmap, stored):
    def change(_, arrays):
        arrays[f"{entry}.npy"][place] = value

    with pytest.raises(ValueError, match="is damaged"):
        xd.load(forged(stored(name), change), mmap=mmap)


def test_damage_that_mapping_passes_over_cannot_enter_a_new_file(tmp_path):
    xd.Index(np.tile(MANY[:1000], 20)).save(path := tmp_path / "index.xpd")
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    path.write_bytes(damaged)
    mapped = xd.load(path, mmap=True)
    for verifies in lambda: xd.load(path), lambda: mapped.save(tmp_path / "new.xpd"):
        with pytest.raises(ValueError, match=r"index.xpd is damaged.*checksum"):
            verifies()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "change",
    [
        lambda found: found.update(version=VERSION + 1),
        lambda found: found["contents"].update(type="graph"),
        lambda found: found["contents"]["measure"].update(name="unheard of"),
        lambda found: found["contents"]["measure"]["parameters"].update(q=1),
        lambda found: found["contents"]["measure"].update(type="sklearn.NearestNeighbors"),
        lambda found: found["contents"]["segments"][0]["rows"].update(type="float8"),
    ],
)
def test_a_newer_file_says_so_and_imports_nothing(change, stored):
    xd.load(path := stored("dense"))
    path, modules = forged(path, lambda found, _: change(found)), set(sys.modules)
    with pytest.raises(ValueError, match=r"newer xpdist.*upgrade"):
        xd.load(path)
    assert set(sys.modules) == modules


def test_a_library_is_not_imported_on_a_files_word(stored):
    path = forged(stored("table"), lambda found, _: found["contents"].update(frames="this"))
    assert isinstance(xd.load(path).rows(), np.ndarray)
    assert "this" not in sys.modules


@both_ways
def test_unknown_keys_and_entries_are_passed_over(mmap, stored):
    def change(found, arrays):
        arrays["cells.npy"], unknown = np.arange(3), {"type": "later", "entry": "cells.npy"}
        segment = found["contents"]["segments"][0]
        for holder in found, found["contents"], found["contents"]["measure"], segment, segment["derived"]:
            holder["partition"] = unknown

    use, path = KINDS["coded"].use, stored("coded")
    assert use(xd.load(forged(path, change), mmap=mmap)) == use(xd.load(path))


def test_other_programs_read_it_and_their_files_are_refused(stored, tmp_path):
    with zipfile.ZipFile(path := stored("coded")) as archive:
        assert archive.testzip() is None
    with np.load(path) as archive:
        entry = description(path)["contents"]["segments"][0]["rows"]["values"]["entry"]
        np.testing.assert_array_equal(archive[entry], MANY.astype("float16"), strict=True)
    np.savez(tmp_path / "plain.npz", MANY)
    (tmp_path / "pickle").write_bytes(pickle.dumps(xd.measure("cosine")))
    for name in "plain.npz", "pickle":
        with pytest.raises(ValueError, match=r"is not a file from xd.save"):
            xd.load(tmp_path / name)
