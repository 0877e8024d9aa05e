"""Saving an index, opening it again, and searching it where it lies."""

import os

import xpdist as xd
from benchmarks import data
from benchmarks.case import Case, Contender, peer
from benchmarks.cases.scale import folder
from benchmarks.peers.cpu import faiss_index
from benchmarks.works import Nearest


def saved(work, bench):
    xd.Index(work.y, copy=False).save(path := folder(bench) / "index.xpd")
    return path


class Saving(Nearest):
    def ours(self, bench):
        index, path = xd.Index(self.y), folder(bench) / "index.xpd"
        return Contender(lambda: index.save(path), lambda _: xd.load(path, mmap=True).knn(self.x, k=self.k))


class Loading(Nearest):
    mmap = False

    def ours(self, bench):
        path = saved(self, bench)
        return Contender(lambda: xd.load(path, mmap=self.mmap), lambda index: index.knn(self.x, k=self.k))


class Mapping(Loading):
    mmap = True


class Mapped(Nearest):
    def ours(self, bench):
        index = xd.load(saved(self, bench), mmap=True)
        return Contender(lambda: index.knn(self.x, k=self.k))


@peer("FAISS, then fsync")
def faiss_saving(work, bench):
    import faiss

    index, path = faiss_index(work)[0], folder(bench) / "index.faiss"

    def save():
        faiss.write_index(index, str(path))
        with path.open("ab") as stream:
            os.fsync(stream.fileno())

    return Contender(save, None)


@peer("FAISS")
def faiss_loading(work, bench):
    import faiss

    faiss.write_index(faiss_index(work)[0], path := str(folder(bench) / "index.faiss"))
    return Contender(lambda: faiss.read_index(path), None)


@peer("xpdist, in memory")
def in_memory(work, bench):
    index = xd.Index(work.y)
    index.warm_up(work.x, k=work.k)
    return Contender(lambda: index.knn(work.x, k=work.k))


def case(name, title, work, *peers, **goal):
    def build(bench):
        return work(*data.gaussian(bench, 1, 10**6, 384))

    return Case(f"files/{name}", f"{title}, 1,000,000 × 384", build, peers, **goal)


CASES = [
    case("save", "Saving an Index with its codes and checksums", Saving, faiss_saving),
    case("load", "Loading an Index and verifying it", Loading, faiss_loading),
    case("map", "Loading an Index with mmap=True", Mapping, limit=0.05),
    case("mapped-query", "One query on a mapped Index", Mapped, in_memory, target=0.9),
]
