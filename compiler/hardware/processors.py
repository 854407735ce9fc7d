"""The CPUs that the `cpu` target builds for, and what this machine has."""

import math
import os
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from compiler.hardware import architectures
from compiler.hardware.architectures import Architecture


@dataclass(frozen=True)
class Level:
    """An instruction set. Code for it runs on any machine that has its features."""

    name: str
    machine: str
    vector_bytes: int
    vector_registers: int
    features: str = ""
    """As Linux names them."""
    flags: str = ""

    @property
    def architecture(self) -> Architecture:
        has_byte_dot = "avx512_vnni" in self.features
        return architectures.cpu(self.name, self.vector_bytes, self.vector_registers, has_byte_dot)

    @property
    def is_available(self) -> bool:
        listed = _cpuinfo("flags") or _cpuinfo("Features")
        return self.machine == _machine() and set(self.features.split()) <= set(listed.split())


_AVX2 = "avx2 fma f16c bmi1 bmi2"
_AVX2_FLAGS = "-march=x86-64 -mavx2 -mfma -mf16c -mbmi -mbmi2"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
_AVX512_FLAGS = (
    f"{_AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512"
)

# The best of each machine comes first.
LEVELS = {
    level.name: level
    for level in (
        Level(
            "avx512-vnni",
            "x86_64",
            64,
            32,
            f"{_AVX512} avx512_vnni",
            f"{_AVX512_FLAGS} -mavx512vnni",
        ),
        Level("avx512", "x86_64", 64, 32, _AVX512, _AVX512_FLAGS),
        Level("avx2", "x86_64", 32, 16, _AVX2, _AVX2_FLAGS),
        Level("x86-64", "x86_64", 16, 16, "", "-march=x86-64"),
        Level("neon-dotprod", "aarch64", 16, 32, "asimddp", "-march=armv8.2-a+dotprod"),
        Level("neon", "aarch64", 16, 32),
    )
}
BASELINE = "baseline"
"""Stands for the lowest level of this kind of machine."""


def available_levels() -> list[Level]:
    """Best first. An unknown kind of machine gets whatever its C compiler does by default."""
    known = [level for level in LEVELS.values() if level.is_available]
    return known or [Level(_machine(), _machine(), 16, 16)]


def processor_name() -> str:
    return _cpuinfo("model name") or _machine()


def usable_cores(wanted: int | None = None) -> int:
    """`wanted`, or all, within the affinity mask and the container's quota."""
    mask = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(limit for limit in (wanted, mask or 1, _quota()) if limit is not None))


def _quota() -> int | None:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return None


def _machine() -> str:
    return platform.machine().replace("arm64", "aarch64")


@cache
def _cpuinfo(field: str) -> str:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            pairs = (line.partition(":") for line in lines)
            return next((value.strip() for name, _, value in pairs if name.strip() == field), "")
    except OSError:
        return ""
