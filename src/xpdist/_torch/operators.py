"""The public calls as one torch operator and its backward, which a compiled graph runs without looking in.

A call is described by lines of text: its name, then "argument=kind" or "argument=kind:value". Tensors and
numbers come in lists beside it, in that order, so that they may change without a new graph.
"""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from xpdist._autograd.functions import as_output
from xpdist._autograd.operations import KNOWN_VALUES
from xpdist._base.handles import ALIVE, PUBLIC
from xpdist._base.options import only_options
from xpdist._run.driver import Driver
from xpdist._run.filters import Filters
from xpdist._run.search import Search, search_request
from xpdist._torch.shapes import CONVERSIONS, empty_results

ROWS = ("x", "y", "d", "s", "queries", "corpus")
# These arguments may be a tuple with an array for each side.
PAIRS = ("exclude", "groups", "pairs")
# A backward pass may come after the caller has let go of its measure.
_RECENT_MEASURES: deque[Any] = deque(maxlen=64)


def eager_call(name: str, arguments: dict[str, Any]) -> Any:
    arguments = dict(arguments)
    return (getattr(arguments.pop("index"), name) if "index" in arguments else PUBLIC[name])(**arguments)


def _described(description: str, *lists: Sequence[Any]) -> tuple[str, dict[str, Any]]:
    name, *entries = description.split("\n")
    sources, arguments = dict(zip(("tensor", "integer", "real"), map(iter, lists), strict=True)), {}
    for entry in entries:
        key, _, kind = entry.partition("=")
        kind, _, text = kind.partition(":")
        if kind in sources:
            arguments[key] = next(sources[kind])
        elif kind == "object":
            arguments[key] = ALIVE.get(int(text))
        else:
            arguments[key] = text == "True" if kind == "flag" else text
    return name, arguments


def _assembled(arguments: dict[str, Any], *, anew: bool) -> dict[str, Any]:
    """The arguments as the call takes them. `anew` builds objects again, around the tensors given."""
    whole = {key: value for key, value in arguments.items() if "." not in key}
    whole |= {key: (arguments[f"{key}.0"], arguments[f"{key}.1"]) for key in PAIRS if f"{key}.0" in arguments}
    if whole.get("metric", "") is None:
        raise ValueError("the measure of a compiled call is gone; keep it until after the backward pass")
    held = {key.partition(".")[2]: value for key, value in arguments.items() if key.startswith("metric.")}
    if held:
        whole["metric"] = copy.copy(whole["metric"])
        vars(whole["metric"]).update(held)
    if "index" in whole:
        measure = whole.pop("metric")
        if anew:
            parts = [value for key, value in arguments.items() if key.startswith("index.")]
            whole["index"] = PUBLIC["Index"].__new__(PUBLIC["Index"])
            options = only_options({"dtype": whole["dtype"]}, "")
            whole["index"].__setstate__({"parts": parts, "measure": measure, "options": options})
    return whole


@torch.library.custom_op("xpdist::call", mutates_args=())
def call(
    description: str,
    tensors: Sequence[Tensor],
    integers: Sequence[int],
    reals: Sequence[float],
    dtype: torch.dtype,
) -> list[Tensor]:
    name, arguments = _described(description, tensors, integers, reals)
    _RECENT_MEASURES.append(arguments.get("metric"))
    with torch.no_grad():
        found = eager_call(name, _assembled(arguments, anew=False))
    if "index" in arguments:
        slots = found.indices if found._slots is None else found._slots
        found = (*found, found._columns.clone(), slots.clone())
    results = [as_output(each.contiguous()) for each in (found if isinstance(found, tuple) else (found,))]
    if results[0].dtype != dtype and name != "contingency":
        raise ValueError(
            f"{name}() was compiled for {dtype}, but xd.config now asks for {results[0].dtype}; "
            "pass dtype= to the call itself"
        )
    return results


