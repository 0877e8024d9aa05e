"""A store in a file: its live rows, their ids and groups, and the codes that make searching them fast."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from xpdist._base.arrays import Precision
from xpdist._base.capacity import ALWAYS_FITS
from xpdist._base.host_memory import free_host_memory
from xpdist._base.options import Options
from xpdist._base.spans import spans
from xpdist._engines.pairs import Cells, Filter
from xpdist._engines.stored_codes import LAYOUT
from xpdist._file.archive import Plain, Reader, Writer, damaged
from xpdist._file.rows import (
    array_rows,
    check_integers,
    check_offsets,
    described_rows,
    in_one_library,
    restored_rows,
)
from xpdist._file.values import described, is_built_in, restored
from xpdist._index.changes import taken
from xpdist._index.ledgers import Ledger, Numbers, PackedText
from xpdist._index.store import Store
from xpdist._inputs.labels import NO_CODE, HostArray
from xpdist._inputs.new_frames import FRAME_LIBRARIES
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._inputs.tables import Table
from xpdist._inputs.windows import window_rows
from xpdist._measures.base import Measure, OwnValues, Setting, adapted
from xpdist._measures.gower.measure import Gower
from xpdist._run.arguments import check_rows
from xpdist._run.call import Call
from xpdist._run.driver import Driver, Operands
from xpdist._run.search import Search, search_request
from xpdist._run.segments import Segment, by_segment

# A segment's codes are held whole while it is saved, at about a byte a value, so this bounds that memory.
MOST_VALUES = 2**30
# With fewer rows or features than these, codes are not worth compiling the kernel that makes them.
LEAST_CODED_ROWS, LEAST_CODED_FEATURES = 2**10, 8


def described_store(
    store: Store, cells: Cells | None, measure: Measure, options: Options, writer: Writer
) -> dict[str, Plain]:
    """Removed rows leave no trace, and consecutive segments of one kind become one. `cells` go by slot."""
    slots, groups = store.live_slots(), None
    if store.groups is not None:
        codes, labels = store.groups.taken(slots)
        groups = {
            "codes": writer.array("groups/codes", codes.array),
            "labels": _described_ledger(labels, "groups/labels", writer),
        }
    ids = store.ids.taken(slots) if store.removed.count else store.ids
    return {
        "ids": _described_ledger(ids, "ids", writer),
        "next_id": store.next_id,
        "groups": groups,
        "frames": store.frames,
        "segments": [
            _described_segment(store, *run, cells, measure, options, f"segments/{number}", writer)
            for number, run in enumerate(_runs(store, slots))
        ],
    }


def _described_ledger(ledger: Ledger, name: str, writer: Writer) -> Plain:
    if isinstance(values := ledger.values, range):
        return None
    if isinstance(ledger, Numbers):
        return writer.array(name, values)
    if not isinstance(values, PackedText):
        if not all(isinstance(value, str) for value in values.tolist()):
            return described(values, name, writer)
        values = PackedText.of(values.tolist())
    utf8, offsets = writer.array(f"{name}/utf8", values.utf8), writer.array(f"{name}/offsets", values.offsets)
    return {"type": "strings", "utf8": utf8, "offsets": offsets}


def _runs(store: Store, slots: HostArray) -> Iterator[tuple[Rows, HostArray]]:
    """Yields, for each segment to write, empty `Rows` that give its type, and the slots that it holds."""
    # The first kind stays even if it has no rows left, as queries are matched with it.
    kinds, counts = [store.segments[0].rows], [0]
    for segment, own in by_segment(store.segments, slots):
        if len(own) and not kinds[-1].can_join(segment.rows):
            kinds.append(segment.rows)
            counts.append(0)
        counts[-1] += len(own)
    for rows, run in zip(kinds, np.split(slots, np.cumsum(counts[:-1], dtype=np.int64)), strict=True):
        most = MOST_VALUES // max(rows.width, 1) if isinstance(rows, ArrayRows) else len(run)
        for span in spans(len(run), most):
            yield rows.window(slice(0, 0)), run[span]


def _described_segment(
    store: Store,
    empty: Rows,
    slots: HostArray,
    cells: Cells | None,
    measure: Measure,
    options: Options,
    name: str,
    writer: Writer,
) -> Plain:
    # Tables and sparse rows are joined whole in any case.
    step = len(slots) if empty.sparse or isinstance(empty, Table) else window_rows(empty)
    parts = (rows for span in spans(len(slots), step) for rows in _rows_at(store, slots[span]))
    if isinstance(measure, Gower):
        empty, parts = measure.without_ignored(empty), (measure.without_ignored(rows) for rows in parts)
    rows = described_rows(empty, len(slots), parts, f"{name}/rows", writer)

    def derived(folder: str, cells: Cells | None) -> Plain:
        arrays = _derived(rows, cells, measure, options, writer) if _may_have_codes(rows, measure) else {}
        return {key: writer.array(f"{folder}/{key}", own) for key, own in arrays.items()}

    plain = {"rows": rows, "derived": derived(name, None)}
    if cells is not None:
        assignments = writer.array(f"{name}/cells/homes", own := cells.assignments[slots])
        plain["cells"] = {"homes": assignments, "derived": derived(f"{name}/cells", Cells(own, cells.count))}
    return plain


def _rows_at(store: Store, slots: HostArray) -> Iterator[Rows]:
    for segment, own in by_segment(store.segments, slots):
        if len(own):
            span = slice(int(own[0]), int(own[-1]) + 1)
            yield (
                segment.rows.window(span) if span.stop - span.start == len(own) else taken(segment.rows, own)
            )


def _is_read_in_place(empty: Rows, measure: Measure, dtype: Precision) -> bool:
    """Whether a search reads such rows as they are, and so keeps no encoded copy of them."""
    binding = adapted(measure, Setting((empty, empty), empty.xp, empty.device, dtype, False))
    return binding.is_ready(empty) or (isinstance(binding.encode, OwnValues) and empty.is_compact)


def _may_have_codes(rows: Plain, measure: Measure) -> bool:
    if rows["type"] not in ("dense", "bfloat16") or rows["values"]["type"] != "array":
        return False
    *lead, count, width = rows["values"]["shape"]
    return not lead and count >= LEAST_CODED_ROWS and width >= LEAST_CODED_FEATURES and is_built_in(measure)


def _derived(
    plain: Plain, cells: Cells | None, measure: Measure, options: Options, writer: Writer
) -> dict[str, HostArray]:
    """What the CPU's engine derives from the written rows for the int8 prefilter, in any `cells`."""
    # The rows are read back from the file, as only there do they lie together and on the host.
    rows = array_rows(plain, writer.mapped(plain["values"]))
    segment, query = Segment(rows, keep=True), rows.window(slice(0, 1))
    if not _is_read_in_place(query, measure, options.dtype or rows.precision):
        return {}
    options = Options(
        options.dtype, options.max_memory, threads=options.threads, plan=(("prefilter", "int8"),)
    )
    call = Call(search_request("knn", False), measure, options, [query, rows])
    allow = Filter(probes=(cells.assignments[None, :1].astype(np.int64), cells) if cells else None)
    Search(Driver(call, [query], [segment]), Operands(query, [segment], allow)).nearest(1, False)
    return (cells or segment).exported()


