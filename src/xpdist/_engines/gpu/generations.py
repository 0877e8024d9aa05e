"""What the kernels may rely on in each generation of GPU, by compute capability. 7.5 is written 75."""

TURING, AMPERE, HOPPER, BLACKWELL = 75, 80, 90, 100

# How many products tensor cores add to a running float32 sum at once. Each such addition truncates, by an
# amount that docs/gpu-engine.md bounds. A GPU that is not listed multiplies no floats on its tensor cores.
PRODUCTS_AN_ADDITION = {80: 8, 86: 8, 87: 8, 89: 8, 90: 16, 100: 16, 120: 16, 121: 16}
FLOAT64_TENSOR_CORES = (80, 90)
# These give a program 227 KiB of shared memory. Tiles for any other GPU since Ampere must fit in 99 KiB.
LARGE_SHARED_MEMORY = (90, 100)


def multiplies_floats(capability: int) -> bool:
    return capability in PRODUCTS_AN_ADDITION


def multiplies_bytes(capability: int) -> bool:
    """Products of int8 are exact on any GPU, but Triton has no tensor-core code for Turing."""
    return capability >= AMPERE