@call.register_fake
def _call_without_values(description: str, *lists: Any) -> list[Tensor]:
    name, arguments = _described(description, *lists[:3])
    return empty_results(name, arguments, lists[3])


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Autograd is switched off inside an operator, more deeply than by no_grad."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


def _values_again(name: str, arguments: dict[str, Any], results: Sequence[Tensor]) -> Tensor:
    """The values with their graph, for as little more work as can be."""
    if name == "knn" or "index" in arguments:
        similarity, index = arguments.pop("similarity", False), arguments.pop("index", None)
        queries, corpus, metric = (arguments.pop(key, None) for key in ("queries", "corpus", "metric"))
        choices = "k", "pad", "farthest", "radius", "min_similarity", "only", *Filters._fields
        rest = {key: value for key, value in arguments.items() if key not in choices}
        request = search_request(name, similarity or "min_similarity" in arguments)
        if index is None:
            return Search(*Driver.start(request, queries, corpus, metric, rest)).values_at(results[1])
        # This index was built again from the segments alone, so it knows its rows by their slots.
        if name == "knn":
            return index._search(request, queries, Filters(), None, rest)[1].values_at(results[-1])
        corpus = torch.cat([segment.rows.storage for segment in index._segments])
        pairs = torch.repeat_interleave(results[2].diff()), results[-1]
        queries = corpus if queries is None else queries
        return PUBLIC["paired"](
            queries, corpus, index.measure, similarity=request.similarity, pairs=pairs, **rest
        )
    token = KNOWN_VALUES.set(results[0] if name in ("cdist", "similarity", "pdist") else None)
    try:
        found = eager_call(name, arguments)
    finally:
        KNOWN_VALUES.reset(token)
    return found[0] if name == "within" else found


@torch.library.custom_op("xpdist::call_backward", mutates_args=())
def call_backward(
    description: str,
    tensors: Sequence[Tensor],
    integers: Sequence[int],
    reals: Sequence[float],
    results: Sequence[Tensor],
    seed: Tensor,
    wanted: Sequence[int],
) -> list[Tensor]:
    with _recording():
        leaves = [each.detach().requires_grad_(place in wanted) for place, each in enumerate(tensors)]
        name, arguments = _described(description, leaves, integers, reals)
        if name not in ("squareform", *CONVERSIONS):
            arguments |= {"dtype": seed.dtype, "progress": False}
        values = _values_again(name, _assembled(arguments, anew=True), [each.detach() for each in results])
        inputs = [leaves[place] for place in wanted]
        if not values.requires_grad:
            return [each.new_zeros(each.shape) for each in inputs]
        found = torch.autograd.grad(values, inputs, seed.detach(), materialize_grads=True)
    # An operator's results may share memory neither with each other nor with its arguments.
    return [each.clone(memory_format=torch.contiguous_format) for each in found]


@call_backward.register_fake
def _backward_without_values(description: str, tensors: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return [tensors[place].new_empty(tensors[place].shape) for place in rest[-1]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    ctx.description, tensors, ctx.integers, ctx.reals, _ = inputs
    ctx.count = len(tensors)
    # A copy leaves the caller free to change a result in place. Inductor drops it where nothing does.
    ctx.save_for_backward(*tensors, *(each.clone() for each in output))


def _backward(ctx: Any, seeds: Sequence[Tensor]) -> tuple[Any, ...]:
    saved, wanted = (
        ctx.saved_tensors,
        [place for place, needed in enumerate(ctx.needs_input_grad[1]) if needed],
    )
    lists = saved[: ctx.count], ctx.integers, ctx.reals, saved[ctx.count :]
    found = dict(zip(wanted, call_backward(ctx.description, *lists, seeds[0], wanted), strict=True))
    # torch takes an empty list for one of tensors, and wants a list of gradients for it.
    return (
        None,
        [found.get(place) for place in range(ctx.count)],
        *(None if each else [] for each in lists[1:3]),
        None,
    )


call.register_autograd(_backward, setup_context=_save)
