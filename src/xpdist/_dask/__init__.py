"""Dask arrays in, lazy Dask arrays out. Each task is an ordinary call on one pair of chunks."""
