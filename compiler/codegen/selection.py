"""Which kernel family computes a spec."""

from collections.abc import Mapping
from typing import Any

from compiler.codegen.common import roi_align, scatter
from compiler.codegen.cpu import gemm as cpu_gemm
from compiler.codegen.cpu import nests as cpu_nests
from compiler.codegen.cpu import selection as cpu_selection
from compiler.codegen.family import Family
from compiler.codegen.gpu import attention, block_gemm, gemm, nests, nms, scan, sort, windows
from compiler.hardware.architectures import Architecture
from compiler.ir import primitives as p
from compiler.ir.gemm import is_tiled
from compiler.schedule.spec import KernelSpec

_ON_CPU: Mapping[type, Family[Any]] = {
    p.Compact: cpu_selection.COMPACT,
    p.Cumulative: cpu_selection.SCAN,
    p.RoiAlign: roi_align.FAMILY,
    p.Scatter: scatter.FAMILY,
    p.Suppress: cpu_selection.NMS,
    p.TopK: cpu_selection.TOP_K,
}
_ON_GPU: Mapping[type, Family[Any]] = {
    p.Attention: attention.FAMILY,
    p.Compact: scan.COMPACT,
    p.Cumulative: scan.SCAN,
    p.RoiAlign: roi_align.FAMILY,
    p.Scatter: scatter.FAMILY,
    p.Suppress: nms.FAMILY,
    p.TopK: sort.FAMILY,
}


def family_of(spec: KernelSpec, architecture: Architecture) -> Family[Any]:
    anchor, on_gpu = spec.graph.anchor, architecture.is_gpu
    loop_nest: Family[Any] = nests.FAMILY if on_gpu else cpu_nests.FAMILY
    if anchor is None:
        return loop_nest
    if isinstance(anchor.op, p.Conv | p.MatMul) and is_tiled(anchor.op, *anchor.inputs):
        if not on_gpu:
            return cpu_gemm.FAMILY
        return block_gemm.FAMILY if spec.graph.gemm.block_weights else gemm.FAMILY
    if on_gpu and windows.gains_from_coarsening(spec):
        return windows.FAMILY
    return (_ON_GPU if on_gpu else _ON_CPU).get(type(anchor.op), loop_nest)
