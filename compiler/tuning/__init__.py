"""Chooses kernel configurations by timing them on the GPU, in place of the cost model."""

from compiler.tuning.tuner import Tuner

__all__ = ["Tuner"]
