"""Target names, and the toolchain and the device that each stands for on this machine."""

import dataclasses
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from compiler.errors import Category, Error
from compiler.hardware import processors
from compiler.hardware.architectures import GPUS, Architecture, Vendor
from compiler.runtime import cuda
from compiler.runtime.cpu import Cpu
from compiler.runtime.device import Device
from compiler.runtime.driver import Card
from compiler.runtime.gpu import Gpu
from compiler.toolchains.c import CCompiler
from compiler.toolchains.nvrtc import Nvrtc, check_driver
from compiler.toolchains.toolchain import Toolchain

_CPU_VARIABLE = "FARM_CPU"


class Family(StrEnum):
    REF = auto()
    CPU = auto()
    CUDA = auto()
    HIP = auto()
    SIM = auto()
    AUTO = auto()


_VENDORS = {Family.CUDA: Vendor.NVIDIA, Family.HIP: Vendor.AMD}


@dataclass(frozen=True)
class TargetInfo:
    name: str
    """As it was asked for, with `auto` resolved."""
    arch: str
    hardware: str
    runnable: bool
    """False where it only compiles."""
    gpu: bool
    """Whether running it takes a GPU."""
    toolchain: str
    driver: str | None


@dataclass(frozen=True)
class Target:
    family: Family
    architecture: Architecture | None
    """None for `ref`."""
    name: str
    card: Card | None = None

    @property
    def is_runnable(self) -> bool:
        return self.family not in _VENDORS or self.card is not None

    def toolchain(self) -> Toolchain:
        assert self.architecture
        if self.family is Family.CPU:
            return CCompiler(_level(self.architecture.name))
        if self.family is Family.CUDA:
            return Nvrtc(self.architecture)
        if self.family is Family.HIP:
            from compiler.toolchains.hiprtc import Hiprtc

            return Hiprtc(self.architecture)
        from compiler.toolchains.simulator import Simulator

        return Simulator(self.architecture)

    def open_device(self, threads: int) -> Device:
        assert self.architecture
        if self.family is Family.CPU:
            return Cpu(threads)
        if self.family is Family.SIM:
            from compiler.runtime.sim import SimulatedGpu

            return SimulatedGpu(self.architecture)
        return self.open_gpu()

    def open_gpu(self) -> Gpu:
        """A device for bare launches. A simulated one knows nothing of a plan's buffers."""
        assert self.architecture
        if self.family is Family.CUDA:
            return Gpu(cuda.CudaDriver())
        if self.family is Family.HIP:
            from compiler.runtime.hip import HipDriver

            return Gpu(HipDriver())
        from compiler.runtime.sim import SimDriver

        return Gpu(SimDriver(self.architecture))

    def describe(self, toolchain: str) -> TargetInfo:
        arch = self.architecture.name if self.architecture else "numpy"
        if self.card:
            hardware = self.card.name
        elif self.family in (Family.REF, Family.CPU):
            hardware = processors.processor_name()
        else:
            hardware = f"{arch} ({'simulated' if self.is_runnable else 'compile only'})"
        driver = self.card.driver_version if self.card else None
        has_card = self.card is not None
        return TargetInfo(self.name, arch, hardware, self.is_runnable, has_card, toolchain, driver)

    def toolchain_description(self) -> str:
        if self.family is Family.REF:
            return f"NumPy {np.__version__}"
        return self.toolchain().description


def check_target(name: str) -> None:
    """Raises `ValueError` unless `name` is a target. It looks at no device."""
    _parse(name)


def describe_target(name: str) -> TargetInfo:
    """What `name` means on this machine. Raises `Error` if its device or toolchain is missing."""
    target = resolve(name)
    if target.family is Family.CUDA and target.card:
        check_driver(target.card.driver_version)
    return target.describe(target.toolchain_description())


def _parse(name: str) -> tuple[Family, str]:
    prefix, colon, arch = str(name).partition(":")
    if prefix not in list(Family):
        raise ValueError(
            f"unknown target {name!r}: use ref, cpu, cuda, hip or auto, "
            "or name an architecture as in cuda:sm_90, hip:gfx942 or sim:gfx942"
        )
    family = Family(prefix)
    if family in (Family.REF, Family.AUTO):
        if colon:
            raise ValueError(f"unknown target {name!r}: {family} takes no architecture")
    elif (colon or family is Family.SIM) and arch not in (known := _architectures(family)):
        raise ValueError(
            f"unknown target {name!r}: after `{family}:` use one of {', '.join(known)}"
        )
    return family, arch


def _architectures(family: Family) -> list[str]:
    if family is Family.CPU:
        return [*processors.LEVELS, processors.BASELINE]
    return [name for name, gpu in GPUS.items() if gpu.vendor is _VENDORS.get(family, gpu.vendor)]


def resolve(name: str) -> Target:
    family, arch = _parse(name)
    if family is Family.AUTO:
        return _best()
    if family is Family.REF:
        return Target(family, None, name)
    if family is Family.CPU:
        return Target(family, _level(arch or os.environ.get(_CPU_VARIABLE)).architecture, name)
    if arch:
        return Target(family, GPUS[arch], name)
    card = _card_finder(family)()
    return Target(family, _architecture_of(card), name, card)


def resolve_saved(saved: TargetInfo) -> Target:
    """Where code that was built for `saved` runs here. It needs no toolchain."""
    family = Family(saved.name.partition(":")[0])
    if family is Family.CPU:
        return Target(family, _level(saved.arch).architecture, saved.name)
    if family not in _VENDORS:
        return resolve(saved.name)
    target = resolve(family.value)
    assert target.card
    if target.card.architecture != saved.arch:
        message = f"this machine's {target.card.name} is {target.card.architecture}"
        raise Error(Category.DEVICE, message)
    return target


def _best() -> Target:
    for family in (Family.CUDA, Family.HIP, Family.CPU):
        with suppress(Error):
            target = resolve(family.value)
            target.toolchain()
            return target
    return resolve(Family.REF.value)


def _level(name: str | None) -> processors.Level:
    levels = processors.available_levels()
    if not name or name == processors.BASELINE:
        return levels[-1] if name else levels[0]
    for level in levels:
        if level.name == name:
            return level
    offered = ", ".join(level.name for level in levels)
    raise Error(Category.DEVICE, f"this processor has no {name!r}; it has {offered}")


def _card_finder(family: Family) -> Callable[[], Card]:
    if family is Family.CUDA:
        return cuda.find_card
    from compiler.runtime import hip

    return hip.find_card


def _architecture_of(card: Card) -> Architecture:
    """An NVIDIA card that is not listed has what the one before it has. AMD's differ too much."""
    known = GPUS.get(card.architecture)
    if known is None and card.architecture.startswith("sm_"):
        number = int(card.architecture.removeprefix("sm_"))
        earlier = (GPUS.get(f"sm_{each}") for each in range(number, 0, -1))
        known = next(filter(None, earlier), None)
    if known is None:
        message = f"the {card.name} is {card.architecture}; supported are {', '.join(GPUS)}"
        raise Error(Category.DEVICE, message)
    return dataclasses.replace(known, name=card.architecture, multiprocessors=card.multiprocessors)
