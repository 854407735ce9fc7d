"""The configurations of the GPU's GEMM template, and which of them can compute a given GEMM."""

import dataclasses
from dataclasses import dataclass
from functools import lru_cache

from compiler.hardware.architectures import CHUNK_BYTES, Architecture, MmaKind
from compiler.ir.types import DType, arithmetic_type

STAGING_PAD = 8
"""The elements by which the epilogue pads a row of accumulators in shared memory."""

_MMA_CLASSES = {MmaKind.SIMT: "SimtMma", MmaKind.WARP: "WarpMma", MmaKind.WARPGROUP: "WarpgroupMma"}


@dataclass(frozen=True)
class GemmConfig:
    """The arguments of `GemmConfig` in `kernels/gpu/gemm/gemm.h`, which explains them."""

    mma: MmaKind
    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    warps_k: int
    tile_k_bytes: int
    stages: int
    mma_in_flight: int = 0

    def threads(self, architecture: Architecture) -> int:
        warps = self.warps_m * self.warps_n * self.warps_k
        return warps * architecture.warp_size * (4 if self.mma is MmaKind.WARPGROUP else 1)

    def accumulators_per_thread(self, architecture: Architecture) -> int:
        return self.tile_m * self.tile_n * self.warps_k // self.threads(architecture)

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * self.tile_k_bytes

    def shared_bytes(self, dtype: DType) -> int:
        """The epilogue stages the accumulators in the memory that the main loop has left."""
        accumulators = self.warps_k * self.tile_m * (self.tile_n + STAGING_PAD)
        return max(self.stages * self.stage_bytes, accumulators * arithmetic_type(dtype).itemsize)

    def k_tiles(self, k: int, dtype: DType) -> int:
        return -(-k * dtype.itemsize // self.tile_k_bytes)

    def __str__(self) -> str:
        _, *numbers = dataclasses.astuple(self)
        return f"GemmConfig<{_MMA_CLASSES[self.mma]}, {', '.join(map(str, numbers))}>"


_CONFIGS = (
    GemmConfig(MmaKind.WARPGROUP, 128, 256, 2, 1, 1, 128, 4, 1),
    GemmConfig(MmaKind.WARPGROUP, 128, 192, 2, 1, 1, 128, 5, 1),
    GemmConfig(MmaKind.WARPGROUP, 192, 192, 3, 1, 1, 128, 4, 1),
    GemmConfig(MmaKind.WARPGROUP, 192, 128, 3, 1, 1, 128, 5, 1),
    GemmConfig(MmaKind.WARPGROUP, 128, 128, 2, 1, 1, 128, 6, 1),
    GemmConfig(MmaKind.WARPGROUP, 128, 128, 2, 1, 1, 128, 3),
    GemmConfig(MmaKind.WARPGROUP, 128, 64, 2, 1, 1, 128, 8, 1),
    GemmConfig(MmaKind.WARPGROUP, 64, 64, 1, 1, 2, 128, 6, 1),
    GemmConfig(MmaKind.WARPGROUP, 64, 64, 1, 1, 1, 128, 3),
    GemmConfig(MmaKind.WARPGROUP, 128, 96, 2, 1, 1, 128, 4),
    GemmConfig(MmaKind.WARPGROUP, 128, 64, 2, 1, 1, 128, 4),
    GemmConfig(MmaKind.WARPGROUP, 128, 32, 2, 1, 1, 128, 4),
    GemmConfig(MmaKind.WARPGROUP, 64, 128, 1, 1, 1, 128, 4),
    GemmConfig(MmaKind.WARPGROUP, 64, 96, 1, 1, 1, 128, 5),
    GemmConfig(MmaKind.WARPGROUP, 64, 64, 1, 1, 1, 128, 6),
    GemmConfig(MmaKind.WARPGROUP, 64, 32, 1, 1, 1, 128, 8),
    GemmConfig(MmaKind.WARP, 128, 128, 2, 4, 1, 128, 3),
    GemmConfig(MmaKind.WARP, 128, 64, 2, 2, 1, 128, 3),
    GemmConfig(MmaKind.WARP, 128, 32, 4, 1, 1, 128, 3),
    GemmConfig(MmaKind.WARP, 128, 16, 4, 1, 1, 128, 3),
    GemmConfig(MmaKind.WARP, 64, 64, 2, 2, 1, 128, 4),
    GemmConfig(MmaKind.WARP, 64, 48, 2, 1, 4, 256, 4),
    GemmConfig(MmaKind.WARP, 64, 32, 2, 1, 4, 256, 4),
    GemmConfig(MmaKind.WARP, 32, 48, 1, 1, 8, 512, 4),
    GemmConfig(MmaKind.WARP, 32, 32, 2, 2, 1, 128, 6),
    GemmConfig(MmaKind.WARP, 32, 32, 1, 1, 4, 256, 6),
    GemmConfig(MmaKind.WARP, 32, 32, 1, 1, 8, 512, 3),
    GemmConfig(MmaKind.WARP, 16, 32, 1, 1, 8, 512, 4),
    GemmConfig(MmaKind.WARP, 16, 16, 1, 1, 8, 512, 6),
    GemmConfig(MmaKind.SIMT, 128, 192, 2, 4, 1, 128, 3),
    GemmConfig(MmaKind.SIMT, 128, 128, 2, 2, 1, 128, 3),
    GemmConfig(MmaKind.SIMT, 128, 96, 4, 2, 1, 128, 3),
    GemmConfig(MmaKind.SIMT, 128, 64, 4, 1, 1, 128, 3),
    GemmConfig(MmaKind.SIMT, 128, 32, 4, 1, 1, 128, 3),
    GemmConfig(MmaKind.SIMT, 64, 64, 2, 1, 4, 256, 3),
    GemmConfig(MmaKind.SIMT, 64, 64, 2, 2, 1, 128, 3),
    GemmConfig(MmaKind.SIMT, 64, 48, 2, 1, 4, 256, 3),
    GemmConfig(MmaKind.SIMT, 64, 32, 2, 1, 4, 256, 3),
    GemmConfig(MmaKind.SIMT, 32, 48, 1, 1, 8, 256, 4),
    GemmConfig(MmaKind.SIMT, 32, 32, 1, 1, 8, 256, 4),
    GemmConfig(MmaKind.SIMT, 32, 24, 1, 1, 8, 256, 4),
    GemmConfig(MmaKind.SIMT, 16, 32, 1, 1, 8, 512, 3),
    GemmConfig(MmaKind.SIMT, 16, 16, 1, 1, 8, 512, 3),
)


@lru_cache
def legal_configs(
    architecture: Architecture, dtype: DType, k: int | None, epilogue_lanes: int
) -> tuple[GemmConfig, ...]:
    """The configurations that fit the card and use its quickest instructions for `dtype`.

    Each has no more stages than shared memory can hold and than K, if it is known, can fill.
    """
    instructions = {each.kind: each for each in architecture.mma_for(dtype.name)}
    configs = []
    for config in _CONFIGS:
        if (mma := instructions.get(config.mma)) is None:
            continue
        stages = min(config.stages, architecture.shared_bytes // config.stage_bytes)
        if k is not None:
            stages = min(stages, config.k_tiles(k, dtype) + 1 + config.mma_in_flight)
        config = dataclasses.replace(config, stages=max(stages, 2 + config.mma_in_flight))
        if (
            config.shared_bytes(dtype) <= architecture.shared_bytes
            and config.tile_k_bytes // config.warps_k >= max(mma.k * dtype.itemsize, CHUNK_BYTES)
            and config.tile_n // epilogue_lanes <= config.threads(architecture)
        ):
            configs.append(config)
    return tuple(configs)
