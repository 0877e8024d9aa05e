"""`save` and `load`: an index, a measure or a fitted transform in one file that holds no code."""

from __future__ import annotations

import os
from functools import partial
from typing import Any, NamedTuple

from xpdist._base.arrays import ITEM_BYTES, on_device_of, untraced
from xpdist._base.devices import device_name, find_device
from xpdist._base.options import current_options, flag
from xpdist._base.pickling import tag_of
from xpdist._file.archive import (
    Check,
    Plain,
    Reader,
    UnreadableError,
    Writer,
    damaged,
    faults_named,
    too_new,
    write,
)
from xpdist._file.values import TRANSFORMS, described, is_built_in, on_host, restored
from xpdist._index.index import Index
from xpdist._index.saved_calibration import cells_by_slot, described_calibration, restored_calibration
from xpdist._index.saving import described_store, restored_store
from xpdist._inputs.rows import BitRows
from xpdist._measures.base import Measure


class Origin(NamedTuple):
    """What a loaded index remembers of its file."""

    path: str
    unverified: list[Check]
    """The mapped entries whose checksums have not been verified yet."""

    def verify(self) -> None:
        with faults_named(self.path):
            for check in tuple(self.unverified):
                check.verify()
        self.unverified.clear()


@untraced
def save(thing: Any, path: str | os.PathLike[str]) -> None:
    """Writes an `Index`, a measure or a fitted transform of `prepare` to one file, which `load` opens.

    The file appears whole or not at all. An earlier one of that name survives any failure, and an index that
    has it mapped goes on working. Other threads may search and change the index meanwhile: the file has it
    as it was at the start. Of the options of an index, only `dtype` is saved, as the others suit one machine.

    Examples
    --------
    >>> xd.save(xd.prepare.minmax.fit([[0], [10]]), "scale.xpd")
    >>> xd.load("scale.xpd")([[5]])
    array([[0.5]])
    """
    if isinstance(thing, Index):
        with on_device_of(thing._storage):
            return _save_index(thing, _file_name(path))
    if isinstance(thing, Measure) and not is_built_in(thing):
        raise TypeError(
            "thing is a custom measure, which is code, and a file holds none; keep it in your program. An "
            "Index that uses it can be saved, and opened with xd.load(path, metric=...)."
        )
    if not is_built_in(thing) and tag_of(type(thing)) not in TRANSFORMS:
        raise TypeError(
            "thing must be an Index, a measure or a fitted transform, such as xd.prepare.zscore.fit(x), "
            f"not {type(thing).__name__}; the thing comes first, and then the path"
        )
    return write(
        _file_name(path), partial(described, thing, "measure" if is_built_in(thing) else "transform")
    )


def _file_name(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be the name of a file, not {type(path).__name__}")
    return os.fsdecode(path)


def _save_index(index: Index, path: str) -> None:
    if (origin := index._origin) is not None:
        # Otherwise damage to a mapped file would pass into the new one, under checksums that match it.
        origin.verify()
    (state, calibration), options = index._calibrated_state(), current_options(index._options)
    calibration = calibration and calibration.for_saving(state.store, partial(index._start_survey, state))
    measure = on_host(state.measure) if is_built_in(state.measure) else state.measure
    first = state.store.segments[0].rows

    def describe(writer: Writer) -> Plain:
        return {
            "type": "index",
            "measure": described(measure, "measure", writer) if is_built_in(measure) else None,
            "learns": index._learns,
            "dtype": options.dtype,
            "fps_type": first.bits.fps_type if isinstance(first, BitRows) else None,
            **described_store(state.store, cells_by_slot(calibration, state.store), measure, options, writer),
            **(
                {"calibration": described_calibration(calibration, state.store, writer)}
                if calibration
                else {}
            ),
        }

    write(path, describe)


@untraced
def load(
    path: str | os.PathLike[str], *, mmap: bool = False, device: Any = None, metric: Measure | None = None
) -> Any:
    """The index, measure or transform in a file from `save`. No code in the file is run, as it holds none.

    A file that is truncated, altered or from a newer release raises ValueError. A loaded index takes queries
    and added rows from any library, and answers in that of the queries.

    Parameters
    ----------
    mmap
        Whether the rows of an index stay in the file. It is then ready at once, can be larger than memory,
        and shares its pages between processes. All is verified but the checksums of large arrays of values.
        The index never writes to the file, and no other program may, though it may be replaced or deleted.
    device
        Where an index searches, as the option of `Index`: ``"cpu"``, ``"cuda"``, ``"cuda:N"`` or ``"auto"``.
        With a `torch.device` its rows become tensors there, as gradients and `torch.compile` need.
    metric
        The custom measure with which an index was built.

    Examples
    --------
    >>> xd.Index([[5], [1]]).save("rows.xpd")
    >>> xd.load("rows.xpd", mmap=True).knn([[0]], k=1).indices
    array([[1]])
    """
    path, mmap = _file_name(path), flag("mmap", mmap)
    if device is not None:
        find_device(device_name(device))
    if metric is not None and not (isinstance(metric, Measure) and metric.fitted):
        raise TypeError(f"metric must be a fitted measure, such as xd.custom() gives, not {metric!r:.80}")
    with open(path, "rb") as stream, faults_named(path):
        reader = Reader(stream, mmap=mmap)
        contents = reader.contents
        if (kind := contents["type"]) not in ("index", "measure", *TRANSFORMS):
            raise too_new(f"it holds a {kind!r:.80}")
        needs_metric = kind == "index" and contents["measure"] is None
        if needs_metric and metric is None:
            raise UnreadableError("is an index of a custom measure, which no file holds; pass it as metric=")
        if metric is not None and not needs_metric:
            raise UnreadableError("is not an index of a custom measure; leave metric= out")
        if kind != "index":
            return restored(contents, reader)
        index = _restored_index(contents, reader, metric or restored(contents["measure"], reader), device)
        index._origin, index._takes_any_library = Origin(path, reader.unverified), True
        return index


def _restored_index(contents: Plain, reader: Reader, measure: Measure, device: Any) -> Index:
    if (dtype := contents["dtype"]) not in ITEM_BYTES or not isinstance(contents["fps_type"], str | None):
        raise damaged(
            f"its dtype is {dtype!r:.80}, and its type of fingerprints {contents['fps_type']!r:.80}"
        )
    store = restored_store(contents, measure, dtype, reader, device)
    for segment in store.segments:
        if isinstance(segment.rows, BitRows):
            segment.rows.bits.fps_type = contents["fps_type"]
    options = {"dtype": dtype} | ({} if device is None else {"device": str(device)})
    index = Index._of(measure, options, store, learns=contents["learns"] is True)
    if "calibration" in contents:
        index._calibration = restored_calibration(contents, store, measure, reader)
    return index
