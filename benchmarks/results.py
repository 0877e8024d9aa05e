"""Reading a row of results, and keeping rows in a file for each kind of device."""

from __future__ import annotations

import json
from pathlib import Path

from benchmarks.running import Row

FOLDER = Path(__file__).parent / "results"


def timed_peers(row: Row) -> list[tuple[str, Row]]:
    """Fastest first."""
    timed = [(name, entry) for name, entry in row["peers"].items() if "seconds" in entry]
    return sorted(timed, key=lambda pair: pair[1]["seconds"])


def ratio(row: Row) -> float | None:
    peers = timed_peers(row)
    return peers[0][1]["seconds"] / row["ours"]["seconds"] if peers else None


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
        lines.append(f"{times(factor):>7}  {name:<58}{ours:>9}  {who} {theirs}")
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
