"""The hand-written Triton kernels. Their slots are filled by functions that are printed from a graph."""
