"""Reading data as columns and reducing them, for `stats`, `prepare`, `plot` and `_analysis`."""
