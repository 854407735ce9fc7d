"""Writes the C code that computes, loads and stores elements, for every kernel family."""
