"""Searches that rule out most pairs by int8 codes and score the rest. docs/prefilter.md has the proofs."""
