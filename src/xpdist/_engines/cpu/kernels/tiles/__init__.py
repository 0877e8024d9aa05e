"""The kernels of tiles."""
