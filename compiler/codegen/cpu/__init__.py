"""Kernel families for CPUs. Their templates are in `kernels/cpu/`."""
