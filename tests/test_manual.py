"""The examples in the manual and in the docstrings run as written."""

import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import xpdist as xd

ROOT = Path(__file__).parents[1]
PACKAGE = Path(xd.__file__).parent
PYTHON_BLOCK = re.compile(r"^```(?:python|pycon)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if PYTHON_BLOCK.search(page.read_text("utf-8"))
]
MODULES = [
    path.relative_to(PACKAGE.parent)
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>>" in path.read_text("utf-8")
]


def skip_without_imports(code):
    for name in re.findall(r"^\s*(?:>>> )?(?:import (\w+)|from (\w+)[\w.]* import )", code, re.MULTILINE):
        pytest.importorskip("".join(name))
    needs = {
        "xd.plot": "matplotlib",
        "xpdist.sklearn": "sklearn",
        "hdbscan(": "sklearn",
        "to_scipy(": "scipy",
    }
    for extra, library in needs.items():
        if extra in code:
            pytest.importorskip(library)


def run_doctest(test):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(test, clear_globs=False).failed == 0


@pytest.mark.filterwarnings(
    "ignore:Tensorflow not installed", "ignore:precomputed_knn", "ignore:compat.*UMAP"
)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    blocks, names = PYTHON_BLOCK.findall(page.read_text("utf-8")), {"xd": xd, "np": np}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    for block in blocks:
        skip_without_imports(block)
        if block.startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(block, {}, page.name, str(page), 0)
            test.globs = names
            run_doctest(test)
        else:
            exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("path", MODULES, ids=str)
def test_docstrings(path, tmp_path, monkeypatch):
    skip_without_imports((PACKAGE.parent / path).read_text("utf-8"))
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
    for test in doctest.DocTestFinder().find(module, globs={"xd": xd, "np": np}):
        run_doctest(test)


def test_the_table_of_measures_is_current():
    assert repr(xd.measures()) in (ROOT / "docs" / "measures.md").read_text("utf-8"), "run docs/refresh.py"
