"""Builds a program's kernels: each once, in one batch per core, unless the cache has them."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from compiler.plan import Kernel
from compiler.toolchains import cache
from compiler.toolchains.sources import included_files
from compiler.toolchains.toolchain import CodeObject, Toolchain

# A batch pays for starting the toolchain and parsing the headers, and adds to a program's size.
# So it takes several light kernels to be worth one, or a single tiled kernel.
_LIGHT_KERNELS_IN_A_BATCH = 3
_TILED_KINDS = ("matmul", "conv", "attention")


def build(
    toolchain: Toolchain, kernels: Sequence[Kernel], cores: int, use_cache: bool
) -> tuple[CodeObject, ...]:
    """`kernels` are distinct.

    The cache holds whole programs. Sharing batches between programs would make a program's size,
    which the farm tracks, depend on what had been compiled before it.
    """
    if not kernels:
        return ()
    key = fingerprint(toolchain, kernels)
    if use_cache and (found := cache.fetch(key)):
        return found
    batches = _batches(kernels, cores)
    with ThreadPoolExecutor(len(batches)) as builders:
        code = tuple(builders.map(toolchain.build, batches))
    if use_cache:
        cache.store(key, code)
    return code


def fingerprint(toolchain: Toolchain, kernels: Sequence[Kernel]) -> str:
    """A hash of everything that decides the machine code."""
    source = toolchain.source(sorted(kernels, key=lambda kernel: kernel.name))
    causes = [toolchain.description, toolchain.flags, toolchain.architecture.name]
    return hashlib.sha256(json.dumps([causes, source, included_files(source)]).encode()).hexdigest()


def _batches(kernels: Sequence[Kernel], cores: int) -> list[list[Kernel]]:
    """Kernels of one kind take about as long to build, so each kind is dealt out evenly."""
    tiled = sum(kernel.kind in _TILED_KINDS for kernel in kernels)
    count = max(1, min(cores, tiled + (len(kernels) - tiled) // _LIGHT_KERNELS_IN_A_BATCH))
    ordered = sorted(kernels, key=lambda kernel: (kernel.kind, len(kernel.source), kernel.name))
    return [ordered[first::count] for first in range(count)]
