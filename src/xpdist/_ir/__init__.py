"""Formulas as small expression graphs, which each engine evaluates or prints in its own language."""
