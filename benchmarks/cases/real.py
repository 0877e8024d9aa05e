"""Searches of real fingerprints and embeddings."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from benchmarks import real
from benchmarks.case import Case, Contender, Peer
from benchmarks.peers import cpu
from benchmarks.peers.families import peers_of
from benchmarks.works import Nearest, Within


@dataclass(kw_only=True)
class Molecules(Within):
    smiles: list[str]
    """Of the corpus."""


def molecules(bench, least):
    smiles, n = real.smiles(), bench.rows(1000)
    queries, corpus = smiles[:n], smiles[n : n + bench.rows(14_000)]
    return Molecules(
        real.morgan(queries),
        real.morgan(corpus),
        "tanimoto",
        min_similarity=least,
        indexed=True,
        smiles=corpus,
    )


def fpsim2(work, bench, threaded):
    from FPSim2 import FPSim2Engine
    from FPSim2.io import create_db_file
    from rdkit.DataStructs import ExplicitBitVect

    def write(path):
        numbered = [[molecule, row] for row, molecule in enumerate(real.molecules(work.smiles))]
        create_db_file(numbered, str(path), "rdkit", "Morgan", dict(real.MORGAN))

    engine = FPSim2Engine(str(real.cached("fpsim2.h5", work.smiles, write)))
    queries = [ExplicitBitVect(work.x.n_bits) for _ in range(len(work.x))]
    for query, row in zip(queries, work.x.unpack(), strict=True):
        query.SetBitsFromList(np.flatnonzero(row).tolist())
    # Its own n_workers starts threads for each query, which is slower than either of these.
    each = bench.cleanup.enter_context(ThreadPoolExecutor(bench.threads)).map if threaded else map
    return Contender(
        lambda: list(each(lambda query: engine.similarity(query, work.min_similarity), queries)),
        lambda found: cpu.as_matches(*([hits[field] for hits in found] for field in ("coeff", "mol_id"))),
    )


FPSIM2 = (
    Peer("FPSim2", lambda work, bench: fpsim2(work, bench, threaded=False)),
    Peer("FPSim2, threads", lambda work, bench: fpsim2(work, bench, threaded=True)),
)


def embedded(bench):
    n = bench.rows(2000)
    rows = real.embeddings(n + bench.rows(18_000))
    return rows[:n], rows[n:]


CASES = [
    *(
        Case(
            f"real/morgan-{least}",
            f"Morgan fingerprints, 1,000 on an Index of 14,000, Tanimoto at least {least}",
            lambda bench, least=least: molecules(bench, least),
            FPSIM2,
            4,
            charted=least == 0.7,
        )
        for least in (0.4, 0.7)
    ),
    *(
        Case(
            f"real/embeddings-k{k}",
            f"MiniLM sentence embeddings, 2,000 in 18,000 × 384, cosine, k={k}",
            lambda bench, k=k: Nearest(*embedded(bench), "cosine", k=k),
            peers_of("knn", "cosine", on="cpu", queries=2000, width=384),
            2,
        )
        for k in (10, 100)
    ),
    Case(
        "real/embeddings-radius",
        "MiniLM sentence embeddings, 2,000 in 18,000 × 384, cosine distance at most 0.4",
        lambda bench: Within(*embedded(bench), "cosine", radius=0.4),
        peers_of("within", "cosine", on="cpu", queries=2000, width=384),
        2,
    ),
]
