"""NVIDIA's tiled GEMM for packed weights, which it decodes into the tensor cores' registers.

Its main loop is in `kernels/gpu/gemm/block_main_loop.h`, and its MMA layer is in `block_mma.h`.
"""

import math
from dataclasses import KW_ONLY, dataclass

from compiler.codegen.family import varied
from compiler.codegen.gpu.block_gemv import LANES, UNFUSED_CYCLES, blocks_of
from compiler.codegen.gpu.gemm.multistage import MultistageConfig
from compiler.codegen.gpu.gemm.problem import Problem
from compiler.codegen.gpu.gemm_hooks import GemmHooks
from compiler.hardware.architectures import Architecture, MmaKind
from compiler.ir.gemm import Gemm
from compiler.ir.types import F16, SHORT_FLOATS, U8

_PRODUCER_WARPS = 4
_FP16_DECODE_INSTRUCTIONS = 3.7
_FP32_DECODE_INSTRUCTIONS = 8.4
"""For each weight, with the waits between them. See `DECODES_IN_FP16` in `block_mma.h`."""


@dataclass(frozen=True)
class DecodingMma(MultistageConfig):
    _: KW_ONLY
    packed_bytes: int = 0
    """Those of B in one stage, as `PackedTile` lays them out."""
    decode_instructions: float = _FP32_DECODE_INSTRUCTIONS

    @property
    def main_loop(self) -> str:
        return f"Packed{super().main_loop}"

    @property
    def mma_class(self) -> str:
        return f"Decoding{super().mma_class}"

    def mma_headers(self, hooks: GemmHooks) -> list[str]:
        is_warpgroup = self.mma is MmaKind.WARPGROUP
        return ["gpu/gemm/block_warpgroup_mma.h" if is_warpgroup else "gpu/gemm/block_mma.h"]

    def threads(self, architecture: Architecture) -> int:
        return super().threads(architecture) + _PRODUCER_WARPS * architecture.warp_size

    @property
    def stage_bytes(self) -> int:
        return self.tile_m * self.tile_k_bytes + self.packed_bytes

    def _main_kernel_cycles(self, problem: Problem, architecture: Architecture) -> float:
        """The constants are a least-squares fit to times on an H200, for the packed layers of
        `benchmarks/gemm_shapes.py` compiled with open rows."""
        area = self.tile_m * self.tile_n
        if architecture.tma and self.mma is MmaKind.WARPGROUP:
            products_per_cycle: float = architecture.tma.products_per_cycle
        else:
            mma = architecture.mma_of(self.mma, problem.dtype_name)
            products_per_cycle = 1.37 * mma.products_per_cycle
        average, k_tiles = self.average_blocks(problem, architecture), self.k_tiles(problem)
        blocks, depth = math.ceil(average), self.tile_k_bytes // problem.dtype.itemsize

        loading = self.stage_bytes / architecture.load_bytes_per_cycle
        loading *= 0.68 + 0.85 * average / blocks
        decoding = self.tile_n * depth * self.decode_instructions / LANES
        multiplying = area * depth / products_per_cycle + 0.49 * decoding
        epilogue = area * (0.11 * self.warps_k + problem.epilogue.cycles)
        work = k_tiles * math.hypot(loading, decoding, multiplying) + epilogue
        rounds = -(-blocks // self._occupancy(problem.dtype, architecture))
        fixed = 3050 + UNFUSED_CYCLES * (problem.m == 1)
        return fixed + blocks * work + rounds * (21 * k_tiles + 480)


_CONFIGS = (
    DecodingMma(MmaKind.WARPGROUP, 256, 128, 1, 2, 1, 256, 3, 1),
    DecodingMma(MmaKind.WARPGROUP, 128, 192, 1, 3, 1, 256, 4, 1),
    DecodingMma(MmaKind.WARPGROUP, 128, 128, 1, 2, 1, 256, 4, 1),
    DecodingMma(MmaKind.WARPGROUP, 128, 64, 1, 1, 2, 256, 4, 1),
    DecodingMma(MmaKind.WARPGROUP, 64, 128, 1, 2, 1, 256, 4, 1),
    DecodingMma(MmaKind.WARPGROUP, 64, 64, 1, 1, 2, 512, 4, 1),
    DecodingMma(MmaKind.WARPGROUP, 32, 64, 1, 1, 2, 512, 4, 1),
    DecodingMma(MmaKind.WARP, 128, 128, 1, 8, 1, 128, 4),
    DecodingMma(MmaKind.WARP, 64, 128, 1, 4, 2, 256, 4),
    DecodingMma(MmaKind.WARP, 64, 64, 1, 2, 4, 512, 3),
    DecodingMma(MmaKind.WARP, 64, 32, 1, 1, 8, 512, 4),
    DecodingMma(MmaKind.WARP, 32, 64, 1, 2, 4, 512, 4),
    DecodingMma(MmaKind.WARP, 32, 32, 1, 1, 8, 512, 4),
    DecodingMma(MmaKind.WARP, 32, 16, 1, 1, 8, 1024, 4),
    DecodingMma(MmaKind.WARP, 16, 32, 1, 1, 8, 1024, 3),
    DecodingMma(MmaKind.WARP, 16, 16, 1, 1, 8, 1024, 4),
)


def candidates(gemm: Gemm, problem: Problem, architecture: Architecture) -> list[DecodingMma]:
    """Those that fit the card and the size of the blocks, with as many stages as there is room."""
    if not architecture.has_async_copy or problem.dtype not in SHORT_FLOATS:
        return []
    instructions = {each.kind: each for each in architecture.mma_for(problem.dtype_name)}
    decoding = _FP16_DECODE_INSTRUCTIONS if _decodes_in_fp16(gemm) else _FP32_DECODE_INSTRUCTIONS
    configs = []
    for whole in _CONFIGS:
        if (mma := instructions.get(whole.mma)) and (size := _packed_bytes(whole, gemm)):
            config = varied(whole, packed_bytes=size, decode_instructions=decoding)
            stages = min(config.stages, architecture.shared_bytes // config.stage_bytes)
            config = varied(config, stages=max(stages, 2 + config.mma_in_flight))
            if config.fits(problem, architecture, mma):
                configs.append(config)
    return configs


def _decodes_in_fp16(gemm: Gemm) -> bool:
    op, (_, scales, *zeros) = blocks_of(gemm)
    has_whole_zeros = all(each.storage == U8 for each in zeros)
    return op.bits == 4 and gemm.dtype == scales.storage == F16 and has_whole_zeros


def _packed_bytes(config: DecodingMma, gemm: Gemm) -> int | None:
    """None unless each stage holds whole blocks, or lies within one."""
    op, (_, *per_block) = blocks_of(gemm)
    depth = config.tile_k_bytes // gemm.dtype.itemsize
    block = op.block if op.block < op.k else depth
    if depth % block and block % depth:
        return None
    codebook = per_block.pop().storage.itemsize * 2**op.bits if op.has_codebook else 0
    for_blocks = -(-depth // block) * sum(each.storage.itemsize for each in per_block)
    return config.tile_n * (depth * op.bits // 8 + for_blocks) + codebook
