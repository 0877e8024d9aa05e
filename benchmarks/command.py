"""Time xpdist beside whichever peers are installed, checking accuracy against float64 in the same run.

The exit status is 1 if xpdist fails or is inaccurate in any case. A missed speed target is only reported.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks import rendering, results
from benchmarks.bench import Bench
from benchmarks.case import Case, all_cases, matching
from benchmarks.peers.cpu import start_sklearn
from benchmarks.running import run


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="PATTERN", help="a case's name, or part of several; * is a wildcard")
    add("--list", action="store_true", help="name the cases and run nothing")
    add("--rank", action="store_true", help="list the recorded rows by ratio, worst first, and run nothing")
    add("--incomplete", action="store_true", help="only the cases whose recorded row lacks a peer")
    add("--device", choices=("cpu", "cuda", "cupy"), default="cpu", help="NumPy, torch on a GPU, or CuPy")
    add("--no-peers", action="store_true", help="time xpdist alone")
    add("--skip-peer", action="append", default=[], metavar="NAME", help="leave one out; may be repeated")
    add("--scale", type=float, default=1.0, help="multiplies every number of rows")
    add("--dry-run", action="store_true", help="run the GPU cases on torch tensors on the CPU")
    add("--write", action="store_true", help="merge the rows into DEVICE.json in the results folder")
    add("--results", type=Path, default=results.FOLDER, metavar="DIR", help="the results folder")
    add(
        "--render",
        nargs="*",
        type=Path,
        metavar="PAGE",
        help="rewrite the figures of the README and the manual from the results, and run nothing",
    )
    return parser


def _chosen(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Case]:
    cases = [case for case in all_cases() if case.runs_on(args.device)]
    chosen = {}
    for pattern in args.patterns or ["*"]:
        if not (found := matching(cases, pattern)):
            parser.error(f"no {args.device} case matches {pattern!r}; --list names them")
        chosen |= {case.name: case for case in found}
    return list(chosen.values())


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if args.render is not None:
        for page in args.render or rendering.PAGES:
            rendering.render(args.results, page)
        return 0
    if not args.scale > 0:
        parser.error(f"--scale must be above 0, not {args.scale}")
    if args.write and args.results == results.FOLDER and (args.scale != 1 or args.dry_run or args.no_peers):
        parser.error("the published results are of full runs with peers; add --results DIR to keep others")
    known = {peer.name.lower() for case in all_cases() for peer in case.peers}
    skipped = {name.lower() for name in args.skip_peer}
    if skipped - known:
        parser.error(f"no peer is called {min(skipped - known)!r}; they are: {'; '.join(sorted(known))}")
    bench, faulty = Bench(args.device, args.scale, args.dry_run), False
    cases = _chosen(parser, args)
    if args.rank or args.incomplete:
        rows = results.recorded(args.results, args.device, cases)
    if args.incomplete:
        cases = [case for case, row in rows if results.absent_peers(row)]
    if args.rank:
        # The latest row of a case comes first, and is the one that is ranked.
        print(results.ranked({case.name: row for case, row in reversed(rows) if case in cases}))
        return 0
    if not (args.no_peers or args.list) and any("scikit-learn" in p.name for c in cases for p in c.peers):
        start_sklearn()
    for case in cases:
        if args.list:
            print(f"{case.name:<39} {case.title}")
            continue
        peers = [peer for peer in case.peers if not args.no_peers and peer.name.lower() not in skipped]
        row = run(case, bench, peers)
        print(results.printed(case.name, row), flush=True)
        faulty |= results.is_faulty(row)
        if args.write and "seconds" in row["ours"]:
            results.merge(args.results, args.device, case.name, row)
    return int(faulty)
