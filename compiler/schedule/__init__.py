"""Decides which values are stored, in which order of axes, and which nodes share a kernel."""
