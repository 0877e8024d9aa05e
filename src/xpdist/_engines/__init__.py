"""Engines run a formula over pairs of rows. They know no measure by name."""
