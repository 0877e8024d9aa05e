"""The cases, a topic to a file. Every module here lists its own in `CASES`."""
