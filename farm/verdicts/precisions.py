"""How much error each precision makes, apart from what a model amplifies."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Precision:
    bits_lost: int
    """How many of fp32's 24 bits a sample of the noise floor loses.

    At fp32 the loss stands for other orders of summation, Winograd convolution and polynomial
    approximations.
    """

    relative: float
    """No output's noise is less than this share of its value."""

    arithmetic: float
    """The relative error of a few operations on one value."""

    absolute: float
    """Sigmoid, tanh and erf are computed to about this error, however small the result is.

    In fp16, a tiny weight is also off by the spacing of subnormals, times a sum of activations.
    """

    underflow: float
    """A product or an exponential keeps its relative accuracy down to this value."""


PRECISIONS = {
    "fp32": Precision(bits_lost=5, relative=2e-5, arithmetic=2e-6, absolute=3e-7, underflow=1e-30),
    "fp16": Precision(bits_lost=13, relative=5e-4, arithmetic=5e-4, absolute=2e-6, underflow=6e-8),
    "bf16": Precision(bits_lost=16, relative=4e-3, arithmetic=4e-3, absolute=3e-7, underflow=1e-30),
}
