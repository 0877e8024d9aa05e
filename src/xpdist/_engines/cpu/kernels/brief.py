"""A whole small search in one call, for when setting up a scan would take longer than the pairs do."""

from __future__ import annotations

from xpdist._engines.cpu.jit.builder import Builder
from xpdist._engines.cpu.jit.native import Kernel, cached
from xpdist._engines.cpu.jit.values import I64, Variable
from xpdist._engines.cpu.kernels.candidates import SHORT_LIST, insert_in_order, write_list
from xpdist._engines.cpu.kernels.ordering import ENTRY, entry_of, value_in
from xpdist._engines.cpu.kernels.program import Program
from xpdist._engines.cpu.kernels.rows import score_kernel

BRIEF_FIELDS = 9
SCORED_AT_ONCE = 256


@cached
def brief_search_kernel(program: Program) -> Kernel:
    """Takes the address of these integers, which the program's parameters follow.

    They are x, y, the values and indices to fill, n, m, d, a k up to `SHORT_LIST`, and the diagonal.
    """
    builder, real = Builder(program.machine, "brief_search"), program.real
    call = builder.pointer(I64)
    kinds = program.stored, program.stored, real, I64
    x, y, values, indices = (builder.at(call[field], kind) for field, kind in enumerate(kinds))
    n, m, d, k, diagonal = (call[field] for field in range(4, BRIEF_FIELDS))
    scores, entries = builder.stack(real, SCORED_AT_ONCE), builder.stack(ENTRY, SHORT_LIST + 1)
    with builder.loop(0, n) as query:
        found, limit = builder.variable(0), Variable(builder.constant(float("nan"), real))
        with builder.loop(0, m, SCORED_AT_ONCE) as left:
            count = (m - left).at_most(SCORED_AT_ONCE)
            pairs = x + query * d, 0, None, y + left * d, d, None
            builder.call(score_kernel(program), call + BRIEF_FIELDS, d, count, *pairs, scores, 1)
            with (
                builder.loop(0, count) as place,
                builder.when(~(scores[place] >= limit.value) & (left + place).differs(query + diagonal)),
            ):
                insert_in_order(entries, found.value, entry_of(scores[place], left + place))
                found.value = (found.value + 1).at_most(k)
                with builder.when(found.value.equals(k)):
                    limit.value = value_in(entries[k - 1], real)
        write_list(entries, found.value, k, values + query * k, indices + query * k)
    return builder.finish()
