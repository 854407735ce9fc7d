"""The passes, in the order in which they run. A new one is a file here and a line in the list."""

from collections.abc import Callable

from compiler.errors import Category, Error
from compiler.hardware.architectures import Architecture
from compiler.ir.graph import Graph
from compiler.ir.missed import MissedFastPaths
from compiler.ir.precision import PRECISIONS
from compiler.ir.text import format_graph
from compiler.ir.verify import verify
from compiler.options import Options
from compiler.passes.algebra import simplify_algebra
from compiler.passes.alignment import align_contractions
from compiler.passes.attention import recognise_attention
from compiler.passes.branch_inputs import reshape_inside_branches
from compiler.passes.byte_products import multiply_bytes
from compiler.passes.expansion import expand_primitives
from compiler.passes.explicit_casts import obey_explicit_casts
from compiler.passes.gates import split_gated_products
from compiler.passes.integers import shorten_integer_products
from compiler.passes.loops import count_on_the_host, stack_what_loops_append
from compiler.passes.mixing import transpose_turned_matmuls, unroll_tiny_matmuls
from compiler.passes.packed_weights import widen_weights_in_kernels
from compiler.passes.precision import choose_precision
from compiler.passes.qdq import multiply_quantised_integers
from compiler.passes.quantiser_scales import fold_quantiser_scales
from compiler.passes.reads import read_at_the_source
from compiler.passes.requantisation import drop_requantisation
from compiler.passes.rewriting import PassContext
from compiler.passes.rounded_states import carry_rounded_states
from compiler.passes.shared_heads import stack_queries_of_shared_heads
from compiler.passes.siblings import merge_sibling_matmuls
from compiler.passes.signedness import choose_byte_signs
from compiler.passes.split_k import split_long_matmuls
from compiler.passes.splitting import split_long_reductions
from compiler.passes.strides import fold_strides_into_channels
from compiler.passes.tiny_weights import scale_up_tiny_weights
from compiler.passes.variance import take_variances_in_one_pass
from compiler.passes.weights import fold_into_weights
from compiler.passes.widening import widen_short_floats

Pass = Callable[[Graph, PassContext], Graph]

_ALWAYS: tuple[Pass, ...] = (obey_explicit_casts,)
"""These record what the model asks for before any rewrite can hide it. They cannot be left out."""

_PIPELINE: tuple[Pass, ...] = (
    drop_requantisation,
    multiply_quantised_integers,
    simplify_algebra,
    fold_into_weights,
    merge_sibling_matmuls,
    split_gated_products,
    recognise_attention,
    stack_queries_of_shared_heads,
    unroll_tiny_matmuls,
    scale_up_tiny_weights,
    fold_strides_into_channels,
    count_on_the_host,
    read_at_the_source,
    stack_what_loops_append,
    reshape_inside_branches,
    take_variances_in_one_pass,
    split_long_reductions,
    widen_short_floats,
    fold_quantiser_scales,
    choose_byte_signs,
    multiply_bytes,
    shorten_integer_products,
    widen_weights_in_kernels,
    expand_primitives,
    align_contractions,
    choose_precision,
    transpose_turned_matmuls,
    carry_rounded_states,
    split_long_matmuls,
)

_REQUIRED = (expand_primitives, align_contractions, choose_precision, split_long_matmuls)

ORDER = tuple(each.__name__ for each in _PIPELINE)
"""The passes of both lists below, in the order in which they run."""

PASSES = tuple(each.__name__ for each in _PIPELINE if each not in _REQUIRED)
"""The passes that can be left out."""

REQUIRED_PASSES = tuple(name for name in ORDER if name not in PASSES)
"""The passes without which kernels cannot be generated, or would not be accurate."""


def optimize(
    graph: Graph,
    precision: str,
    architecture: Architecture | None,
    options: Options,
    missed: MissedFastPaths | None = None,
) -> Graph:
    """`architecture` is None for the `ref` target. The passes add to `missed`."""
    context = PassContext(PRECISIONS[precision], architecture, missed or MissedFastPaths())
    for number, run in enumerate((*_ALWAYS, *_PIPELINE)):
        name = run.__name__
        if name in options.skip_passes:
            if name in REQUIRED_PASSES:
                break
            continue
        try:
            # The old graph holds weights, so it is kept only for the verifier.
            before, graph = graph if options.verify else None, run(graph, context)
            # Most passes find nothing to do, and return the graph that was verified already.
            if options.verify and (graph is not before or run in _ALWAYS):
                verify(graph, before)
        except Error as error:
            error.pass_name = name
            raise
        except MemoryError:
            raise
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            raise Error(Category.INTERNAL, message, pass_name=name) from error
        if options.dump:
            options.dump.mkdir(parents=True, exist_ok=True)
            (options.dump / f"{number:02}-{name}.txt").write_text(format_graph(graph), "utf-8")
    return graph
