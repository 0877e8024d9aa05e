"""The kernels of matrix."""
