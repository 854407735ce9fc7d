"""Kernel source to machine code: one toolchain for each kind of target, and the cache."""
