"""RDKit's count and unfolded fingerprints as sparse rows."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from xpdist._base.arrays import is_instance
from xpdist._inputs.sparse import SparseRows

_COUNTS = "IntSparseIntVect", "UIntSparseIntVect", "LongSparseIntVect", "ULongSparseIntVect"
_MOST_FEATURES = 2**63 - 1


class SparseFingerprints(SparseRows):
    """Rows whose measures are expected to mean what they do in RDKit."""

    def __init__(self, matrix: Any, name: str) -> None:
        super().__init__(matrix, name)
        # One call may hand the bare matrix to another, which must know it again.
        self.storage.from_rdkit = True


def is_sparse_fingerprint(value: Any) -> bool:
    kind = type(value).__name__
    return kind in (*_COUNTS, "SparseBitVect") and is_instance(value, "rdkit.DataStructs", kind)


def _length(vector: Any) -> int:
    return int(vector.GetLength() if hasattr(vector, "GetLength") else vector.GetNumBits())


def read_sparse_fingerprints(given: Any, name: str) -> SparseFingerprints:
    """Several fingerprints as rows, or one as a vector."""
    from scipy import sparse

    vectors = given if isinstance(given, Sequence) else [given]
    kind, length = type(vectors[0]), _length(vectors[0])
    for place, vector in enumerate(vectors):
        if type(vector) is not kind or _length(vector) != length:
            found = f"of length {_length(vector)}" if type(vector) is kind else type(vector).__name__
            raise ValueError(
                f"{name}[{place}] is {found}, but the first is {kind.__name__} of length {length}; "
                "make all with one generator"
            )
    counted = kind.__name__ in _COUNTS
    rows = [vector.GetNonzeroElements() if counted else vector.GetOnBits() for vector in vectors]
    ends = np.cumsum([0, *map(len, rows)])
    try:
        # RDKit gives the upper half of the positions of bits as negative numbers.
        features = np.fromiter(chain.from_iterable(rows), np.int64, ends[-1]) & (-1 if counted else 2**32 - 1)
    except OverflowError:
        raise ValueError(
            f"{name} has features numbered beyond 2**63; fold it with GetCountFingerprint"
        ) from None
    counts = chain.from_iterable(map(dict.values, rows))
    values = np.fromiter(counts, np.int32, ends[-1]) if counted else np.ones(ends[-1], bool)
    matrix = sparse.csr_array((values, features, ends), shape=(len(rows), min(length, _MOST_FEATURES)))
    result = SparseFingerprints(matrix, name)
    if vectors is not given:
        result.shape = result.shape[1:]
    return result
