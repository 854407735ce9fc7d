"""Kernel families, and parts of them, that are the same on a CPU and on a GPU."""
