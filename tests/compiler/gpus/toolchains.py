"""The cards' real compilers, where they are installed."""

from compiler.errors import Error
from compiler.hardware.architectures import GPUS, Vendor
from compiler.toolchains.hiprtc import Hiprtc
from compiler.toolchains.nvrtc import Nvrtc
from tests.environment import need


def real_toolchain(architecture):
    card = GPUS[architecture]
    try:
        return (Hiprtc if card.vendor is Vendor.AMD else Nvrtc)(card)
    except Error as error:
        return need(False, f"a compiler for {architecture}: {error}")