def restored_store(plain: Plain, measure: Measure, dtype: Precision, reader: Reader, device: Any) -> Store:
    parts = in_one_library([restored_rows(each["rows"], reader) for each in plain["segments"]], device)
    segments = [_restored_segment(*each, reader) for each in zip(parts, plain["segments"], strict=True)]
    first, count = segments[0].rows, sum(segment.rows.count for segment in segments)
    for segment in segments:
        check_rows(measure, rows := segment.rows)
        if rows.shape[:-2] != first.shape[:-2] or not (isinstance(rows, Table) or rows.width == first.width):
            raise damaged(f"it has rows of both shape {first.shape} and shape {rows.shape}")
    tables = (number for number, segment in enumerate(segments) if isinstance(segment.rows, Table))
    fixed = next(tables, len(segments)) if reader.mmap and count else 0
    _limit_encoded_copies(segments[:fixed], measure, dtype)
    ids, next_id = _restored_ledger(plain["ids"], reader), plain["next_id"]
    if type(next_id) is not int or next_id < count:
        raise damaged(f"its next id is {next_id!r:.80}")
    if isinstance(ids, np.ndarray):
        check_integers(ids, count, 0, next_id - 1, "its ids")
    elif ids is not None and len(ids) != count:
        raise damaged(f"it has {len(ids)} ids for {count} rows")
    codes = labels = None
    if (groups := plain["groups"]) is not None:
        codes, labels = reader.array(groups["codes"], "view"), _restored_ledger(groups["labels"], reader)
        check_integers(codes, count, NO_CODE, len(labels) - 1, "the codes of its groups")
    frames = plain["frames"] if plain["frames"] in FRAME_LIBRARIES else None
    return Store.of(
        segments, fixed=fixed, ids=ids, next_id=next_id, codes=codes, labels=labels, frames=frames
    )


def _limit_encoded_copies(mapped: list[Segment], measure: Measure, dtype: Precision) -> None:
    """If encoded copies of mapped rows might fill the memory, each search encodes them a block at a time."""
    copied = [each for each in mapped if not _is_read_in_place(each.rows.window(slice(0, 0)), measure, dtype)]
    if (size := sum(each.rows.count * each.rows.row_bytes for each in copied)) > ALWAYS_FITS:
        for segment in copied if 2 * size > free_host_memory() else ():
            segment.keep = False


def _restored_segment(rows: Rows, plain: Plain, reader: Reader) -> Segment:
    segment = Segment(rows, keep=True)
    segment.adopt(restored_codes(plain["derived"], reader))
    return segment


def restored_codes(derived: Plain, reader: Reader) -> dict[str, HostArray]:
    """The arrays of the one layout of codes that this release reads. Those of any other are left out."""
    return {key: reader.array(each, "bulk") for key, each in derived.items() if key.startswith(f"{LAYOUT}.")}


def _restored_ledger(plain: Plain, reader: Reader) -> Any:
    if plain is None or plain["type"] not in ("array", "strings"):
        return restored(plain, reader)
    if plain["type"] == "array":
        return reader.array(plain, "view")
    utf8, offsets = reader.array(plain["utf8"], "view"), reader.array(plain["offsets"], "view")
    check_offsets(offsets, utf8.nbytes, "its strings")
    return PackedText(utf8, offsets)
