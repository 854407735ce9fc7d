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
_EFFORT_OF_A_BATCH = 3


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
    """The longest batch decides, so the hardest kernel goes first, each to the lightest batch."""
    worth = sum(min(kernel.effort, _EFFORT_OF_A_BATCH) for kernel in kernels) // _EFFORT_OF_A_BATCH
    batches: list[list[Kernel]] = [[] for _ in range(max(1, min(cores, worth)))]
    efforts = [0] * len(batches)
    for kernel in sorted(kernels, key=lambda k: (-k.effort, -len(k.source), k.name)):
        lightest = efforts.index(min(efforts))
        batches[lightest].append(kernel)
        efforts[lightest] += kernel.effort
    return batches
