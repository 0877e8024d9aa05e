"""The kernels of gradients."""
