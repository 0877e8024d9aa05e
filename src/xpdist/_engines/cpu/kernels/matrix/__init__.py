"""Kernels that store the value of every pair: in a matrix, a condensed triangle or a list."""
