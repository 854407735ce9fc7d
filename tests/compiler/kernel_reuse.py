"""For tests that compile many programs whose kernels are largely the same."""

import pytest

from compiler import pipeline
from compiler.runtime.cpu import runtime_parts
from compiler.toolchains.build import build
from compiler.toolchains.toolchain import CodeObject


@pytest.fixture(scope="module")
def reused_kernels():
    """Builds each kernel once. The compiler's own cache holds only whole programs."""
    built = {}

    def build_the_new(toolchain, kernels, _cores, use_cache):
        known = built.setdefault((toolchain.description, toolchain.flags), {})
        # A library that calls a part of the runtime loads only into a program that has that part.
        runtime = set(runtime_parts(kernels))
        new = [each for each in kernels if each not in known or known[each][1] - runtime]
        for code in build(toolchain, new, cores=1, use_cache=use_cache):
            held = [each for each in new if each.name in code.kernels]
            known |= dict.fromkeys(held, (code, set(runtime_parts(held))))
        wanted = {}
        for kernel in kernels:
            code, _ = known[kernel]
            wanted.setdefault(code.image, {})[kernel.name] = code.kernels[kernel.name]
        return tuple(CodeObject(image, table) for image, table in wanted.items())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "build", build_the_new)
        yield
