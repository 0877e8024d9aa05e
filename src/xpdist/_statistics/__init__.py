"""Looking at data column by column: what `stats`, `prepare` and `plot` share, and the helpers beside them."""
