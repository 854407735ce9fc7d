"""The lambdas through which the attention templates reach a kernel's masks and biases."""

from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.body import Body
from compiler.codegen.expressions.elements import Elements
from compiler.codegen.gpu.gemm_hooks import GemmHooks, cpp_bool
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.indexing import aligned
from compiler.ir.types import F32, SHORT_FLOATS

OUTPUT_RUN = 4
"""The neighbouring channels that the epilogue takes at once, as in `gpu/attention/mma.h`."""

_CACHED_BYTES = 16 << 20
"""The keys and values that blocks can share through the L2 cache at one time."""


class AttentionHooks(GemmHooks):
    """Each method that returns statements defines local variables of the kernel."""

    @property
    def op(self) -> p.Attention:
        assert isinstance(self.gemm.node.op, p.Attention)
        return self.gemm.node.op

    @property
    def v_size(self) -> Dim:
        return self.gemm.node.inputs[2].shape[-1]

    @property
    def scale(self) -> str:
        return scalars.literal(self.op.scale, F32)

    def queries(self) -> str:
        """Defines `q` alone, for a kernel that has K and V as tensor maps."""
        return f"  auto q = {self._operand(self.gemm.operands()[0])};\n"

    def result_epilogue(self) -> str:
        return self.epilogue(self.v_size, OUTPUT_RUN)

    def problem(self, key_run: int) -> str:
        """Defines `problem`. A lane holds the scores of `key_run` neighbouring keys."""
        gemm, op = self.gemm, self.op
        run = next(n for n in (4, 2, 1) if n <= key_run and dims.is_multiple(gemm.n, n))
        text = self._key_range() + self._score("score", run, left_out=None)
        if op.optional_step is not None:
            text += self._score("unmasked_score", run, left_out=op.optional_step)
        sizes = map(self.function.size, (gemm.batches, gemm.m, gemm.n, self._heads_together()))
        settings = ", ".join(
            [*(f"(int){n}" for n in sizes), self.scale, cpp_bool(op.zero_if_masked)]
        )
        hooks = f"key_range, score, {'score' if op.optional_step is None else 'unmasked_score'}"
        return f"{text}  auto problem = attention::make_problem<{run}>({{{settings}}}, {hooks});\n"

    def _heads_together(self) -> Dim:
        """Without key ranges all tiles of queries take equally long, so heads go one by one.

        A card with several dies deals blocks to them in turn. It takes a multiple of that many
        heads, so that each head's keys and values stay in the L2 cache of one die.
        """
        gemm, dies = self.gemm, self.context.architecture.dies
        if not self.op.has_key_ranges:
            return dies
        head_bytes = dims.maximum(gemm.n, 1) * (gemm.k + self.v_size) * gemm.dtype.itemsize
        return dies * dims.maximum(_CACHED_BYTES // dies // head_bytes, 1)

    def _key_range(self) -> str:
        gemm, body = self.gemm, Body(self.function)
        if not self.op.has_key_ranges:
            return "  attention::AllKeys key_range;\n"
        batch, row = body.parameter("batch", gemm.batches), body.parameter("row", gemm.m)
        index, elements = gemm.index_in_result(batch, row, 0), Elements(self.context, body)
        first, end, *needs_mask = (
            elements.at(x, aligned(index, x)).text for x in self.op.key_ranges(gemm.node.inputs)
        )
        fields = ", ".join([first, end, *(f"(bool){each}" for each in needs_mask)])
        return (
            f"  auto key_range = [=](ix batch, ix row) {{\n"
            f"{body.text()}  return attention::KeyRange{{{fields}}};\n  }};\n"
        )

    def _score(self, name: str, run: int, left_out: int | None) -> str:
        """The model's operations on the scores, apart from the step whose number is `left_out`."""
        numbered = enumerate(self.op.steps_with_operands(self.gemm.node.inputs))
        steps = [step for number, step in numbered if number != left_out]
        if not steps:
            return f"  attention::PlainScores {name};\n"
        with self.vector_hook(self.gemm.n, run) as hook:
            body, score = hook.elements.body, hook.accumulator
            for step, others in steps:
                operands = [hook.elements.at(x, aligned(hook.index, x)) for x in others]
                fast = scalars.FAST_MATH.get(step.op) if self.gemm.dtype in SHORT_FLOATS else None
                template = fast or scalars.operation(step.op, F32)
                score = body.let("float", template, *step.arrange(score, operands))
            lane = "l" if run > 1 else 0
            body.write(f"accumulators.v[{lane}] = {{}};", score, scope=hook.scope)
        return hook.definition(name)
