"""Kernel families for GPUs. Their templates are in `kernels/gpu/`."""
