"""Gower's measure against R's daisy and against worked examples."""

import importlib
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.backends import reference_data

import xpdist as xd

CASES = [
    "flower",
    "flower_asym_log_weights",
    "flower_nothing_comparable",
    "flower_unused_inner_levels",
    "survey_constant",
    "survey_log_weights",
    "survey_missing",
    "survey_nothing_comparable",
    "survey_unused_end_level",
]


def read_case(name, library):
    pytest.importorskip(library)
    folder = reference_data("gower", name)
    case, path = json.loads((folder / "case.json").read_text()), folder / "data.csv"
    if library == "pyarrow":
        csv = importlib.import_module("pyarrow.csv")
        frame = csv.read_csv(path, convert_options=csv.ConvertOptions(strings_can_be_null=True))
    elif library == "pandas":
        frame = importlib.import_module(library).read_csv(path, keep_default_na=False, na_values=[""])
    else:
        frame = importlib.import_module(library).read_csv(path, infer_schema_length=None)
    kinds = {kind: case[kind] for kind in ("asymmetric", "numeric", "log", "weights")}
    measure = xd.Gower(nominal=case["nominal"] + case["binary"], ordinal=case["ordinal"] or None, **kinds)
    return frame, measure, np.array(case.get("condensed_declared_levels", case["condensed"]), dtype=float)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
@pytest.mark.parametrize("name", CASES)
def test_daisy(name, library):
    frame, measure, expected = read_case(name, library)
    assert_allclose(xd.pdist(frame, measure), expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize("name", ["flower_asym_log_weights", "survey_log_weights", "survey_constant"])
def test_daisy_on_encoded_rows(backend, dtype, name):
    frame, measure, expected = read_case(name, "pandas")
    fitted = measure.fit(frame)
    found = backend.numpy(xd.pdist(backend.asarray(fitted.encode(frame), dtype), fitted))
    assert_allclose(found, expected, rtol=0, atol=1e-6 if dtype == "float32" else 1e-14)


def example(name):
    return next(
        case for case in json.loads(reference_data("textbook.json").read_text()) if case["name"] == name
    )


@pytest.mark.parametrize(
    "name", ["mixed_test1_nominal", "mixed_test2_ordinal", "mixed_test3_numeric", "mixed_all"]
)
def test_textbook_tables(name):
    case = example(name)
    frame = pytest.importorskip("pandas").DataFrame(case["inputs"].pop("table"))
    assert_allclose(xd.pdist(frame, "gower", **case["inputs"]), case["exact"], rtol=0, atol=1e-15)


def test_textbook_ordinal_similarity():
    case = example("ordinal_quality")
    x, y, levels = (case["inputs"][key] for key in ("x", "y", "levels"))
    assert xd.paired([x], [y], xd.Gower(ordinal={0: levels}), similarity=True) == case["exact"]


def test_textbook_asymmetric_traits():
    case = example("jack_mary_jim")
    assert_allclose(xd.pdist(case["inputs"]["X"], xd.Gower(asymmetric=range(6))), case["exact"], rtol=1e-15)
