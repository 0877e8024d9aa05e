"""A calibration in a file. The cells of each segment are saved with that segment."""

from __future__ import annotations

import numpy as np

from xpdist._engines.pairs import Cells
from xpdist._engines.stored_codes import StoredCodes
from xpdist._file.archive import Plain, Reader, Writer, damaged
from xpdist._file.rows import check_integers, described_rows, restored_rows
from xpdist._index.calibration import Calibration
from xpdist._index.saving import restored_codes
from xpdist._index.store import Store
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table
from xpdist._measures.base import Measure
from xpdist._partition.calibration import Evidence
from xpdist._partition.partition import Partition
from xpdist._partition.probes import Probing
from xpdist._partition.survey import Survey
from xpdist._run.arguments import check_rows
from xpdist._run.placement import brought_to

# A survey's numbers are scores of `scores_of`, so any change to that needs a new name here.
SURVEY = "survey.v1"


def cells_by_slot(calibration: Calibration | None, store: Store) -> Cells | None:
    if calibration is None or calibration.survey is None:
        return None
    partition = calibration.survey.probing.partition
    return Cells(
        np.concatenate([partition.known[each].assignments for each in store.segments]), partition.count
    )


def described_calibration(calibration: Calibration, store: Store, writer: Writer) -> Plain:
    def of_rows(rows: Rows, name: str) -> Plain:
        return described_rows(rows.window(slice(0, 0)), rows.count, [rows], f"calibration/{name}", writer)

    plain = {"sample": of_rows(calibration.sample, "sample"), "k": calibration.k}
    if (survey := calibration.survey) is None:
        return plain
    (partition, floors, shares), (counts, needs, _) = survey.probing, survey.evidence
    arrays = {"floors": floors, "shares": shares, "counts": counts, "needs": needs}
    arrays["neighbours"] = survey.neighbours - store.removed.before(survey.neighbours)
    saved = {name: writer.array(f"calibration/{name}", array) for name, array in arrays.items()}
    return plain | {SURVEY: saved | {"centres": of_rows(partition.centres.rows, "centres")}}


def restored_calibration(contents: Plain, store: Store, measure: Measure, reader: Reader) -> Calibration:
    def like_corpus(plain: Plain) -> Rows:
        check_rows(measure, rows := restored_rows(plain, reader))
        if not rows.count or not (isinstance(rows, Table) or rows.width == first.width):
            raise damaged(f"its calibration has rows of shape {rows.shape}, and its corpus {first.shape}")
        return brought_to(first, rows)[0]

    plain, first = contents["calibration"], store.segments[0].rows
    sample, k = like_corpus(plain["sample"]), plain["k"]
    if type(k) is not int or k < 1:
        raise damaged(f"it was calibrated for k={k!r:.80}")
    if (saved := plain.get(SURVEY)) is None:
        return Calibration(sample, k)
    partition = Partition(like_corpus(saved["centres"]))
    floors, shares, counts, needs, neighbours = (
        reader.array(saved[name]) for name in ("floors", "shares", "counts", "needs", "neighbours")
    )
    check_integers(counts, len(counts), 0, k + 1, "the counts of its survey")
    check_integers(neighbours, int(counts.sum()), 0, store.size - 1, "the neighbours of its survey")
    if (needs.shape, shares.shape) != (neighbours.shape, (floors.size + 1,)) or floors.size > partition.count:
        raise damaged("the arrays of its survey differ in size")
    for segment, own in zip(store.segments, contents["segments"], strict=True):
        rows, assignments = segment.rows, reader.array(own["cells"]["homes"], "view")
        check_integers(assignments, rows.count, 0, partition.count - 1, "the cells of its rows")
        codes = restored_codes(own["cells"]["derived"], reader)
        partition.known[segment] = Cells(
            assignments, partition.count, StoredCodes.among(codes, rows.count, rows.width)
        )
    survey = Survey(
        Probing(partition, floors, shares), Evidence(counts, needs), k, neighbours, store.segments
    )
    return Calibration(sample, k, survey)
