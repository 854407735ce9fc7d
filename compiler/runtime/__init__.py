"""Runs plans: the executor, its memory, and the devices and drivers beneath it."""
