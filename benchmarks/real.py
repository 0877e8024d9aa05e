"""Real fingerprints and embeddings. They are slow to make, so they are kept in the cache folder."""

from __future__ import annotations

import ast
import csv
import functools
import hashlib
import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import xpdist as xd
from benchmarks.bench import Bench

MORGAN = {"radius": 2, "fpSize": 2048}
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFINITIONS = "minilm_wordnet_384.npy"
# Texts to a file, so that an interrupted run loses little.
SHARD = 1000


def cached(kind: str, items: Sequence[str], write: Callable[[Path], object]) -> Path:
    """The file that `write` makes from `items`. `kind` is its name, to which their digest is added."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xpdist-benchmarks"
    path = folder / f"{hashlib.sha256(repr(list(items)).encode()).hexdigest()[:16]}-{kind}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"{os.getpid()}-{path.name}")
        write(unfinished)
        unfinished.replace(path)
    return path


def stored(file: str, bench: Bench, count: int | None = None) -> np.ndarray:
    """The first rows of a file in the folder that XPDIST_DATA names. A case is skipped without it."""
    if not (path := Path(os.environ.get("XPDIST_DATA", "XPDIST_DATA")) / file).exists():
        raise ModuleNotFoundError(name=str(path))
    rows = np.load(path, mmap_mode="r")
    return np.array(rows[: bench.rows(count or len(rows))])


def definitions(bench: Bench, count: int | None = None) -> np.ndarray:
    return stored(DEFINITIONS, bench, count)


def moses(bench: Bench, count: int = 200_000) -> xd.Bits:
    return xd.Bits(stored("moses_morgan2048_packed.npy", bench, count), 2048, bitorder="little")


def shuffled(items: Sequence[str]) -> list[str]:
    return [items[place] for place in np.random.default_rng(0).permutation(len(items))]


@functools.cache
def smiles() -> list[str]:
    """The 15,000 molecules that come with RDKit, from the NCI and WEHI screening collections."""
    from rdkit import RDConfig

    folder = Path(RDConfig.RDDataDir)
    nci = (folder / "NCI" / "first_5K.smi").read_text().splitlines()
    wehi = (folder / "Pains" / "test_data" / "wehi_mols.csv").read_text().splitlines()
    return shuffled([line.split()[0] for line in nci] + [row[0] for row in csv.reader(wehi)])


def molecules(texts: Sequence[str]) -> list[Any]:
    """Those that RDKit accepts."""
    from rdkit import Chem, rdBase

    with rdBase.BlockLogs():
        return [molecule for molecule in map(Chem.MolFromSmiles, texts) if molecule is not None]


def morgan(texts: Sequence[str]) -> xd.Bits:
    from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator

    def write(path: Path) -> None:
        rows = list(map(GetMorganGenerator(**MORGAN).GetFingerprintAsNumPy, molecules(texts)))
        np.save(path, np.packbits(rows, axis=1))

    return xd.Bits(np.load(cached("morgan.npy", texts, write)), MORGAN["fpSize"], bitorder="big")


def _docstring_lines(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            yield from map(str.strip, (ast.get_docstring(node) or "").splitlines())


def sentences(count: int) -> list[str]:
    """Distinct lines of prose from the docstrings of Python's standard library."""
    library = Path(sysconfig.get_path("stdlib"))

    def write(path: Path) -> None:
        files = [
            *library.glob("*.py"),
            *(file for file in library.glob("*/*.py") if file.parent.name != "test"),
        ]
        lines = {line for file in files for line in _docstring_lines(file)}
        prose = sorted(line for line in lines if sum(map(str.isalpha, line.split())) >= 4)
        np.save(path, shuffled(prose))

    return np.load(cached("sentences.npy", [str(library)], write))[:count].tolist()


@functools.cache
def _model() -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL)


def embeddings(count: int) -> np.ndarray:
    def shard(texts: list[str]) -> np.ndarray:
        return np.load(cached("minilm.npy", texts, lambda path: np.save(path, _model().encode(texts))))

    texts = sentences(count)
    return np.concatenate([shard(texts[start : start + SHARD]) for start in range(0, len(texts), SHARD)])
