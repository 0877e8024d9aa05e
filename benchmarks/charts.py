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
        axes.barh([row["title"] for row in rows], [ratio - 1 for ratio in own], left=1, color=BLUE)
        labels = [f"{results.times(results.ratio(row))} {results.correct_peers(row)[0][0]}" for row in rows]
        for place, (ratio, label) in enumerate(zip(own, labels, strict=True)):
            axes.annotate(label, (max(ratio, 1), place), (3, 0), textcoords="offset points", va="center")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(results.machine(rows[0]), loc="left")
        axes.set_xscale("log")
        axes.set_xlim(min(1, min(map(min, factors)) ** 3) * 0.8, max(1, *map(max, factors)) * 12)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    grid[-1].set_xlabel("Speed against the fastest correct peer")
    _saved(figure, path)


def recall_curves(data_sets: dict[str, list[Row]], path: Path, queries: int) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(10, 3.6 * -(-len(data_sets) // 2)), layout="constrained")
    grid = figure.subplots(-(-len(data_sets) // 2), 2, squeeze=False).flat
    for axes, (title, rows) in zip(grid, data_sets.items(), strict=False):
        for number, name in enumerate([OURS, *rows[0]["peers"]]):
            entries = [row["ours"] if name == OURS else row["peers"][name] for row in rows]
            if points := [
                (each["right"], queries / each["seconds"]) for each in entries if "seconds" in each
            ]:
                label = f"{name}, {results.duration(max(each.get('build_seconds', 0) for each in entries))}"
                style = {"color": BLUE, "linewidth": 2.5} if name == OURS else {"color": f"C{number}"}
                axes.plot(*zip(*points, strict=True), marker="os^vDP"[number % 6], label=label, **style)
        axes.set(title=title, yscale="log", xlabel="Measured recall", ylabel="Queries a second")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_minor_formatter("")
        axes.legend(title="Built in", fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
        axes.spines[["top", "right"]].set_visible(False)
    _saved(figure, path)
