"""Register tiles, organised like a BLAS matrix product: packed panels, a microkernel and loops round it."""
