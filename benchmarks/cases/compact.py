"""An Index of half-precision or eight-bit rows, beside one of the same values in float32."""

import numpy as np

import xpdist as xd
from benchmarks import data
from benchmarks.case import Case, Contender, peer
from benchmarks.works import Nearest


def searching(rows, work):
    index = xd.Index(rows, work.metric)
    index.warm_up(work.x, k=work.k)
    return Contender(lambda: index.knn(work.x, k=work.k))


class Compact(Nearest):
    def ours(self, bench):
        return searching(self.y, self)


@peer("xpdist on float32")
def on_floats(work, bench):
    return searching(work.y.astype(np.float32), work)


@peer("FAISS, scalar quantiser")
def faiss_compact(work, bench):
    import faiss

    kind = {"float16": "QT_fp16", "int8": "QT_8bit_direct_signed"}[work.y.dtype.name]
    index = faiss.IndexScalarQuantizer(work.y.shape[1], getattr(faiss.ScalarQuantizer, kind))
    index.add(work.y.astype(np.float32))
    return Contender(lambda: index.search(work.x, work.k), lambda found: (np.sqrt(found[0]), found[1]))


def case(dtype, n):
    def build(bench):
        # The queries are whole numbers too, as FAISS rounds them for eight-bit rows.
        x, y = (np.rint(rows * 30).clip(-127, 127) for rows in data.gaussian(bench, n, 10**6, 384))
        return Compact(x, y.astype(dtype))

    title = f"Index of {dtype}, {n} × 1,000,000 × 384"
    return Case(f"compact/{dtype}-{n}", title, build, (on_floats, faiss_compact), target=1)


CASES = [case(dtype, n) for dtype in ("float16", "int8") for n in (1, 100)]
