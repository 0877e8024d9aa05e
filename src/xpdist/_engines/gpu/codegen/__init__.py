"""Code generation: printing a graph as the Triton device functions that the hand-written kernels call."""
