"""Everything that depends on which library an array belongs to.

A library is only ever looked up in ``sys.modules``: if the user has not imported it, no array can be its.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar, cast

import array_api_compat as compat
import numpy as np

from xpdist._base.host_memory import free_host_memory

Array: TypeAlias = Any
Namespace: TypeAlias = Any
Device: TypeAlias = Any
Precision: TypeAlias = Literal["float32", "float64"]
Signature: TypeAlias = tuple[Any, ...]
F = TypeVar("F", bound=Callable[..., Any])

ITEM_BYTES: dict[str, int] = {"float32": 4, "float64": 8}
# A search reads rows of these dtypes as they are. Both working dtypes hold all of their values.
COMPACT_DTYPES = frozenset(("float16", "bfloat16", "int8", "uint8"))
# NumPy has no bfloat16, so this stands for its bits.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


def is_instance(x: object, module: str, name: str) -> bool:
    """Whether `x` is of that class of a module, which is not imported to find out."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_array(x: object) -> bool:
    return isinstance(x, np.ndarray) or compat.is_array_api_obj(x)


_NAMESPACES: dict[type, Namespace] = {}


def namespace(x: Array) -> Namespace:
    # NumPy 2 conforms by itself, and importing its wrapper would cost more than the rest of this package.
    if (xp := _NAMESPACES.get(type(x))) is None:
        xp = np if isinstance(x, np.ndarray | np.generic) else compat.array_namespace(x)
        _NAMESPACES[type(x)] = xp
    return xp


def device_of(x: Array) -> Device:
    name = library(namespace(x))
    return "cpu" if name == "numpy" else x.device if name == "torch" else compat.device(x)


@functools.cache
def library(xp: Namespace) -> str:
    """The name that a namespace's library is imported by, such as "numpy", "torch" or "cupy"."""
    return str(xp.__name__).removeprefix("array_api_compat.").partition(".")[0]


def is_cuda(xp: Namespace, device: Device) -> bool:
    name = library(xp)
    return name == "cupy" or (name == "torch" and device.type == "cuda")


def is_host(xp: Namespace, device: Device) -> bool:
    """Whether NumPy can view such arrays without a copy."""
    name = library(xp)
    return name == "numpy" or (name == "torch" and device.type == "cpu")


def is_cheap_to_read(x: Array) -> bool:
    """Whether Python can look at the values without waiting for an accelerator."""
    xp = namespace(x)
    if library(xp) == "torch" and in_transform():
        return False
    return is_host(xp, device_of(x)) or library(xp) == "array_api_strict"


def is_writable(xp: Namespace) -> bool:
    return library(xp) != "jax"


def is_memory_mapped(x: object) -> bool:
    while isinstance(x, np.ndarray):
        # A copy of a memory map keeps its class, but has no file behind it.
        if isinstance(x, np.memmap) and isinstance(x.base, mmap.mmap):
            return True
        x = x.base
    return False


