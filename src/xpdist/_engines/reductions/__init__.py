"""What becomes of the values of a set of pairs. Each module defines one reduction for every engine."""
