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

DISPUTED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts what ceil_mode overhangs as padding; ONNX Runtime does not, nor does the compiler"
    ),
    **dict.fromkeys(
        ["test_attention_4d_fp16_expanded", "test_attention_4d_causal_fp16_expanded"],
        "it rounds to fp16 inside Softmax, which leaves up to 2 of 192 values 2 ulp away",
    ),
    **dict.fromkeys(
        ["test_dft_inverse", "test_dft_inverse_opset19"],
        "where the exact result is 0 it expects NumPy's rounding error, 1.9e-7, within 1e-7",
    ),
}
"""Their expected values are not what the operator's definition gives. They count as not passed."""


def refusal_of(name):
    return next((refusal for refusal in REFUSALS if fnmatch(name, refusal.pattern)), None)
