"""Printing the device functions of the kernels that compute values."""

from __future__ import annotations

from functools import lru_cache

from xpdist._engines.gpu.codegen.printer import DeviceFunctions, TritonPrinter, approximable, tuple_of
from xpdist._ir.graph import Graph
from xpdist._ir.nodes import ROW_A, THRESHOLD, Node, constant, node, passes, walk
from xpdist._ir.tiling import Side, Tiling, accumulator, row_scalar, row_vector

IDENTITY = {"sum": "0", "max": 'float("-inf")'}
COMBINE = {"sum": "{} + {}", "max": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)"}


@lru_cache(maxsize=512)
def pair_functions(graph: Graph) -> DeviceFunctions:
    """Prints `evaluate`, which computes exact values from pointers to rows, of the shape (pairs, 1)."""
    code = TritonPrinter(graph, "a, b, d, params, WIDTH: tl.constexpr")
    code.reduce([graph.fast_path] if graph.recompute is None else [graph.fast_path, graph.recompute])
    code.line(f"value = {code.value(graph.fast_path, 'a.shape')}")
    if graph.recompute is not None:
        code.line(f"flagged = {code.value(graph.recompute, 'a.shape')}")
        with code.block("if tl.max(flagged.to(tl.int32)) > 0:"):
            code.reduce([graph.definition])
            code.line(f"value = tl.where(flagged, {code.value(graph.definition)}, value)")
    return DeviceFunctions(graph, evaluate=code.returning("value"))


@lru_cache(maxsize=1024)
def prologue_functions(graph: Graph, side: Side) -> DeviceFunctions:
    """Prints the work done once a row. `vectors` and `store_scalars` take the tuple that `reduce` returns."""
    roots = [*side.vectors, *side.scalars]
    reduced = [each for group in passes(roots) for each in group]
    reduce = TritonPrinter(graph, "a, d, params, WIDTH: tl.constexpr")
    reduce.reduce(roots)

    vectors = TritonPrinter(graph, "a, at, inside, reduced, params")
    vectors.bind("reduced", reduced)
    row = vectors.known[ROW_A] = vectors.load_row("a")

    scalars = TritonPrinter(graph, "out, stride, reduced, params")
    scalars.bind("reduced", reduced)
    for position, value in enumerate(scalars.values(side.scalars, "out.shape")):
        scalars.line(f"tl.store(out + {position} * stride, {value})")
    return DeviceFunctions(
        graph,
        reduce=reduce.returning(tuple_of(reduce.values(reduced))),
        vectors=vectors.returning(tuple_of(vectors.values(side.vectors, f"{row}.shape"))),
        store_scalars=scalars.returning(""),
        n_vectors=len(side.vectors),
        is_identity=side.vectors == (ROW_A,),
    )


@lru_cache(maxsize=1024)
def tile_functions(graph: Graph, tiling: Tiling, fast_epilogue: bool = False) -> DeviceFunctions:
    """Prints the work done for a tile of pairs: starting, updating and merging `acc`, and the epilogue."""
    ops = [each.op for each in tiling.accumulators]
    empty = tuple_of(f"tl.full(SHAPE, {IDENTITY[op]}, tl.{graph.dtype})" for op in ops)
    merged = tuple_of(COMBINE[op].format(f"acc[{i}]", f"others[{i}]") for i, op in enumerate(ops))
    return DeviceFunctions(
        graph,
        start=TritonPrinter(graph, "SHAPE").returning(empty),
        step=_step(graph, tiling),
        merge=TritonPrinter(graph, "acc, others").returning(merged),
        epilogue=_epilogue(graph, tiling, tiling.value, fast_epilogue),
        recompute=_epilogue(graph, tiling, tiling.recompute or constant(False), False),
        a_guard=_overflow_guard(graph, tiling, "a"),
        b_guard=_overflow_guard(graph, tiling, "b"),
        has_flags=tiling.recompute is not None,
        a_vectors=len(tiling.a.vectors),
        b_vectors=len(tiling.b.vectors),
        a_scalars=len(tiling.a.scalars),
        b_scalars=len(tiling.b.scalars),
        is_difference=tiling.geometry == "difference",
    )


