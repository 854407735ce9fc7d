"""Decides what is stored, in which layout, and which nodes share a kernel.

The result is a `Schedule`, which is immutable data. Each of its kernels is a `KernelSpec`.
"""

from compiler.schedule.phases import Schedule, schedule_graph

__all__ = ["Schedule", "schedule_graph"]
