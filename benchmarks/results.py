"""Reading a row of results, and keeping rows in a file for each kind of device."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.case import Case
from benchmarks.running import Row, with_every_peer

FOLDER = Path(__file__).parent / "results"
# A case counts as large, or as mid-sized, if its fastest peer takes this many seconds a call.
LARGE, MID_SIZED = 1e-3, 25e-6
NEAR_A_LIMIT = 0.7


def timed_peers(row: Row) -> list[tuple[str, Row]]:
    """Fastest first."""
    timed = [(name, entry) for name, entry in row["peers"].items() if "seconds" in entry]
    return sorted(timed, key=lambda pair: pair[1]["seconds"])


def correct_peers(row: Row) -> list[tuple[str, Row]]:
    """Those that did not fail the accuracy check, fastest first. Only they set a ratio."""
    return [(name, entry) for name, entry in timed_peers(row) if entry.get("passed") is not False]


def absent_peers(row: Row) -> list[str]:
    return [name for name, entry in row["peers"].items() if "absent" in entry]


def ratio_bound(row: Row) -> float | None:
    """The ratio to the correct peers that were run. An absent peer could only lower it."""
    peers = correct_peers(row)
    return peers[0][1]["seconds"] / row["ours"]["seconds"] if peers else None


def ratio(row: Row) -> float | None:
    """The fastest correct peer's time over ours. None unless every peer was run."""
    return None if absent_peers(row) else ratio_bound(row)


def share_of_limit(row: Row) -> tuple[float, str] | None:
    """How near we come to the hardware's nearest limit, and which that is."""
    least = row["ours"].get("least_seconds")
    return least and max((seconds / row["ours"]["seconds"], name) for name, seconds in least.items())


def share_text(row: Row) -> str:
    share = share_of_limit(row)
    return f"{share[0]:.0%} of {share[1]}" if share else ""


def _goal(row: Row) -> tuple[str, bool | None] | None:
    """The target, and whether the peers that were run leave it reached. None if there is no target."""
    bound, ours = ratio_bound(row), row["ours"]
    if row["limit"] is not None:
        return duration(row["limit"]), ours["seconds"] <= row["limit"]
    if row["target"] is not None:
        return times(row["target"]), None if bound is None else bound >= row["target"]
    # A small case has no target, as its time is that of a call from Python.
    if (
        not row.get("by_size")
        or bound is None
        or (a_call := bound * ours["seconds"] / ours["rounds"]) < MID_SIZED
    ):
        return None
    if a_call < LARGE:
        return "1x", bound >= 1
    share = share_of_limit(row)
    return f"2x or {NEAR_A_LIMIT:.0%}", bound >= 2 or bool(bound >= 1 and share and share[0] > NEAR_A_LIMIT)


def is_faulty(row: Row) -> bool:
    return "failure" in row["ours"] or row["ours"].get("passed") is False


def duration(seconds: float) -> str:
    factor, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * factor:.3g} {unit}"


def times(factor: float) -> str:
    return f"{factor:.0f}x" if factor >= 100 else f"{factor:.3g}x"


def target(row: Row) -> str:
    """The target and the verdict. "Met" is said only of a result that is faster than every correct peer."""
    if (goal := _goal(row)) is None:
        return ""
    (text, reached), bound = goal, ratio_bound(row)
    if reached is False or is_faulty(row):
        return f"{text}, MISSED"
    # Some targets only cap a time, or a loss to another way of running xpdist.
    if bound is not None and bound < 1:
        return f"{text}, kept, but slower"
    return text if reached is None or absent_peers(row) else f"{text}, met"


def bound_text(row: Row) -> str:
    bound = ratio_bound(row)
    return "" if bound is None else "at most " * bool(absent_peers(row)) + times(bound)


def findings(entry: Row) -> str:
    """What is known of a contender besides its time."""
    parts = [f"error {entry['error']:.0e}" if entry["error"] else "error 0"] if "error" in entry else []
    if entry.get("right") is not None:
        parts.append(f"{100 * entry['right']:.3g}% right")
    if "build_seconds" in entry:
        parts.append(f"built in {duration(entry['build_seconds'])}")
    if "peak_bytes" in entry:
        parts.append(f"peak {entry['peak_bytes'] / 2**20:.1f} MiB")
    if entry.get("passed") is False:
        parts.append("inaccurate")
    return ", ".join(parts)


def printed(name: str, row: Row) -> str:
    ours = row["ours"]
    if "seconds" not in ours:
        return f"{name}: " + (
            f"FAILED, {ours['failure']}" if "failure" in ours else f"skipped, {ours['absent']}"
        )
    verdict = [bound] if (bound := bound_text(row)) else []
    verdict += [share] if (share := share_text(row)) else []
    verdict += [f"target {goal}"] if (goal := target(row)) else []
    verdict += ["INACCURATE"] if is_faulty(row) else []
    lines = [f"{name}: {'; '.join(verdict)}"]
    for who, entry in [("xpdist", ours), *timed_peers(row)]:
        lines.append(f"    {who:<26}{duration(entry['seconds']):>9}  {findings(entry)}")
    for who, entry in row["peers"].items():
        if "seconds" not in entry:
            lines.append(f"    {who:<26}{entry.get('absent') or 'failed, ' + entry['failure']}")
    return "\n".join(lines)


def ranked(rows: dict[str, Row]) -> str:
    """A line for each row that has a peer, from the lowest ratio up."""
    lines = []
    for _, name in sorted((factor, name) for name, row in rows.items() if (factor := ratio_bound(row))):
        who, entry = correct_peers(rows[name])[0]
        ours, theirs = duration(rows[name]["ours"]["seconds"]), duration(entry["seconds"])
        notes = "; ".join(filter(None, [f"{who} {theirs}", share_text(rows[name]), target(rows[name])]))
        lines.append(f"{bound_text(rows[name]):>15}  {name:<58}{ours:>9}  {notes}")
    return "\n".join(lines) or "No row with a peer is recorded; run the cases with --write."


def load(folder: Path, device: str) -> dict[str, Row]:
    path = folder / f"{device}.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def machine(row: Row) -> str:
    return " with ".join(filter(None, [row["hardware"], row["instruction_set"]]))


def recorded(folder: Path, device: str, cases: Sequence[Case]) -> list[tuple[Case, Row]]:
    """The rows of those cases, in their order, judged by the peers that the cases have now.

    Each case has its latest row, and then those from other machines that have a ratio.
    """
    rows, found = load(folder, device), []
    for case in cases:
        for key, row in rows.items():
            if key.partition(" on ")[0] == case.name and case.runs_on(device):
                row["peers"] = with_every_peer(case, row["peers"])
                if key == case.name or ratio(row):
                    found.append((case, row))
    return found


def merge(folder: Path, device: str, name: str, row: Row) -> None:
    """The latest row has the case's name as its key. One from another machine is kept beside it."""
    rows = load(folder, device)
    if name in rows:
        rows[f"{name} on {machine(rows[name])}"] = rows[name]
    rows.pop(f"{name} on {machine(row)}", None)
    rows[name] = row
    # A line to a row keeps the file's history readable.
    lines = [f"{json.dumps(key)}: {json.dumps(rows[key], ensure_ascii=False)}" for key in sorted(rows)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{device}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
