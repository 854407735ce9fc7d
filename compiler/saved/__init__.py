"""Saved programs: the file, and the encoding of plans and graphs in it."""