@lru_cache(maxsize=1024)
def needs_only_accumulator(tiling: Tiling) -> bool:
    """Returns whether the value depends on one accumulator and on nothing else about the rows."""
    return len(tiling.accumulators) == 1 and not any(each.op == "row_scalar" for each in walk([tiling.value]))


def vectors_of(name: str, side: Side) -> list[Node]:
    return [row_vector(name, i) for i in range(len(side.vectors))]


def scalars_of(name: str, side: Side) -> list[Node]:
    return [row_scalar(name, i) for i in range(len(side.scalars))]


def _step(graph: Graph, tiling: Tiling) -> TritonPrinter:
    """The function adds one feature to the accumulators, from that feature of each per-row vector."""
    code = TritonPrinter(graph, "acc, a, b, feature, params", approximable(tiling.accumulators))
    code.load_feature_param = f"tl.full((1, 1), tl.load({{}} + feature), {code.dtype})"
    code.bind("a", vectors_of("a", tiling.a))
    code.bind("b", vectors_of("b", tiling.b))
    updated = (accumulate(code, n.op, f"acc[{i}]", n.args[0]) for i, n in enumerate(tiling.accumulators))
    return code.returning(tuple_of(updated))


def accumulate(code: TritonPrinter, op: str, acc: str, term: Node) -> str:
    """Returns the accumulator with one more term, in the form that takes the fewest instructions."""
    if op == "sum" and term.op == "mul":
        return f"tl.fma({', '.join(code.values(term.args, f'{acc}.shape'))}, {acc})"
    if op == "sum" and term.op == "real":
        return f"tl.where({code.value(term.args[0])}, {acc} + 1, {acc})"
    if op == "sum" and term.op == "where" and term.args[2] is constant(0.0):
        added = accumulate(code, op, acc, _assuming(term.args[0], term.args[1]))
        return f"tl.where({code.value(term.args[0])}, {added}, {acc})"
    return COMBINE[op].format(acc, code.value(term))


def _assuming(condition: Node, term: Node) -> Node:
    """Rewrites ``where(u < v, u, v)`` as a minimum, if `condition` shows that u is not NaN."""
    numbers = condition.args if condition.op in ("lt", "le", "eq") else ()
    if term.op == "where" and term.args[0] is node("lt", *term.args[1:]) and term.args[1] in numbers:
        return node("minimum", *term.args[1:])
    return term


def _epilogue(graph: Graph, tiling: Tiling, root: Node, fast: bool) -> TritonPrinter:
    """The function computes `root` from `acc` and the per-row scalars, which follow `SKIP` other items."""
    code = TritonPrinter(graph, "acc, a, b, SKIP: tl.constexpr, params", approximable([root] if fast else []))
    # Counts of bits are in range, and a formula with a fast path flags the pairs whose values are not.
    code.divisors_in_range = fast and (graph.packed or tiling.recompute is not None)
    code.bind("acc", map(accumulator, range(len(tiling.accumulators))))
    code.bind("a", scalars_of("a", tiling.a), "SKIP")
    code.bind("b", scalars_of("b", tiling.b), "SKIP")
    return code.returning(code.value(root, "acc[0].shape"))


def _overflow_guard(graph: Graph, tiling: Tiling, side: str) -> TritonPrinter:
    """The function tests one side's rows. If no row of a tile trips the guard, the tile has no flags."""
    code, flag = TritonPrinter(graph, "scalars, SKIP: tl.constexpr, params"), tiling.recompute
    guard = flag.args[1] if flag is not None and flag.op == "and" else None
    if guard is None or guard.op != "or" or [each.sides for each in guard.args] != [{"a"}, {"b"}]:
        return code.returning("tl.full((), 1, tl.int32)")
    code.bind("scalars", scalars_of(side, getattr(tiling, side)), "SKIP")
    return code.returning(f"tl.max(tl.max({code.value(guard.args['ab'.index(side)])}.to(tl.int32), 1), 0)")


@lru_cache(maxsize=512)
def surrogate_functions(graph: Graph) -> DeviceFunctions:
    """Prints `bound`, which turns a threshold into the graph's surrogate bound, if the graph has one."""
    code = TritonPrinter(graph, "threshold, params")
    code.known[THRESHOLD] = "threshold"
    bound = code.value(graph.surrogate_bound or THRESHOLD, "threshold.shape")
    return DeviceFunctions(graph, bound=code.returning(bound))
