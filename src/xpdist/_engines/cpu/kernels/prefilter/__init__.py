"""The kernels of prefilter."""
