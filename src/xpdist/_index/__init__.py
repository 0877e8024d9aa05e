"""`Index`: a corpus that is prepared once, searched many times, and changed in between."""
