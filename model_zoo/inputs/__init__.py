"""Generated inputs that are valid for a model: in its shapes, and with indices in range."""

from model_zoo.inputs.generator import InputGenerator, pinned_shapes, sample_feed
from model_zoo.inputs.hints import InputHints
from model_zoo.inputs.patterns import STYLES, UNIFORM, Style

__all__ = [
    "STYLES",
    "UNIFORM",
    "InputGenerator",
    "InputHints",
    "Style",
    "pinned_shapes",
    "sample_feed",
]
