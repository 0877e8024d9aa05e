"""Matrices and pairs whose rows go to the engine whole, ready to be repeated. Each function is a `Build`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from xpdist._base.arrays import Array
from xpdist._run.call import Run
from xpdist._run.keys import Shape
from xpdist._run.recent import Replay


def repeated_matrix(run: Run, shapes: Sequence[Shape], _: object) -> Replay | None:
    xp, first, second = run.job.xp, shapes[0], shapes[-1]
    if len(first) == len(second) == 2:
        return run.engine.repeated_matrix(run.job, len(shapes) == 1)
    matrices, lead = run.engine.repeated_batches(run.job), np.broadcast_shapes(first[:-2], second[:-2])
    if len(first) == len(second) == 3:
        return matrices

    def batches(rows: Array) -> Array:
        return None if rows is None else run.with_batches(rows, lead)

    return lambda x, y: xp.reshape(matrices(batches(x), batches(y)), (*lead, first[-2], second[-2]))


def repeated_condensed(run: Run, shapes: Sequence[Shape], _: object) -> Replay | None:
    lead = shapes[0][:-2]
    if shapes[0][-2] < 2 or len(lead) > 1:
        return None
    return (lambda x, _: run.engine.condensed(run.job, x)) if lead else run.engine.repeated_condensed(run.job)


def repeated_pairs(run: Run, shapes: Sequence[Shape], _: object) -> Replay | None:
    if shapes[0] != shapes[1]:
        return None
    pairs, shape = run.engine.repeated_pairs(run.job), tuple(shapes[0][:-1])
    if len(shape) == 1:
        return pairs
    return lambda x, y: pairs(x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1])).reshape(shape)


def paired_rows(shapes: Sequence[Shape]) -> int:
    return math.prod(shapes[0][:-1])
