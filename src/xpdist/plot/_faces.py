"""Chernoff's faces."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from xpdist._base.hosting import hosted
from xpdist._inputs.labels import HostArray
from xpdist._inputs.new_frames import Style
from xpdist.plot._canvas import Axes, axes_or_new, module
from xpdist.plot._tables import heights_of
from xpdist.plot._variables import read_table, row_names

_MOST_FACES = 100
# The features, of which the most noticeable come first, each with its least and greatest size.
_FEATURES = {
    "face width": (0.62, 1.0),
    "smile": (-0.16, 0.16),
    "eye size": (0.06, 0.17),
    "face height": (0.72, 1.08),
    "brow slant": (-0.08, 0.08),
    "nose length": (0.1, 0.4),
    "mouth width": (0.13, 0.38),
    "eye spacing": (0.19, 0.34),
    "ear size": (0.05, 0.18),
    "nose width": (0.03, 0.16),
}
_CELL = 2.7
_CIRCLE, _ACROSS = np.exp(np.linspace(0, 2j * np.pi, 41)), np.linspace(-1, 1, 15)


@hosted()
def faces(x: Any, *, labels: Any = None, by: Any = None, ax: Axes | None = None) -> Axes:
    """A face for each of up to 100 rows, with a feature for each of up to 10 columns.

    A feature grows from its column's least value to the greatest, and is dotted where the value is missing.
    Earlier columns get the more noticeable features. `labels` are written under the faces, and `by` colours
    them; each is a value for each row, or the name of a further column. The default labels are a pandas
    frame's index.
    """
    variables, groups = read_table(x, by, most=len(_FEATURES), besides=labels)
    if (count := len(groups.codes)) > _MOST_FACES:
        raise ValueError(
            f"x has {count:,} rows, but at most {_MOST_FACES} faces can be read; use xd.prepare.sample"
        )
    if labels is None and (index := Style.of(x).labels) is not None and index.nlevels == 1:
        labels = index
    names, shares, key = row_names(labels, count, x), np.full((count, len(_FEATURES)), 0.5), []
    for place, (feature, own) in enumerate(zip(_FEATURES, variables, strict=False)):
        shares[:, place], marks = heights_of(own)
        ends = " to ".join(dict.fromkeys(text for _, text in marks[:1] + marks[-1:]))
        key.append(f"{feature}: {own.name} ({ends or 'no values'})")
    across = max(math.ceil(math.sqrt(1.5 * count)), 1)
    down = max(math.ceil(count / across), 1)
    ax = axes_or_new(ax, (max(1.05 * across + 1.5, 6.4), 1.05 * down + 0.3 + 0.1 * len(key)))
    low, high = np.array(list(_FEATURES.values())).T
    for row, own_shares in enumerate(shares):
        centre = _CELL * complex(row % across, -(row // across))
        missing = {feature for feature, share in zip(_FEATURES, own_shares, strict=True) if share != share}
        colour = 0.6 + 0.4 * groups.colours[groups.codes[row]] if groups.labels else "#f3f3f3"
        for line, fill, features in _strokes(low + (high - low) * np.nan_to_num(own_shares, nan=0.5), colour):
            style = {"closed": False, "fc": fill, "ec": "black", "ls": ":" if missing & features else "-"}
            corners = np.c_[(line + centre).real, (line + centre).imag]
            ax.add_artist(module("matplotlib.patches").Polygon(corners, in_layout=False, **style))
        ax.text(centre.real, centre.imag - 1.15, names[row], ha="center", va="top", fontsize="small")
    ax.set(xlim=(-_CELL / 2, _CELL * (across - 0.5)), ylim=(_CELL * (0.4 - down), _CELL / 2), aspect="equal")
    ax.set(xticks=[], yticks=[], frame_on=False)
    ax.set_xlabel("\n".join(";   ".join(key[at : at + 2]) for at in range(0, len(key), 2)), fontsize="small")
    groups._replace(colours=0.6 + 0.4 * groups.colours).legend(ax)
    return ax


def _strokes(sizes: HostArray, skin: Any) -> Iterator[tuple[HostArray, Any, set[str]]]:
    """Each line of a face as complex numbers, with its fill and the features that it shows."""
    width, smile, eye, height, slant, nose, mouth, spacing, ear, nostril = sizes
    for side in (-1, 1):
        yield side * width + ear * _CIRCLE, skin, {"ear size"}
    yield width * _CIRCLE.real + 1j * height * _CIRCLE.imag, skin, {"face width", "face height"}
    for side in (-1, 1):
        middle = side * spacing + 0.2j
        yield middle + eye * _CIRCLE, "white", {"eye size", "eye spacing"}
        yield middle + 0.02 * _CIRCLE, "black", set()
        yield middle + 0.27j + _ACROSS * (side * 0.12 + 1j * slant), "none", {"brow slant"}
    tip = 1j * (0.12 - nose)
    yield np.array([0.12j, tip - nostril, tip + nostril, 0.12j]), "none", {"nose length", "nose width"}
    yield mouth * _ACROSS + 1j * (smile * (_ACROSS**2 - 0.5) - 0.45), "none", {"smile", "mouth width"}
