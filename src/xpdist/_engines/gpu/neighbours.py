"""From a screen's keys to the k nearest rows of each query."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from xpdist._base.arrays import Array
from xpdist._engines.gpu import methods, pieces
from xpdist._engines.gpu.candidates import Candidates, Screened, claimed
from xpdist._engines.gpu.ordering import LONGEST_CLAIM, in_order, least, least_in_order
from xpdist._engines.gpu.screens import Screen
from xpdist._engines.gpu.work import Work

# The direct fold rounds otherwise than `pairs`, so groups that all but tie with the k-th are rescored too.
SPARE_GROUPS = 2


def query_bytes(screen: Screen, k: int) -> int:
    """The scratch for a query besides its keys and candidates."""
    return (k + SPARE_GROUPS) * (64 + (0 if screen.bounds_only else 20 * screen.group))


def from_values(screened: Screened, k: int, out: tuple[Array, Array]) -> None:
    """The k best rows lie in the k groups that come first by best value, then by index."""
    screen, work = screened.screen, screened.screen.work
    if screen.exact and screen.group == 1:
        least_in_order(work, screened.keys, None, k, out)
        return
    groups = min(k + (0 if screen.exact else SPARE_GROUPS), screened.keys.shape[1])
    best = least(work, screened.keys, None, groups)
    least_in_order(work, *screened.rescored(best.indices, screen.group), k, out)


def winners_of(screened: Screened, k: int) -> Array:
    """The exact keys of k rows with the best bounds. No neighbour is worse than the worst of these."""
    screen = screened.screen
    return screened.rescored(least(screen.work, screened.keys, None, k, screen.group).indices, 1)[0]


def room_to_claim(work: Work, queries: int, k: int) -> int:
    """Places for the candidates of all but hard rows, or 0 if there cannot be that many."""
    # They are sorted in one pass, which takes no copies.
    most = 3 * pieces.candidate_room(work)
    if 8 * k > LONGEST_CLAIM or 3 * queries * k > most:
        return 0
    return min(queries * LONGEST_CLAIM, queries * (6 * k + 64) + 2**17, most)


def from_claims(screened: Screened, winners: Array, out: tuple[Array, Array], used: Array, room: int) -> None:
    """Queues all that follows bounds, without waiting. It has filled `out` unless `used` ends over `room`."""
    work, k = screened.screen.work, winners.shape[1]
    most = min(_most_candidates(screened, k), LONGEST_CLAIM)
    in_order(work, claimed(screened, winners, 0.0, used, most, room), out, k)


def from_bounds(screened: Screened, k: int, out: tuple[Array, Array]) -> np.ndarray[Any, Any]:
    """Fills `out`, except for the queries that it returns, which have too many candidates."""
    work, winners = screened.screen.work, winners_of(screened, k)
    if room := room_to_claim(work, winners.shape[0], k):
        from_claims(screened, winners, out, used := work.empty((1,), "int64"), room)
        if used.item() <= room:
            return np.empty(0, np.int64)
    if screened.queries.allow.is_active:
        out[0][...], out[1][...] = math.nan, -1
    candidates, room = Candidates(screened, winners), pieces.candidate_room(work)
    del winners
    unsettled = np.flatnonzero(candidates.counts > min(_most_candidates(screened, k), room))
    candidates.counts[unsettled] = 0
    for some in candidates.spans(room):
        lists = candidates.exact(some)
        if lists is not None:
            in_order(work, lists, out, k)
        del lists
    return unsettled


def _most_candidates(screened: Screened, k: int) -> int:
    return methods.most_candidates(screened.screen.work, screened.rows.shape[1]) + 4 * k