def tracks_gradient(*arrays: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and any(_is_tracked(torch, x) for x in arrays if isinstance(x, torch.Tensor))


def is_trained(x: object) -> bool:
    """Whether `x` carries derivatives now, or would outside `no_grad`."""
    return getattr(x, "requires_grad", False) or tracks_gradient(x)


def _is_tracked(torch: Any, x: Array) -> bool:
    forward = torch.autograd.forward_ad
    return bool(
        (x.requires_grad and torch.is_grad_enabled())
        or torch._C._functorch.is_functorch_wrapped_tensor(x)
        or (forward._current_level >= 0 and forward.unpack_dual(x).tangent is not None)
    )


def is_transformed(*arrays: object) -> bool:
    """Whether `jax.grad`, `jax.jit` or another of JAX's transforms is following any of these."""
    jax = sys.modules.get("jax")
    return jax is not None and any(isinstance(each, jax.core.Tracer) for each in arrays)


def in_transform() -> bool:
    """Whether a transform of torch.func is running, inside which any tensor that is made hides its memory."""
    torch = sys.modules.get("torch")
    return torch is not None and torch._C._are_functorch_transforms_active()


def is_symbolic(x: object) -> bool:
    """Whether torch is compiling or tracing the caller, or `x` is a tensor that has a shape and no values."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    if type(x) is np.ndarray or not isinstance(x, torch.Tensor):
        return False
    # A tracer that runs on real tensors would not see the kernels, and take their result for a constant.
    if torch._C._get_tracing_state() or (
        torch._C._len_torch_dispatch_stack()
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    ):
        return True
    return x.is_meta or (type(x) is not torch.Tensor and torch._subclasses.fake_tensor.is_fake(x))


def untraced(function: F) -> F:
    """Makes torch.compile break its graph around `function`, and not look inside."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        run = sys.modules["torch"].compiler.disable(function) if is_symbolic(None) else function
        return run(*args, **kwargs)

    return cast(F, wrapper)


def in_inference_mode() -> bool:
    """Whether tensors made now could never take part in a gradient, and so must not be kept for later."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.is_inference_mode_enabled()


def signature(x: Any) -> Signature | None:
    """The shape of a plain array, and what else a call needs to know of it besides its values.

    None if the array has to be read in full each time, as its memory or its objects could be misread.
    """
    kind = type(x)
    if kind is np.ndarray:
        dtype, flags = x.dtype, x.flags
        return None if dtype.kind in "OV" else (x.shape, dtype, flags.c_contiguous and flags.aligned)
    torch = sys.modules.get("torch")
    if torch is not None and (kind is torch.Tensor or kind is torch.nn.Parameter):
        if x.layout is not torch.strided or x.is_nested or x.is_neg() or memory_fault(x):
            return None
        modes = _is_tracked(torch, x), torch._C._are_functorch_transforms_active(), torch.get_num_threads()
        return x.shape, x.dtype, x.is_contiguous(), x.device, modes
    if kind is getattr(sys.modules.get("cupy"), "ndarray", None):
        return x.shape, x.dtype, x.flags.c_contiguous, x.device.id
    return None


def memory_fault(tensor: Array) -> Literal["zeros", "absent", "short", "misaligned"] | None:
    """How a strided tensor's memory differs from what its pointer, shape and strides say, if it does."""
    # Kernels read no other device's memory.
    if not (tensor.is_cpu or tensor.is_cuda):
        return None
    try:
        pointer = tensor.data_ptr()
    except RuntimeError:
        # A transform of torch.func wraps the tensor that has the memory.
        functorch = sys.modules["torch"]._C._functorch
        wrapped = functorch.is_functorch_wrapped_tensor(tensor)
        return memory_fault(functorch.get_unwrapped(tensor)) if wrapped else "absent"
    size, item = tensor.nbytes, tensor.itemsize
    if not size:
        return None
    start = tensor.storage_offset() * item
    if start + (size if tensor.is_contiguous() else _extent(tensor)) > tensor.untyped_storage().nbytes():
        return "short"
    if pointer == start:
        return "zeros" if tensor._is_zerotensor() else "absent"
    return "misaligned" if pointer % item else None


def is_wide_integer(dtype: Any) -> bool:
    """Whether `dtype`, of any library, has integers that float32 cannot hold."""
    return dtype_name(dtype).removeprefix("u") in ("int32", "int64", "intc", "long", "longlong")


def readable_values(x: Array) -> np.ndarray[Any, Any] | None:
    """The values on the host. None if that would wait for a GPU, or if they are being traced."""
    if isinstance(x, np.ndarray):
        return x
    on_cpu = is_cheap_to_read(x) or getattr(device_of(x), "platform", None) == "cpu"
    return to_numpy(x) if on_cpu else None


def is_recorded(x: Array) -> bool:
    """Whether work on `x` is being traced or captured in a CUDA graph, so that it cannot be waited for."""
    xp = namespace(x)
    if library(xp) == "cupy":
        return bool(sys.modules["cupy"].cuda.get_current_stream().is_capturing())
    if library(xp) == "torch":
        return in_transform() or (x.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing())
    return is_transformed(x)


def is_within(array: Array, limit: int) -> bool:
    """Whether all values but NaN are less in size than `limit`, a power of two. It waits for any GPU."""
    if (values := readable_values(array)) is None:
        xp = namespace(array)
        return not anywhere(xp.abs(xp.astype(array, xp.float64)) >= limit)
    if not values.size:
        return True
    # One pass settles it for integers that are not negative.
    if values.dtype.kind in "iu" and (bits := int(np.bitwise_or.reduce(values, None))) >= 0:
        return bits < limit
    return -limit < float(np.fmin.reduce(values, None)) and float(np.fmax.reduce(values, None)) < limit


def anywhere(flags: Array) -> bool:
    """`any`, which NumPy's own function takes several times as long to start."""
    return bool(np.count_nonzero(flags) if isinstance(flags, np.ndarray) else namespace(flags).any(flags))


def detached(x: Array) -> Array:
    return x.detach() if hasattr(x, "detach") else x


def to_numpy(x: Array) -> np.ndarray[Any, Any]:
    """The values on the host: a view where that is possible, else a copy."""
    if isinstance(x, np.ndarray):
        return np.asarray(x)
    if (torch := sys.modules.get("torch")) is not None and isinstance(x, torch.Tensor):
        widened = x.float() if x.dtype is torch.bfloat16 else x
        if torch._C._are_functorch_transforms_active():
            # Inside torch.func.grad, a tensor shows no memory to view.
            try:
                return np.array(widened.tolist(), dtype=dtype_name(widened.dtype)).reshape(tuple(x.shape))
            except RuntimeError as error:
                raise ValueError(
                    "values cannot be read under vmap, as this call needs to; if the measure learns from "
                    "data, pass metric=xd.measure(name).fit(data), or else use leading axes in place of vmap"
                ) from error
        return widened.numpy(force=True)
    if compat.is_cupy_array(x):
        return x.get()
    if is_array(x) and library(xp := namespace(x)) == "array_api_strict":
        return np.from_dlpack(x.to_device(xp.Device("CPU_DEVICE")))
    return np.asarray(x)


def viewed_bits(x: Array) -> np.ndarray[Any, Any]:
    """As `to_numpy`, but a tensor of bfloat16 keeps its memory, and gets the dtype `BFLOAT16`."""
    if isinstance(x, np.ndarray) or x.dtype is not (torch := sys.modules["torch"]).bfloat16:
        return to_numpy(x)
    return to_numpy(x.detach().view(torch.int16)).view(BFLOAT16)


def compact_name(dtype: Any) -> str | None:
    """The name of a dtype of any library, if it is one of the `COMPACT_DTYPES`."""
    name = dtype_name(dtype)
    if isinstance(dtype, np.dtype) and dtype.kind == "V":
        return "bfloat16" if dtype == BFLOAT16 else None
    return name if name in COMPACT_DTYPES else None


def to_library(x: Any, xp: Namespace, device: Device, dtype: Any = None) -> Array:
    """`x` as an array of `xp` on `device`. An array already of that library keeps its gradient."""
    if xp is np:
        return np.asarray(to_numpy(x), dtype=dtype)
    if is_array(x) and namespace(x) is xp:
        # An array that JAX is tracing has no device, and JAX places what is computed from it.
        here = device_of(x)
        moved = x if here is None or device is None or here == device else compat.to_device(x, device)
        return moved if dtype is None else xp.astype(moved, dtype, copy=False)
    # torch can wrap neither negative strides nor a foreign byte order, and warns of read-only memory.
    host = contiguous(to_numpy(x))
    # An axis of length 1 may run backwards in an array that counts as contiguous.
    wraps = host.flags.writeable and min(host.strides, default=0) >= 0
    return xp.asarray(host if wraps else host.copy(), dtype=dtype, device=device)


def from_host(x: np.ndarray[Any, Any], xp: Namespace) -> Array:
    """A new NumPy array as one of a library that `is_host`, with no copy. It undoes `viewed_bits`."""
    if xp is np:
        return x
    torch = sys.modules["torch"]
    return (
        torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        if x.dtype.kind == "V"
        else torch.from_numpy(x)
    )


def is_contiguous(x: Array) -> bool:
    """Whether kernels can read `x` as it is: C order, aligned and in the machine's byte order."""
    if isinstance(x, np.ndarray):
        return x.flags.c_contiguous and x.flags.aligned and x.dtype.isnative
    if compat.is_torch_array(x):
        return x.is_contiguous() and not x.is_neg()
    return x.flags.c_contiguous if compat.is_cupy_array(x) else True


def contiguous(x: Array) -> Array:
    if is_contiguous(x):
        return x
    if isinstance(x, np.ndarray):
        return np.array(x, dtype=x.dtype.newbyteorder("="), order="C")
    return x.resolve_neg().contiguous() if compat.is_torch_array(x) else x.copy(order="C")


def copied(x: Array) -> Array:
    """A contiguous copy, through which gradients still flow."""
    if not is_contiguous(x):
        return contiguous(x)
    return x.clone() if compat.is_torch_array(x) else namespace(x).asarray(x, copy=True)


def dtype_name(dtype: Any) -> str:
    """A dtype of any library as NumPy would name it."""
    if isinstance(dtype, np.dtype):
        # Far quicker than `dtype.name`, which is computed in Python on each access.
        return dtype.type.__name__
    return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]


