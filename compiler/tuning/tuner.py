"""The `Chooser` of `Options.tune`."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from compiler.codegen.family import Family, Variant, by_cost
from compiler.codegen.rendered import FaultSite, RenderedLaunch
from compiler.errors import Category, Error
from compiler.hardware import processors
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.options import Options
from compiler.plan import Kernel
from compiler.runtime.gpu import Gpu
from compiler.schedule.spec import KernelSpec
from compiler.targets import Target
from compiler.toolchains import cache
from compiler.toolchains.build import build, fingerprint
from compiler.tuning.timer import KernelTimer

CANDIDATES = 12
"""How many of the cost model's cheapest are timed."""

_CLEAR_GAIN = 1.02
"""A smaller gain over the cost model's choice may be noise, and is not worth different code."""


class Tuner:
    """Times each kernel's cheapest candidates, and keeps the winner in the disk cache.

    A kernel with open sizes has no one time, so the cost model still chooses for it.
    """

    def __init__(self, target: Target, options: Options) -> None:
        if not (target.architecture and target.architecture.is_gpu and target.is_runnable):
            raise Error(
                Category.DEVICE,
                f"cannot tune for {target.name!r}: tuning times kernels on a GPU of this machine, "
                "so use the target cuda or hip",
            )
        self._target, self._options = target, options
        self._toolchain = target.toolchain()

    def __call__(
        self, family: Family[Any], spec: KernelSpec, architecture: Architecture
    ) -> Sequence[Variant[Any]]:
        configs = family.ranked(spec, architecture)[:CANDIDATES]
        if len(configs) == 1 or any(dims.symbols_of(*node.type.shape) for node in spec.nodes):
            return by_cost(family, spec, architecture)
        candidates = [family.render(spec, config, architecture) for config in configs]
        if not all(_is_fixed(launch) for launches in candidates for launch in launches):
            return by_cost(family, spec, architecture)
        key = self._key(spec, candidates)
        winner = cache.fetch_winner(key) if self._options.cache else None
        if winner is None:
            winner = self._quickest(candidates)
            if self._options.cache:
                cache.store_winner(key, winner)
        return [Variant(configs[winner])]

    def _key(self, spec: KernelSpec, candidates: Sequence[Sequence[RenderedLaunch]]) -> str:
        """It changes with the spec, the card, the toolchain, and the candidates and their code."""
        card = self._target.describe(self._toolchain.description).hardware
        grids = [[(each.kernel.name, each.blocks) for each in launches] for launches in candidates]
        code = fingerprint(self._toolchain, _kernels(candidates))
        return hashlib.sha256(repr((str(spec), card, grids, code)).encode()).hexdigest()

    def _quickest(self, candidates: Sequence[Sequence[RenderedLaunch]]) -> int:
        kernels, cores = _kernels(candidates), processors.usable_cores(self._options.threads)
        code = build(self._toolchain, kernels, cores, use_cache=False)
        with self._gpu.current:
            self._gpu.load(code, kernels)
            timer = KernelTimer(self._gpu)
            times = [timer.microseconds(launches) for launches in candidates]
        return times.index(min(times)) if times[0] > _CLEAR_GAIN * min(times) else 0

    @cached_property
    def _gpu(self) -> Gpu:
        return self._target.open_gpu()


def _is_fixed(launch: RenderedLaunch) -> bool:
    """An open size may be an argument, such as a slice's start, without being in any shape."""
    sizes = (size for size in launch.sizes if not isinstance(size, FaultSite))
    return not dims.symbols_of(launch.blocks, *sizes)


def _kernels(candidates: Sequence[Sequence[RenderedLaunch]]) -> list[Kernel]:
    by_name = {each.kernel.name: each.kernel for launches in candidates for each in launches}
    return list(by_name.values())
