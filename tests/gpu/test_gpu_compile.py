"""Every kernel compiles for each generation of GPU and fits in its shared memory. This needs no GPU.

The calls take turns at the generations, unless XPDIST_EXHAUSTIVE is set.
"""

import importlib
import os
import pkgutil
import re
import struct
import subprocess

import numpy as np
import pytest
from support.searches import probes_of, reduced

import xpdist as xd
from xpdist._engines import choice
from xpdist._engines.pairs import Filter
from xpdist._engines.reductions.threshold import Threshold
from xpdist._engines.reductions.top_k import TopK

triton = pytest.importorskip("triton")
if os.environ.get("TRITON_INTERPRET"):
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from xpdist._engines.gpu import candidates, compiling, cuda, devices, engine, kernels  # noqa: E402

# The KiB that a GPU of each compute capability gives to one program.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
IS_OLDEST = triton.__version__.startswith("3.6.")
PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?")


class Recorder(devices.Gpu):
    """Takes NumPy arrays for a GPU's, and notes each launch in place of making it."""

    processors = 132

    def __init__(self, capability):
        self.capability, self.launches = capability, {}

    def empty(self, shape, dtype):
        return np.zeros(shape, dtype)

    def address(self, array):
        return 0

    def strides(self, array):
        return tuple(stride // array.itemsize for stride in array.strides)

    def stream(self):
        return 0

    def wait(self, stream):
        pass

    def launch(self, stream, kernel, programs, args, settings):
        kinds = self.flatten(args, [])
        self.launches[kernel.fn, kinds, *settings.items()] = kernel, kinds, settings


def rows(count, d, dtype="float32"):
    return np.zeros((count, d), dtype)


def bits(count, size):
    return xd.Bits(np.zeros((count, size // 8), "uint8"), size, bitorder="little")


def every_function(xp, a, b):
    names = "exp", "log", "log1p", "sin", "cos", "asin", "tanh", "signbit"
    return sum(getattr(xp, name)(a % b) for name in names) ** 1.7


def gradients(call, n, d, dtype="float32", weighted=False, **params):
    torch = pytest.importorskip("torch")
    inputs = [
        torch.ones(shape, dtype=getattr(torch, dtype), requires_grad=True) for shape in ((n, d), (n, d), d)
    ]
    values = call(*inputs[:2], w=inputs[2] if weighted else None, **params)
    values.backward(torch.ones_like(values))


def reduce(*rows, **arguments):
    return xd.reduce(*rows, kernel=lambda xp, d: -0.3 * d, **arguments)


def probed(reduction, kernel):
    with xd.config(plan={"kernel": kernel}):
        reduced(
            reduction, rows(900, 96), rows(9000, 96), Filter(diagonal=0, probes=probes_of(900, 9000, 30)[0])
        )


BACKWARD, AGGREGATE = ".*_gradients", "aggregate_scores|join_parts"
FILTERS = {"mask": np.ones((1, 1), bool), "exclude": (np.arange(30_000),) * 2, "pad": True}
GROUPS = np.arange(30_000) // 1000
# Each call, and the kernels to compile for it. Others that it launches are like those of an earlier call.
CALLS = {
    "pairs": (
        lambda: xd.paired(rows(9, 5, "float64"), rows(9, 5), xd.custom(every_function, fold="max")),
        ".*",
    ),
    "small matrix": (lambda: xd.pdist(bits(9, 168)), ".*"),
    "small search": (lambda: xd.knn(rows(9, 3, "float64"), k=2, metric="chebyshev"), ".*"),
    "simt": (lambda: xd.cdist(rows(2000, 301, "float64"), metric="chebyshev"), "simt_matrix|mirror"),
    "unpacked": (lambda: xd.cdist(rows(500_000, 21), rows(19, 21)), ".*"),
    "long straight": (lambda: xd.cdist(rows(8, 128, "float64"), rows(200_000, 128), "cosine"), ".*"),
    "squareform": (lambda: xd.squareform(xd.squareform(np.zeros(4950))), ".*"),
    "estimates": (lambda: xd.cdist(rows(2048, 128), rows(2048, 128)), ".*"),
    "long estimates": (lambda: xd.pdist(rows(1000, 900), "cosine"), "make_float_operand|tensor_core_matrix"),
    "longest estimates": (
        lambda: xd.pdist(rows(1000, 4096), "tanimoto"),
        "tensor_core_matrix|recompute_tiles",
    ),
    "doubles": (
        lambda: xd.cdist(rows(2000, 128, "float64"), metric="cosine"),
        "make_float_operand|(tensor_core|simt)_matrix",
    ),
    "bit matrix": (lambda: xd.cdist(bits(4000, 2048), bits(4001, 2048)), ".*"),
    "bit search": (lambda: xd.knn(bits(500, 2048), bits(100_000, 2048), k=1), "tensor_core_keys"),
    "bounds": (
        lambda: xd.knn(rows(500, 128), rows(100_000, 128), k=10),
        "tensor_core_keys|select|rescore|merge_runs|append_candidates",
    ),
    "many neighbours": (
        lambda: xd.knn(rows(200, 16), rows(1_000_000, 16), k=3000, metric="dot", similarity=True),
        "select|merge_runs|order_similarities|find_thresholds|(count|list)_candidates",
    ),
    "hits": (lambda: xd.within(rows(9, 3, "float64"), radius=1), ".*_(candidates|hits|sum|runs)"),
    "filtered bounds": (
        lambda: xd.knn(rows(30_000, 200), k=100, metric="tanimoto", **FILTERS),
        "tensor_core_keys",
    ),
    "filtered fold": (lambda: xd.knn(rows(30_000, 3), k=100, **FILTERS), "simt_keys|recompute_keys"),
    "grouped points": (
        lambda: xd.knn(rows(30_000, 3), k=16, groups=GROUPS, **FILTERS),
        "best_in_spans|rescore",
    ),
    "long compact groups": (
        lambda: xd.Index(rows(99, 1024, "float16")).knn(rows(1, 1024), k=70, groups=([0], GROUPS[:99])),
        "best_in_spans",
    ),
    "grouped hits": (
        lambda: xd.within(rows(30_000, 40, "float64"), radius=np.ones(30_000), groups=GROUPS),
        "within_spans",
    ),
    "probed points": (lambda: probed(TopK(10), "unpacked"), "best_in_spans"),
    "probed hits": (lambda: probed(Threshold(1.0), "pairs"), "within_spans"),
    "own radii": (lambda: xd.within(rows(9, 3), radius=np.ones(9)), "append_candidates|count_hits"),
    "softmax": (
        lambda: reduce(rows(30_000, 3), op="softmax", bias=np.ones(30_000), values=rows(30_000, 8)),
        "aggregate_scores",
    ),
    "stored sums": (lambda: reduce(rows(9, 128), rows(300_000, 128), op="mean"), AGGREGATE),
    "stored products": (lambda: reduce(rows(2000, 128), values=rows(2000, 3)), "aggregate_scores"),
    "grouped minima": (
        lambda: reduce(rows(30_000, 5, "float64"), op="min", by=np.arange(30_000) % 3, groups=GROUPS),
        "aggregate_scores",
    ),
    "small softmax": (
        lambda: reduce(bits(9, 168), bits(99, 168), op="softmax", values=rows(99, 2)),
        AGGREGATE,
    ),
    "folded gradients": (lambda: gradients(xd.cdist, 99, 3, "float64", weighted=True, p=3), BACKWARD),
    "product gradients": (lambda: gradients(xd.cdist, 512, 128, metric="cosine"), BACKWARD),
    "listed gradients": (lambda: gradients(xd.paired, 9, 2000, metric="chebyshev"), BACKWARD),
}


def launches_of(monkeypatch, capability, name):
    call, wanted = CALLS[name]
    # These stand in for the tensor-core kernels on Turing.
    wanted += "|simt_.*|pairwise_keys" * (capability == 75 and "tensor_core" in wanted)
    gpu = Recorder(capability)
    monkeypatch.setattr(choice, "fused_engine", lambda xp, device: engine.GpuEngine(gpu))
    monkeypatch.setattr(candidates, "to_numpy", np.ones_like)
    if name.endswith("gradients"):
        monkeypatch.setattr(
            gpu, "empty", lambda *args: pytest.importorskip("torch").from_numpy(np.zeros(*args))
        )
    call()
    return [launch for launch in gpu.launches.values() if re.fullmatch(wanted, launch[0].fn.__name__)]


def turns():
    """Each call with the capabilities to compile it for, which differ between the two Tritons of nox."""
    every = list(SHARED_MEMORY)
    for number, (name, (_, wanted)) in enumerate(CALLS.items()):
        chosen = {every[(number + 3 * IS_OLDEST) % len(every)]}
        if os.environ.get("XPDIST_EXHAUSTIVE"):
            chosen = every
        elif name == "product gradients":
            # It takes ten seconds, and for Ampere and Ada four times as long.
            chosen = {75, 120 if IS_OLDEST else 90}
        elif "tensor_core" in wanted:
            # Hopper has tiles of its own, and sm_120 is the shortest of shared memory for its tiles.
            chosen |= {90 if IS_OLDEST else 120}
        yield from ((name, capability) for capability in sorted(chosen))


def spilled_bytes(compiled, capability):
    command = [
        triton.knobs.nvidia.ptxas.path,
        "-v",
        "--fmad=false",
        f"-arch=sm_{capability}",
        "-o",
        os.devnull,
    ]
    log = subprocess.run(
        [*command, "-"], input=compiled.asm["ptx"], capture_output=True, text=True, check=True
    )
    return max(map(int, re.findall(r"(\d+) bytes spill stores", log.stderr)))


@pytest.mark.parametrize(("name", "capability"), list(turns()))
def test_kernels_compile(monkeypatch, name, capability):
    launches = launches_of(monkeypatch, capability, name)
    assert launches
    for kernel, kinds, settings in launches:
        compiled = compiling.compile_kernel(kernel, kinds, settings, capability)
        assert compiled.metadata.shared <= 1024 * SHARED_MEMORY[capability]
        # The assembler of Triton 3.6 gives up a few values by choice, to stay at 64 or 128 registers.
        assert capability != 75 or spilled_bytes(compiled, capability) <= (32 if IS_OLDEST else 0)
        # Blackwell keeps accumulators in a tensor memory of 512 columns.
        assert (getattr(compiled.metadata, "tmem_size", None) or 0) <= 512
        # The launcher packs the arguments itself, and gives none of the scratch that Triton may ask for.
        entry = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1]
        found = [8 * int(size) if size else int(width) for width, size in PARAMETER.findall(entry)]
        packed = [8 * struct.calcsize(each) for each in compiling.formats(kinds)]
        assert found[: len(packed)] == packed
        assert len(found) - len(packed) <= cuda.HIDDEN_ARGUMENTS
        assert compiled.metadata.global_scratch_size == compiled.metadata.profile_scratch_size == 0


def test_threads_share_compact_features_as_they_do_floats(monkeypatch):
    """Otherwise a pair's sum would round differently, which the interpreter cannot show."""

    def layouts(dtype):
        gpu = Recorder(90)
        monkeypatch.setattr(choice, "fused_engine", lambda xp, device: engine.GpuEngine(gpu))
        # Rows of 100 bytes start at any multiple of 4.
        monkeypatch.setattr(gpu, "address", lambda array: 4 * (array.dtype == "int8"))
        xd.Index(rows(99, 100, dtype)).knn(rows(2, 100), k=1, plan={"kernel": "pairs"})
        launch = next(each for each in gpu.launches.values() if each[0].fn.__name__ == "pairwise_keys")
        return set(re.findall(r"#ttg\.blocked<.*?>", compiling.compile_kernel(*launch, 90).asm["ttgir"]))

    assert layouts("int8") == layouts("float32") != set()


def test_no_kernel_is_left_out(monkeypatch):
    modules = [
        importlib.import_module(f"{kernels.__name__}.{m.name}")
        for m in pkgutil.iter_modules(kernels.__path__)
    ]
    functions = [f for m in modules for f in vars(m).values() if isinstance(f, triton.JITFunction)]
    # Whatever no other function calls, and is no helper of generated code or error bound, must be a kernel.
    bodies = "".join(f.src.partition("\n")[2] for f in functions)
    helpers = [f"{kernels.__name__}.{name}" for name in ("common", "loads", "error_bounds")]
    names = {f.fn.__name__ for f in functions if f.fn.__module__ not in helpers}
    entries = {name for name in names if f"{name}(" not in bodies}
    assert entries <= {
        launch[0].fn.__name__ for name in CALLS for launch in launches_of(monkeypatch, 90, name)
    }
