"""The lambdas through which the attention templates reach a kernel's masks and biases."""

from collections.abc import Sequence

from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.body import Body, Term
from compiler.codegen.expressions.context import scalar_weight
from compiler.codegen.expressions.elements import Elements
from compiler.codegen.gpu.gemm_hooks import GemmHooks, VectorHook, cpp_bool
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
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
        if self.op.weight_steps is not None:
            return self.function.float_argument(self.op.scale)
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
        if self._prefetches and self._score(run, left_out=None).loads_in_second_stage:
            run = 1  # An operand's keys are not neighbours in memory, so each needs its own load.
        text = self._key_range() + self._score_hook("score", run, left_out=None)
        if skips_mask := self._may_skip_mask():
            text += self._score_hook("unmasked_score", run, left_out=op.optional_step)
        sizes = map(self.function.size, (gemm.batches, gemm.m, gemm.n, self._heads_together()))
        settings = ", ".join(
            [*(f"(int){n}" for n in sizes), self.scale, cpp_bool(op.zero_if_masked)]
        )
        hooks = f"key_range, score, {'unmasked_score' if skips_mask else 'score'}"
        problem = f"attention::make_problem<{run}>({{{settings}}}, {hooks})"
        if op.weight_steps is not None:
            self.function.include("gpu/attention/quantised_softmax.h")
            steps = ", ".join(map(self.function.float_argument, op.weight_steps))
            problem = f"attention::with_quantised_weights({problem}, {steps})"
        return f"{text}  auto problem = {problem};\n"

    @property
    def _prefetches(self) -> bool:
        """Whether the main loop loads the operands of `score` into registers, a tile ahead."""
        return not self.context.architecture.has_async_copy

    def _may_skip_mask(self) -> bool:
        """A loop that prefetches has room for the operands of only one hook."""
        if self.op.optional_step is None:
            return False
        rest = (x for _, others in self._steps(self.op.optional_step) for x in others)
        return not self._prefetches or all(x.size == 1 for x in rest)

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

    def _steps(self, left_out: int | None) -> list[tuple[p.ScoreStep, Sequence[Value]]]:
        """The model's operations on the scores, apart from the step whose number is `left_out`."""
        numbered = enumerate(self.op.steps_with_operands(self.gemm.node.inputs))
        return [step for number, step in numbered if number != left_out]

    def _score_hook(self, name: str, run: int, left_out: int | None) -> str:
        if not self._steps(left_out):
            return f"  attention::PlainScores {name};\n"
        body = self._score(run, left_out).text()
        return f"  auto {name} = [=](ix batch, ix row, ix vector) {{\n{body}  }};\n"

    def _step_operand(self, hook: VectorHook, x: Value) -> Term:
        """A quantiser's parameters are arguments, so that all the layers share one kernel."""
        number = scalar_weight(x) if self.op.weight_steps and x.dtype == F32 else None
        if number is not None:
            return hook.elements.argument(x, number.item())
        return hook.elements.at(x, aligned(hook.index, x))

    def _score(self, run: int, left_out: int | None) -> Body:
        """It loads the steps' operands, and returns a lambda that applies the steps."""
        with self.vector_hook(self.gemm.n, run) as hook:
            body, score = hook.elements.body, hook.accumulator
            body.second_stage = hook.scope
            hook.scope.header = f"return [=]({hook.pack}& accumulators)"
            for step, others in self._steps(left_out):
                operands = [self._step_operand(hook, x) for x in others]
                fast = scalars.FAST_MATH.get(step.op) if self.gemm.dtype in SHORT_FLOATS else None
                template = fast or hook.elements.operation(step.op, F32)
                score = body.let("float", template, *step.arrange(score, operands))
            lane = "l" if run > 1 else 0
            body.write(f"accumulators.v[{lane}] = {{}};", score, scope=hook.scope)
        body.top.items.append(";")
        return body
