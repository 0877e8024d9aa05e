"""Other libraries, each called in the fastest public way that we know."""
