"""Turns a graph into kernel source and the plan that launches it."""

from compiler.codegen.planning import lower

__all__ = ["lower"]