def may_overlap(first: Array, second: Array) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return bool(np.shares_memory(first, second))
    if compat.is_torch_array(first) and compat.is_torch_array(second):
        ends = [x.data_ptr() + _extent(x) * (x.numel() > 0) for x in (first, second)]
        return first.data_ptr() < ends[1] and second.data_ptr() < ends[0]
    if compat.is_cupy_array(first) and compat.is_cupy_array(second):
        return bool(sys.modules["cupy"].may_share_memory(first, second))
    return first is second


def _extent(tensor: Array) -> int:
    """The bytes from the start of a tensor's first value to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.itemsize)


def on_device_of(x: object) -> contextlib.AbstractContextManager[Any]:
    """A block for work on `x`. CuPy computes on its current device, wherever the operands are."""
    if not is_instance(x, "cupy", "ndarray"):
        return contextlib.nullcontext()
    return plain_arithmetic(namespace(x), device_of(x))


def plain_arithmetic(xp: Namespace, device: Device) -> contextlib.AbstractContextManager[Any]:
    """A block in which inf and NaN raise no warning, autocast narrows nothing, and CuPy uses `device`."""
    if library(xp) == "cupy":
        return sys.modules["cupy"].cuda.Device(device.id)
    if library(xp) != "torch":
        return np.errstate(all="ignore")
    torch = sys.modules["torch"]
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def free_memory(xp: Namespace, device: Device, enough: float = float("inf")) -> int:
    """Bytes that `device` could allocate now. Beyond `enough`, the library's reserve may be left out."""
    if not is_cuda(xp, device):
        return free_host_memory()
    if library(xp) == "cupy":
        with device:
            return int(device.mem_info[0] + sys.modules["cupy"].get_default_memory_pool().free_bytes())
    cuda = sys.modules["torch"].cuda
    free = int(cuda.mem_get_info(device)[0])
    # Reading torch's statistics takes as long as a search for one query.
    reserve = 0 if free >= enough else cuda.memory_reserved(device) - cuda.memory_allocated(device)
    return free + int(reserve)
