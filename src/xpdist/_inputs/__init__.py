"""Reading what users pass as rows: checked once, and converted a block at a time."""
