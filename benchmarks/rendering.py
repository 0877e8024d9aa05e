"""Writing the results into a Markdown page.

What stands between ``<!-- benchmarks DEVICE TOPIC... -->`` and ``<!-- end -->`` is replaced by a table of
those topics, or with none named by a table of all topics that the page has nowhere else. The section
``<!-- benchmarks chart -->`` shows the chart, which is saved beside the page, and
``<!-- benchmarks headlines -->`` the short table of the README.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import results
from benchmarks.case import Case, all_cases
from benchmarks.running import Row

SECTION = re.compile(r"(<!-- benchmarks ([^>]+?) -->).*?(<!-- end -->)", re.DOTALL)
PAGES = [Path(__file__).parents[1] / name for name in ("README.md", "docs/performance.md")]
CHART = "performance.svg"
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
        _draw(_panels(folder), page.with_name(CHART))


def filled(folder: Path, text: str) -> str:
    """The text of a page, with its sections rewritten."""
    sections = [match[2].split() for match in SECTION.finditer(text)]

    def section(match: re.Match[str]) -> str:
        device, *topics = match[2].split()
        if device == "chart":
            image = f"![The speed of xpdist against its fastest correct peer on each workload]({CHART})"
            body = image if _panels(folder) else "Not measured."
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


def _draw(machines: dict[str, list[Row]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    panels = list(machines.values())
    heights = [len(rows) + 1 for rows in panels]
    figure = Figure(figsize=(10, 0.3 * sum(heights) + 0.9), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    ratios = [[results.ratio(row) for row in rows] for rows in panels]
    for axes, rows, own in zip(grid, panels, ratios, strict=True):
        bars = axes.barh(
            [row["title"] for row in rows], [ratio - 1 for ratio in own], left=1, color="#3b6ea5"
        )
        labels = [f"{results.times(results.ratio(row))} {results.correct_peers(row)[0][0]}" for row in rows]
        axes.bar_label(bars, labels, padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(results.machine(rows[0]), loc="left")
        axes.set_xscale("log")
        axes.set_xlim(min(1, min(map(min, ratios)) ** 3) * 0.8, max(1, *map(max, ratios)) * 8)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    grid[-1].set_xlabel("Speed against the fastest correct peer")
    # The same results then give the same file.
    with rc_context({"svg.hashsalt": "xpdist", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
