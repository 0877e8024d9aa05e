"""Writing the results into a Markdown page.

What stands between ``<!-- benchmarks DEVICE TOPIC... -->`` and ``<!-- end -->`` is replaced by a table of
those topics, or with none named by a table of all topics that the page has nowhere else. The section
``<!-- benchmarks chart -->`` shows the chart, which is saved beside the page.
"""

from __future__ import annotations

import re
from pathlib import Path

from benchmarks import results
from benchmarks.case import all_cases
from benchmarks.running import Row

SECTION = re.compile(r"(<!-- benchmarks ([^>]+?) -->).*?(<!-- end -->)", re.DOTALL)
CHART = "performance.svg"
HEADER = (
    "Workload",
    "xpdist",
    "Fastest peer",
    "Ratio",
    "Target",
    "Our accuracy",
    "Its accuracy",
    "Other peers",
)


def render(folder: Path, page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    sections = [match[2].split() for match in SECTION.finditer(text)]

    def filled(match: re.Match[str]) -> str:
        device, *topics = match[2].split()
        if device == "chart":
            body = _chart(folder, page.with_name(CHART))
        else:
            rows = _rows(folder, device)
            elsewhere = {topic for other, *named in sections if other == device for topic in named}
            wanted = set(topics) or {_topic(name) for name in rows} - elsewhere
            body = _table([row for name, row in rows.items() if _topic(name) in wanted])
        return f"{match[1]}\n{body}\n{match[3]}"

    page.write_text(SECTION.sub(filled, text), encoding="utf-8")


def _topic(name: str) -> str:
    return name.partition("/")[0]


def _rows(folder: Path, device: str, charted_only: bool = False) -> dict[str, Row]:
    """Those of the cases that exist, in their order."""
    rows = results.load(folder, device)
    cases = [case for case in all_cases() if case.runs_on(device) and (case.charted or not charted_only)]
    return {case.name: rows[case.name] for case in cases if case.name in rows}


def _table(rows: list[Row]) -> str:
    tables = []
    for hardware in dict.fromkeys(row["hardware"] for row in rows):
        own = [row for row in rows if row["hardware"] == hardware]
        lines = [f"| {' | '.join(cells)} |" for cells in (HEADER, ["---"] * len(HEADER), *map(_cells, own))]
        dates = " to ".join(sorted({min(row["date"] for row in own), max(row["date"] for row in own)}))
        versions = dict.fromkeys(
            f"{name} {number}" for row in own for name, number in row["versions"].items()
        )
        tables.append(
            "\n".join([*lines, "", f"Measured on {hardware}, {dates}, with {', '.join(versions)}."])
        )
    return "\n\n".join(tables) or "Not measured."


def _cells(row: Row) -> list[str]:
    peers, ratio = results.timed_peers(row), results.ratio(row)
    names = [f"{name} {results.duration(entry['seconds'])}" for name, entry in peers]
    failed = [f"{name} failed" for name, entry in row["peers"].items() if "failure" in entry]
    return [
        row["title"],
        results.duration(row["ours"]["seconds"]),
        names[0] if names else "",
        ", ".join(filter(None, [ratio and f"**{results.times(ratio)}**", results.share_text(row)])),
        results.target(row).replace("MISSED", "missed"),
        results.findings(row["ours"]) + (", **inaccurate**" if results.is_faulty(row) else ""),
        results.findings(peers[0][1]) if peers else "",
        "; ".join(names[1:] + failed),
    ]


def _chart(folder: Path, path: Path) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    panels = [_rows(folder, device, charted_only=True).values() for device in ("cuda", "cpu")]
    panels = [rows for panel in panels if (rows := [row for row in panel if results.ratio(row)])]
    if not panels:
        return "Not measured."
    heights = [len(rows) + 1 for rows in panels]
    figure = Figure(figsize=(10, 0.3 * sum(heights) + 0.9), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    ratios = [[results.ratio(row) for row in rows] for rows in panels]
    for axes, rows, own in zip(grid, panels, ratios, strict=True):
        bars = axes.barh(
            [row["title"] for row in rows], [ratio - 1 for ratio in own], left=1, color="#3b6ea5"
        )
        labels = [f"{results.times(results.ratio(row))} {results.timed_peers(row)[0][0]}" for row in rows]
        axes.bar_label(bars, labels, padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(" and ".join(dict.fromkeys(row["hardware"] for row in rows)), loc="left")
        axes.set_xscale("log")
        axes.set_xlim(min(1, min(map(min, ratios)) ** 3) * 0.8, max(1, *map(max, ratios)) * 8)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    grid[-1].set_xlabel("Speed against the fastest peer")
    # The same results then give the same file.
    with rc_context({"svg.hashsalt": "xpdist", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
    return f"![The speed of xpdist against its fastest peer on each workload]({path.name})"
