"""Running one case, for one row of results."""

from __future__ import annotations

import datetime
import functools
import importlib.metadata
import math
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xpdist as xd
from benchmarks.bench import Bench
from benchmarks.case import Case, Contender, Peer, Work
from benchmarks.hardware import least_seconds
from benchmarks.timing import FAR_BEHIND, ROUNDS, SLOW_SECONDS, best_of_round, settle, timed

Row = dict[str, Any]
OURS = "xpdist"
NOT_RUN = {"absent": "not run"}
VERSIONED = (
    *("xpdist", "numpy", "llvmlite", "torch", "triton", "cupy", "scipy", "sklearn"),
    *("faiss", "numkong", "gower", "FPSim2", "rdkit", "fast_hdbscan", "flashlib", "pykeops", "dask"),
    *("rabitqlib", "scann", "lorann", "pynndescent"),
)


def run(case: Case, bench: Bench, peers: Sequence[Peer]) -> Row:
    try:
        entries = _compete(case, case.build(bench), bench, peers)
    except ModuleNotFoundError as error:
        entries = {OURS: {"absent": f"{error.name} is not installed"}}
    except Exception as error:
        entries = {OURS: {"failure": _one_line(error)}}
    finally:
        bench.release()
    return {
        "title": case.title,
        "target": case.target,
        "limit": case.limit,
        **({"by_size": True} if case.by_size else {}),
        "ours": entries.pop(OURS),
        "peers": with_every_peer(case, entries),
        "hardware": bench.hardware(),
        "instruction_set": bench.instruction_set(),
        "commit": _commit(),
        "versions": _versions(),
        "date": datetime.date.today().isoformat(),
    }


def with_every_peer(case: Case, entries: dict[str, Row]) -> dict[str, Row]:
    """Marks the peers of the case that were skipped, or that it did not have when it was run."""
    return entries | {peer.name: NOT_RUN for peer in case.peers if peer.name not in entries}


def _compete(case: Case, work: Work, bench: Bench, peers: Sequence[Peer]) -> dict[str, Row]:
    contenders = {OURS: work.ours(bench)}
    entries = {OURS: _first_call(case, work, bench, contenders[OURS], ours=True)}
    for name, set_up in peers:
        try:
            contender = set_up(work, bench)
            entries[name] = _first_call(case, work, bench, contender, ours=False)
        except ModuleNotFoundError as error:
            entries[name] = {"absent": f"{error.name} is not installed"}
        except Exception as error:
            entries[name] = {"failure": _one_line(error)}
        else:
            contenders[name] = contender
    # Taking turns spreads a drift in clock speed, or a busy neighbour, over all of them.
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            best = entries[name]["seconds"]
            if not SLOW_SECONDS < best < math.inf:
                entries[name]["seconds"] = min(best, best_of_round(contender, bench))
        correct = [name for name in contenders if name != OURS and entries[name].get("passed") is not False]
        cutoff = FAR_BEHIND * min((entries[name]["seconds"] for name in correct), default=math.inf)
        contenders = {
            name: contender
            for name, contender in contenders.items()
            if name == OURS or entries[name]["seconds"] <= cutoff
        }
    return entries


def _first_call(case: Case, work: Work, bench: Bench, contender: Contender, *, ours: bool) -> Row:
    settle(bench)
    seconds, result = timed(contender, bench)
    entry: Row = {"seconds": math.inf if ours or contender.compiles else seconds}
    if contender.build_seconds is not None:
        entry["build_seconds"] = contender.build_seconds
    if contender.read is not None:
        accuracy = work.check(contender.read(result))
        entry |= accuracy._replace(passed=bool(accuracy.passed))._asdict()
    if case.by_size and ours and (demand := work.demand(result)) is not None:
        entry["least_seconds"] = least_seconds(demand, bench)
        entry["rounds"] = work.rounds()
    if case.scratch:
        entry["peak_bytes"] = bench.peak_bytes(contender.call)
    return entry


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


@functools.cache
def _commit() -> str:
    """The commit from which xpdist is imported, with a plus sign if the source has changed since."""

    def git(*arguments: str) -> str:
        folder = Path(xd.__file__).parent
        return subprocess.check_output(["git", *arguments], cwd=folder, text=True, stderr=subprocess.DEVNULL)

    try:
        # An installed copy may lie inside a checkout without being part of it.
        git("ls-files", "--error-unmatch", "__init__.py")
        return git("rev-parse", "--short", "HEAD").strip() + "+" * bool(git("status", "--porcelain", "."))
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _versions() -> dict[str, str]:
    loaded = {name: _version(name) for name in VERSIONED if name in sys.modules}
    return {"Python": platform.python_version(), **loaded}


@functools.cache
def _version(module: str) -> str:
    return str(getattr(sys.modules[module], "__version__", None) or importlib.metadata.version(module))
