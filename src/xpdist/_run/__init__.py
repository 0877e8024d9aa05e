"""Running a call: binding its measure, cutting its rows into blocks, and merging their results."""
