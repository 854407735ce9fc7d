"""The tests of ONNX's suite that the compiler does not pass, and why."""

from dataclasses import dataclass
from fnmatch import fnmatch

from compiler import Category


@dataclass(frozen=True)
class Refusal:
    pattern: str
    category: Category
    reason: str


REFUSALS = (
    Refusal(
        "test_image_decoder_*",
        Category.UNSUPPORTED_OPERATOR,
        "ImageDecoder needs image codecs, and is no tensor computation",
    ),
    Refusal(
        "test_gradient_of_*",
        Category.UNSUPPORTED_OPERATOR,
        "Gradient differentiates a graph, and the compiler is for inference",
    ),
)

RANDOM = frozenset(
    f"test_{name}"
    for name in (
        *(f"bernoulli{a}{b}" for a in ("", "_double", "_seed") for b in ("", "_expanded")),
        *(f"training_dropout{a}{b}" for a in ("", "_default") for b in ("", "_mask")),
    )
)
"""Their expected values come from NumPy's generator, so only types and shapes are compared."""


@dataclass(frozen=True)
class Dispute:
    """A test that the operator's definition does not decide. Where it fails, it is not counted as
    passed, and must still come `within` of its expected values."""

    pattern: str
    within: float
    reason: str


DISPUTES = (
    Dispute(
        "test_dft_inverse*",
        3e-7,
        "where the exact result is 0 it expects NumPy's rounding error, 1.9e-7, within 1e-7",
    ),
)


def listed(name, exceptions):
    return next((each for each in exceptions if fnmatch(name, each.pattern)), None)
