"""Products on a GPU: the hooks for `kernels/gpu/gemm.h` and `kernels/gpu/attention.h`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from compiler.codegen import scalars
from compiler.codegen.body import Body, Scope, Term
from compiler.codegen.context import Context
from compiler.codegen.elements import Elements
from compiler.codegen.function import Function
from compiler.codegen.nests import gpu_width
from compiler.codegen.tilings import Sums, choose_tilings
from compiler.hardware.architectures import CHUNK_BYTES
from compiler.hardware.attention import ATTENTION_ROWS, attention_keys, attention_tile
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.gemm import Gemm, Operand
from compiler.ir.indexing import Index, aligned
from compiler.plan import Launch
from compiler.schedule.fusion import Group, is_weight

_LARGEST_TILE = 4096
"""The templates round their sizes up to whole tiles, none of which is longer than this."""


def generate_gpu_gemm(context: Context, group: Group) -> list[Launch]:
    hooks, architecture = _Hooks(context, group), context.architecture
    gemm, function = hooks.gemm, hooks.function
    lanes = gpu_width(group, gemm.n)
    text = hooks.operands("left", "right") + hooks.epilogue(gemm.n, lanes)
    chunks = gemm.k * gemm.dtype.itemsize // CHUNK_BYTES
    sizes = ", ".join(map(function.size, (gemm.m, gemm.n, chunks)))
    weights = _flag(is_weight(gemm.node.inputs[1]))
    launches = []
    for tiling, enabled in choose_tilings(architecture, gemm, lanes):
        down = dims.ceil_div(gemm.m, tiling.rows)
        across = dims.ceil_div(gemm.n, tiling.columns)
        launches.append(
            function.launch(
                "conv" if isinstance(gemm.node.op, p.Conv) else "matmul",
                f"{text}  gemm<{tiling}, {lanes}, {weights}>(left, right, {sizes}, finish);\n",
                gemm.batches * down * across * enabled,
                threads=tiling.threads(architecture),
                shared_bytes=tiling.shared_bytes(gemm.dtype),
                headers=["gpu/gemm.h", *["gpu/group_sums.h"] * (tiling.sums is Sums.GROUP)],
                takes_turn=True,
                is_template=True,
                # Each of a thread's sums has its own instructions.
                effort=3 + tiling.sums_per_thread(architecture) // 16,
            )
        )
    return launches


def generate_attention(context: Context, group: Group) -> list[Launch]:
    hooks, architecture = _Hooks(context, group), context.architecture
    gemm, function = hooks.gemm, hooks.function
    op, width = gemm.node.op, gemm.node.inputs[2].shape[-1]
    assert isinstance(op, p.Attention)
    lanes = next(n for n in (4, 2, 1) if dims.is_multiple(gemm.n, n))
    text = hooks.operands("q", "k", "v") + hooks.score(lanes) + hooks.epilogue(width, 8)
    waves, keys = ATTENTION_ROWS // 16, attention_keys(architecture)
    settings = f"{waves}, {keys}, {gemm.k}, {width}, {lanes}, {_flag(op.zero_if_masked)}"
    sizes = ", ".join(map(function.size, (gemm.m, gemm.n)))
    launch = function.launch(
        "attention",
        f"{text}  attention<{settings}>(q, k, v, {sizes}, score, finish);\n",
        gemm.batches * dims.ceil_div(gemm.m, ATTENTION_ROWS),
        threads=waves * architecture.warp_size,
        shared_bytes=attention_tile(architecture, gemm.k, width) or 0,
        headers=["gpu/attention.h"],
        takes_turn=True,
        is_template=True,
        effort=7,
    )
    return [launch]


def _flag(value: bool) -> str:
    return str(value).lower()


class _Hooks:
    """Each method gives the definitions of local variables of the kernel."""

    def __init__(self, context: Context, group: Group) -> None:
        assert group.anchor is not None
        self.context, self.group = context, group
        self.gemm = Gemm(group.anchor)
        self.function: Function = context.function(group)
        sizes = self.gemm.m, self.gemm.n, self.gemm.k
        self.function.limit(*(size + _LARGEST_TILE for size in sizes))

    def operands(self, *names: str) -> str:
        named = zip(names, self.gemm.operands(), strict=True)
        return "".join(f"  auto {name} = {self._operand(each)};\n" for name, each in named)

    def _operand(self, operand: Operand) -> str:
        """Splits an element's address into what its row gives and what its depth gives."""
        function, chunk = self.function, CHUNK_BYTES // self.gemm.dtype.itemsize
        by_row, by_depth = Body(function), Body(function)
        index = operand.index_at(
            by_row.parameter("batch", self.gemm.batches),
            by_row.parameter("row", operand.rows),
            by_depth.parameter("chunk", dims.product(operand.k_shape) // chunk) * chunk,
        )
        source, offset = self.context.layouts.address(operand.value, index)
        row_parts, depth_parts = [], []
        for whole in (offset, *(index[axis] for axis in operand.padded_axes)):
            terms = [c * dims.product(monomial) for monomial, c in dims.terms_of(whole)]
            depth_parts.append(sum(term for term in terms if not by_depth.is_fixed(term)))
            row_parts.append(whole - depth_parts[-1])
            assert by_row.is_fixed(depth_parts[-1]), "the layout left a row and a depth entangled"
        function.indices.include(
            by_row.magnitude(row_parts[0]) + by_depth.magnitude(depth_parts[0])
        )
        place = f"Place<ix, {len(operand.padded_axes)}>"
        limits = ", ".join(
            f"(i32){function.size(operand.value.shape[i])}" for i in operand.padded_axes
        )
        return (
            f"operand({function.buffer(self.context.buffer(source))},\n"
            f"  [=](ix batch, ix row) {{\n{_returning(by_row, place, row_parts)}  }},\n"
            f"  [=](ix chunk) {{\n{_returning(by_depth, place, depth_parts)}  }},\n"
            f"  {place}{{0, {{{limits}}}}})"
        )

    def epilogue(self, columns: Dim, lanes: int) -> str:
        with self._run(columns, lanes) as run:
            run.elements.finish(run.scope, run.index, run.sums)
        return run.definition("finish")

    def score(self, lanes: int) -> str:
        with self._run(self.gemm.n, lanes) as run:
            factors = self.gemm.node.inputs[3:]
            scale, shift = (run.elements.at(x, aligned(run.index, x)) for x in factors)
            run.elements.body.write(
                "{0} = {0} * {1} + {2};", run.sums, scale, shift, scope=run.scope
            )
        return run.definition("score")

    @contextmanager
    def _run(self, columns: Dim, lanes: int) -> Iterator["_Run"]:
        body, ctype = Body(self.function), scalars.computed_as(self.gemm.dtype)
        batch = body.parameter("batch", self.gemm.batches)
        row = body.parameter("row", self.gemm.m)
        with body.block(body.top) as scope:
            column = body.parameter("run", columns // lanes) * lanes + body.add_lanes(scope, lanes)
            sums = Term(f"sums.v[{'l' if lanes > 1 else 0}]", ctype, scope, varies=lanes > 1)
            index = self.gemm.index_in_result(batch, row, column)
            yield _Run(Elements(self.context, self.group, body), scope, index, sums, lanes)


@dataclass(frozen=True)
class _Run:
    """A hook that is given the sums of a few neighbouring columns of one row."""

    elements: Elements
    scope: Scope
    index: Index
    sums: Term
    lanes: int

    def definition(self, name: str) -> str:
        parameters = f"ix batch, ix row, ix run, Pack<{self.sums.ctype}, {self.lanes}>& sums"
        return f"  auto {name} = [=]({parameters}) {{\n{self.elements.body.text()}  }};\n"


def _returning(body: Body, place: str, parts: list[Dim]) -> str:
    offset, *at = (body.index(part).text for part in parts)
    coordinates = ", ".join(f"(i32){each}" for each in at)
    return f"{body.text()}  return {place}{{{offset}, {{{coordinates}}}}};\n"
