"""Reading the ids and the labels of groups that an index is given."""

from __future__ import annotations

import datetime as dt
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from xpdist._base.arrays import is_array, to_numpy
from xpdist._index.ledgers import objects
from xpdist._inputs.columns import listed
from xpdist._inputs.frames import column_as_frame, read_frame
from xpdist._inputs.labels import NO_CODE, HostArray, exact_labels, factorize
from xpdist._inputs.plain import plain_array, stacked
from xpdist._inputs.tables import as_table

GREATEST_ID = 2**63 - 1
_TIMES, _ZONED = (dt.date, dt.timedelta, np.datetime64, np.timedelta64), "dates with a time zone"


def _on_host(given: Any, name: str) -> HostArray:
    """An array of any shape, in which no number has become a string and no integer has been rounded."""
    if is_array(given):
        return to_numpy(plain_array(given, name))
    if (joined := stacked(given, name)) is not None:
        return to_numpy(joined)
    if isinstance(given, range):
        return np.arange(given.start, given.stop, given.step)
    return np.array(given, object) if isinstance(given, list | tuple | str) else exact_labels(given)


def id_array(given: Any, name: str, *, padded: bool = False) -> HostArray:
    """int64, or strings as objects, in the shape given. If `padded`, None may stand among strings."""
    # One plain id, or a list of them, needs none of the checks below, which take longer than a removal does.
    types = set(map(type, given)) if type(given) is list else {type(given)}
    if types == {str}:
        return np.array(given, object)
    if types == {int} and (ids := np.array(given)).dtype == np.int64:
        return ids
    if isinstance(given, Set | Mapping | Iterator):
        given = list(given)
    ids = _on_host(given, name)
    if ids.dtype.kind == "i" or not ids.size:
        return ids.astype(np.int64, copy=False)
    if ids.dtype.kind == "u" and ids.max() <= GREATEST_ID:
        return ids.astype(np.int64)
    values = ids.ravel().tolist()
    kinds = set(map(type, values)) - ({type(None)} if padded else set())
    if all(issubclass(kind, str) for kind in kinds):
        # A subclass such as NumPy's string is stored as the plain string that it equals.
        plain = values if kinds <= {str} else [each and str.__str__(each) for each in values]
        return objects(plain).reshape(ids.shape)
    is_whole = ids.dtype.kind in "Ou" and None not in values
    if not is_whole or not all(issubclass(kind, int | np.integer) and kind is not bool for kind in kinds):
        found = " and ".join(sorted(kind.__name__ for kind in kinds)) if ids.dtype == object else ids.dtype
        way_out = "to choose rows by booleans, use index.ids[flags]" if found == "bool" else "convert them"
        raise TypeError(f"{name} must be all strings or all integers, not {found}; {way_out}")
    if abs(widest := max(map(int, values), key=abs)) > GREATEST_ID:
        raise ValueError(f"{name} holds {widest}, but an integer id is from 0 to 2**63 - 1; use strings")
    return np.array(values, np.int64).reshape(ids.shape)


def id_list(given: Any, name: str) -> HostArray:
    """One id, or any collection of them, as a 1-D array."""
    ids = id_array(given, name)
    if ids.ndim > 1:
        raise ValueError(f"{name} must be one id or a list of ids, not shape {ids.shape}; flatten it")
    return ids.reshape(-1)


def new_ids(given: Any, count: int) -> HostArray:
    """The ids of `count` arriving rows."""
    if isinstance(given, (set, frozenset)):
        raise TypeError("ids must follow the order of the rows, which a set does not; pass a list")
    ids = id_list(given, "ids")
    if len(ids) != count:
        raise ValueError(f"ids must hold one id for each of {count} rows, not {len(ids)}")
    if count and ids.dtype != object and (least := ids.item(ids.argmin())) < 0:
        raise ValueError(f"ids holds {least}, but integer ids start at 0, as -1 marks padding; use strings")
    if count > 1 and _has_repeats(ids):
        ((repeated, times),) = Counter(ids.tolist()).most_common(1)
        raise ValueError(f"ids holds {repeated!r} {times} times; give each row an id of its own")
    return ids


def _has_repeats(ids: HostArray) -> bool:
    if ids.dtype == object:
        return len(set(ids.tolist())) < len(ids)
    ascending = np.sort(ids)
    return bool((ascending[1:] == ascending[:-1]).any())


def read_labels(given: Any, name: str) -> tuple[HostArray, HostArray]:
    """Codes in the shape given, with -1 for a missing label, and the distinct labels as Python values."""
    if type(label := given[0] if type(given) is list and len(given) == 1 else given) in (str, int):
        return np.zeros(() if label is given else 1, np.int64), objects([label])
    labels = _on_host(given, name)
    try:
        codes, distinct = factorize(labels.ravel())
    except TypeError:
        raise TypeError(f"{name} must hold one label for each row, not a list, set or record") from None
    # NumPy drops the time zone of a Polars or Arrow column.
    frame = column_as_frame(given) if labels.dtype.kind == "M" else None
    is_zoned = frame is not None and as_table(read_frame(frame, name)).columns()[0].content == _ZONED
    plain = [_plain(each, is_zoned) for each in distinct]
    if bool in map(type, plain):
        raise TypeError(
            f"{name} holds booleans, which cannot be the labels of an Index, as groups=False means all rows; "
            "use strings or integers"
        )
    own, distinct = factorize(objects(plain))
    return np.append(own, NO_CODE)[codes].reshape(labels.shape), distinct


def _plain(label: Any, is_zoned: bool) -> Any:
    """One Python value for all spellings of a label. Python has none for nanoseconds, which stay NumPy's."""
    if not isinstance(label, _TIMES):
        return label.item() if isinstance(label, np.generic) else label
    column = listed("", [label])
    if np.datetime_data((time := column.pool[0]).dtype)[0] == "ns":
        return time
    return time.item().replace(tzinfo=dt.UTC) if is_zoned or column.content == _ZONED else time.item()
