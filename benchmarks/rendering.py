"""Writing the results into a Markdown page.

What stands between ``<!-- benchmarks DEVICE TOPIC... -->`` and ``<!-- end -->`` is replaced by a table of
those topics, or with none named by a table of all topics that the page has nowhere else.
In place of a device, ``chart`` and ``recall-chart`` show pictures, which are saved beside the page,
``headlines`` the README's short table, and ``losses`` the rows in which a peer is faster.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import charts, results
from benchmarks.case import Case, all_cases
from benchmarks.cases.recall import DATA, QUERIES, RECALLS
from benchmarks.running import OURS, Row

SECTION = re.compile(r"(<!-- benchmarks ([^>]+?) -->).*?(<!-- end -->)", re.DOTALL)
PAGES = [
    Path(__file__).parents[1] / name for name in ("README.md", "docs/performance.md", "docs/benchmarks.md")
]
CHART, RECALL_CHART = "performance.svg", "recall.svg"
HEADER = (
    "Workload",
    "xpdist",
    "Fastest correct peer",
    "Ratio",
    "Target",
    "Our accuracy",
    "Its accuracy",
    "Other peers",
    "Commit",
)
# Each line's cases. Those of a GPU and of a CPU may have different names.
HEADLINES = {
    "Euclidean top-10 search": ("search/euclidean-d128",),
    "Cosine top-10 search, 768 features": ("search/cosine-d768",),
    "Tanimoto top-10 search, 2,048 bits": ("search/tanimoto",),
    "Euclidean matrix": ("matrix/euclidean-d128", "matrix/euclidean"),
    "Manhattan matrix": ("matrix/manhattan-d128", "matrix/manhattan"),
    "Gower matrix, 20 columns": ("matrix/gower",),
    "Manhattan matrix and its gradients": ("matrix/manhattan-gradient", "training/manhattan-4096"),
}


def render(folder: Path, page: Path) -> None:
    text = filled(folder, page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
    if f"]({CHART})" in text:
        charts.ratios(_panels(folder), page.with_name(CHART))
    if f"]({RECALL_CHART})" in text:
        charts.recall_curves(_recall_panels(folder), page.with_name(RECALL_CHART), QUERIES)


def filled(folder: Path, text: str) -> str:
    """The text of a page, with its sections rewritten."""
    sections = [match[2].split() for match in SECTION.finditer(text)]

    def section(match: re.Match[str]) -> str:
        device, *topics = match[2].split()
        if device == "chart":
            image = f"![The speed of xpdist against its fastest correct peer on each workload]({CHART})"
            body = image if _panels(folder) else "Not measured."
        elif device == "recall-chart":
            image = f"![Queries a second against recall on four data sets, with build times]({RECALL_CHART})"
            body = image if _recall_panels(folder) else "Not measured."
        elif device == "losses":
            body = _losses(folder)
        elif device == "headlines":
            body = _headlines(folder)
        else:
            rows = [(case.name.partition("/")[0], row) for case, row in _rows(folder, device)]
            elsewhere = {topic for other, *named in sections if other == device for topic in named}
            wanted = set(topics) or {topic for topic, _ in rows} - elsewhere
            body = _tables([row for topic, row in rows if topic in wanted])
        return f"{match[1]}\n{body}\n{match[3]}"

    return SECTION.sub(section, text)


def _rows(folder: Path, *devices: str) -> list[tuple[Case, Row]]:
    return [pair for device in devices for pair in results.recorded(folder, device, all_cases())]


def _by_machine(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(results.machine(row), []).append(row)
    return groups


def _markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def _tables(rows: list[Row]) -> str:
    tables = []
    for machine, own in _by_machine(rows).items():
        dates = " to ".join(sorted({min(row["date"] for row in own), max(row["date"] for row in own)}))
        versions = dict.fromkeys(
            f"{name} {number}" for row in own for name, number in row["versions"].items()
        )
        tables += [f"Measured on {machine}, {dates}, with {', '.join(versions)}:"]
        tables += [_markdown(HEADER, map(_cells, own))]
    return "\n\n".join(tables) or "Not measured."


def _cells(row: Row) -> list[str]:
    bound, absent = results.ratio_bound(row), results.absent_peers(row)
    # While a peer is absent, only a loss is certain.
    has_ratio = bound is not None and (bound < 1 or not absent)
    fastest, its_entry = results.correct_peers(row)[0] if has_ratio else (None, {})
    times = {
        name: f"{name} {results.duration(entry['seconds'])}"
        + (f" ({results.findings(entry)})" if entry.get("passed") is False else "")
        for name, entry in results.timed_peers(row)
    }
    others = [text for name, text in times.items() if name != fastest]
    others += [f"{name} failed" for name, entry in row["peers"].items() if "failure" in entry]
    others += [f"not run: {' and '.join(absent)}"] if absent else []
    return [
        row["title"],
        results.duration(row["ours"]["seconds"]),
        times.get(fastest, ""),
        ", ".join(filter(None, [has_ratio and f"**{results.bound_text(row)}**", results.share_text(row)])),
        results.target(row).replace("MISSED", "missed"),
        results.findings(row["ours"]),
        results.findings(its_entry),
        "; ".join(others),
        row["commit"],
    ]


def _against(row: Row) -> str:
    ratio = results.ratio(row)
    return f"{ratio:.{0 if ratio >= 10 else 1}f}x {results.correct_peers(row)[0][0]}"


def _headlines(folder: Path) -> str:
    lines = {name: line for line, names in HEADLINES.items() for name in names}
    columns: dict[str, dict[str, str]] = {}
    for case, row in _rows(folder, "cuda", "cpu"):
        if case.name in lines:
            cell = _against(row) if results.ratio(row) else "no ratio"
            columns.setdefault(results.machine(row), {})[lines[case.name]] = cell
    return _markdown(
        ["Float32, 128 features unless stated", *columns],
        ([line, *(cells.get(line, "no ratio") for cells in columns.values())] for line in HEADLINES),
    )


def _panels(folder: Path) -> dict[str, list[Row]]:
    rows = _rows(folder, "cuda", "cpu")
    return _by_machine(row for case, row in rows if case.charted and results.ratio(row))


def _recall_panels(folder: Path) -> dict[str, list[Row]]:
    rows = results.load(folder, "cpu")
    names = {title: [f"recall/{name}-{each}" for each in RECALLS] for name, (*_, title) in DATA.items()}
    return {title: [rows[name] for name in own] for title, own in names.items() if rows.keys() >= set(own)}


def _losses(folder: Path) -> str:
    """The latest row of each case in which another library is faster, worst first."""
    lines = []
    for device in "cuda", "cupy", "cpu":
        for row in {case.name: row for case, row in reversed(_rows(folder, device))}.values():
            peers = [each for each in results.correct_peers(row) if not each[0].startswith((OURS, "our "))]
            name, entry = peers[0] if peers else (None, row["ours"])
            ours, theirs = row["ours"]["seconds"], entry["seconds"]
            if ours > theirs >= results.MID_SIZED * row["ours"].get("rounds", 1):
                place = row["instruction_set"] or {"cuda": "GPU", "cupy": "GPU, CuPy"}[device]
                cells = row["title"], place, results.duration(ours), f"{name} {results.duration(theirs)}"
                lines.append((theirs / ours, cells))
    header = "Workload", "On", "xpdist", "Peer", "Ratio"
    return _markdown(header, [(*cells, f"{ratio:.2f}x") for ratio, cells in sorted(lines)])
