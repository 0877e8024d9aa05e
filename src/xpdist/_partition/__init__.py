"""Search to a stated recall: a partition of the corpus into cells, of which each query probes a few."""
