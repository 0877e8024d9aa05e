"""Times xpdist beside its peers and checks accuracy in the same run. See `python -m benchmarks --help`."""
