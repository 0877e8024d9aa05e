"""The pictures of the performance page. Each takes the rows of each panel, by the panel's title."""

from __future__ import annotations

from pathlib import Path

from benchmarks import results
from benchmarks.running import OURS, Row

BLUE = "#3b6ea5"


def _saved(figure, path: Path) -> None:
    from matplotlib import rc_context

    # The same results then give the same file.
    with rc_context({"svg.hashsalt": "xpdist", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def ratios(machines: dict[str, list[Row]], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = list(machines.values())
    heights = [len(rows) + 1 for rows in panels]
    figure = Figure(figsize=(10, 0.3 * sum(heights) + 0.9), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    factors = [[results.ratio(row) for row in rows] for rows in panels]
    for axes, rows, own in zip(grid, panels, factors, strict=True):
        bars = axes.barh([row["title"] for row in rows], [ratio - 1 for ratio in own], left=1, color=BLUE)
        labels = [f"{results.times(results.ratio(row))} {results.correct_peers(row)[0][0]}" for row in rows]
        axes.bar_label(bars, labels, padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(results.machine(rows[0]), loc="left")
        axes.set_xscale("log")
        axes.set_xlim(min(1, min(map(min, factors)) ** 3) * 0.8, max(1, *map(max, factors)) * 8)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    grid[-1].set_xlabel("Speed against the fastest correct peer")
    _saved(figure, path)


def recall_curves(data_sets: dict[str, list[Row]], path: Path, queries: int) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6 * -(-len(data_sets) // 2)), layout="constrained")
    grid = figure.subplots(-(-len(data_sets) // 2), 2, squeeze=False).flat
    for axes, (title, rows) in zip(grid, data_sets.items(), strict=False):
        for number, name in enumerate([OURS, *rows[0]["peers"]]):
            entries = [row["ours"] if name == OURS else row["peers"][name] for row in rows]
            if points := [
                (each["right"], queries / each["seconds"]) for each in entries if "seconds" in each
            ]:
                label = f"{name}, {results.duration(entries[0]['build_seconds'])}"
                style = {"color": BLUE, "linewidth": 2.5} if name == OURS else {"color": f"C{number}"}
                axes.plot(*zip(*points, strict=True), marker="os^vDP"[number % 6], label=label, **style)
        axes.set(title=title, yscale="log", xlabel="Measured recall", ylabel="Queries a second")
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.legend(title="Built in", fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
        axes.spines[["top", "right"]].set_visible(False)
    _saved(figure, path)
