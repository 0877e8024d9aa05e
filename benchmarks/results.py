"""Reading a row of results, and keeping rows in a file for each kind of device."""

from __future__ import annotations

import json
from pathlib import Path

from benchmarks.running import Row

FOLDER = Path(__file__).parent / "results"
# A case counts as large, or as mid-sized, if its fastest peer takes this many seconds a call.
LARGE, MID_SIZED = 1e-3, 25e-6
NEAR_A_LIMIT = 0.7
GENERAL_PEERS = ("SciPy", "scikit-learn", "torch", "NumPy")


def timed_peers(row: Row) -> list[tuple[str, Row]]:
    """Fastest first."""
    timed = [(name, entry) for name, entry in row["peers"].items() if "seconds" in entry]
    return sorted(timed, key=lambda pair: pair[1]["seconds"])


def ratio(row: Row) -> float | None:
    peers = timed_peers(row)
    return peers[0][1]["seconds"] / row["ours"]["seconds"] if peers else None


def share_of_limit(row: Row) -> tuple[float, str] | None:
    """How near we come to the hardware's nearest limit, and which that is."""
    least = row["ours"].get("least_seconds")
    return least and max((seconds / row["ours"]["seconds"], name) for name, seconds in least.items())


def share_text(row: Row) -> str:
    share = share_of_limit(row)
    return f"{share[0]:.0%} of {share[1]}" if share else ""


def sized_target(row: Row) -> tuple[str, bool] | None:
    """The target and whether it is met. A small case has none, as its time is that of a call from Python."""
    peers, ours = timed_peers(row), row["ours"]["seconds"]
    if not peers or (a_call := peers[0][1]["seconds"] / row["ours"]["rounds"]) < MID_SIZED:
        return None
    if a_call >= LARGE:
        share = share_of_limit(row)
        return f"2x or {NEAR_A_LIMIT:.0%}", ratio(row) >= 2 or bool(share and share[0] > NEAR_A_LIMIT)
    general = [entry["seconds"] for name, entry in peers if name.startswith(GENERAL_PEERS)]
    return ("1x", ours <= general[0]) if general else None


def is_met(row: Row) -> bool | None:
    """None if there is no target, or no peer to judge it by."""
    if row["limit"] is not None:
        return row["ours"]["seconds"] <= row["limit"]
    measured = ratio(row)
    return None if row["target"] is None or measured is None else measured >= row["target"]


def is_faulty(row: Row) -> bool:
    return "failure" in row["ours"] or row["ours"].get("passed") is False


def duration(seconds: float) -> str:
    factor, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * factor:.3g} {unit}"


def times(factor: float) -> str:
    return f"{factor:.0f}x" if factor >= 100 else f"{factor:.3g}x"


def target(row: Row) -> str:
    if row.get("by_size") and (sized := sized_target(row)):
        return f"{sized[0]}, {'met' if sized[1] else 'MISSED'}"
    if row["limit"] is None and row["target"] is None:
        return ""
    goal = times(row["target"]) if row["limit"] is None else duration(row["limit"])
    return goal + {True: ", met", False: ", MISSED", None: ""}[is_met(row)]


def findings(entry: Row) -> str:
    """What is known of a contender besides its time."""
    parts = [f"error {entry['error']:.0e}" if entry["error"] else "error 0"] if "error" in entry else []
    if entry.get("right") is not None:
        parts.append(f"{entry['right']:.0%} right")
    if "peak_bytes" in entry:
        parts.append(f"peak {entry['peak_bytes'] / 2**20:.1f} MiB")
    return ", ".join(parts)


def printed(name: str, row: Row) -> str:
    ours = row["ours"]
    if "seconds" not in ours:
        return f"{name}: " + (
            f"FAILED, {ours['failure']}" if "failure" in ours else f"skipped, {ours['absent']}"
        )
    verdict = [times(measured)] if (measured := ratio(row)) else []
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
    for factor, name in sorted((factor, name) for name, row in rows.items() if (factor := ratio(row))):
        who, entry = timed_peers(rows[name])[0]
        ours, theirs = duration(rows[name]["ours"]["seconds"]), duration(entry["seconds"])
        notes = "; ".join(filter(None, [f"{who} {theirs}", share_text(rows[name]), target(rows[name])]))
        lines.append(f"{times(factor):>7}  {name:<58}{ours:>9}  {notes}")
    return "\n".join(lines) or "No row with a peer is recorded; run the cases with --write."


def load(folder: Path, device: str) -> dict[str, Row]:
    path = folder / f"{device}.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def merge(folder: Path, device: str, name: str, row: Row) -> None:
    rows = load(folder, device) | {name: row}
    # A line to a row keeps the file's history readable.
    lines = [f"{json.dumps(key)}: {json.dumps(rows[key], ensure_ascii=False)}" for key in sorted(rows)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{device}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
