"""RoiAlign. A unit is one bin of one box, with lanes over channels, which share its taps."""

from contextlib import ExitStack

from compiler.codegen.common.builder import KernelBuilder, vector_width
from compiler.codegen.expressions.accumulators import Accumulator
from compiler.codegen.expressions.body import Term
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.elements import Elements
from compiler.codegen.expressions.memory import store
from compiler.codegen.family import fixed_family
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import Architecture
from compiler.ir import primitives as p
from compiler.ir.dims import MAX_SIZE, Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.schedule.spec import KernelSpec

_TYPICAL_TAPS = 16


def render(spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
    context = KernelContext(spec, architecture)
    root, op = context.graph.root, context.graph.root.op
    assert isinstance(op, p.RoiAlign)
    x, _, images = root.inputs
    order = context.layouts.orders[root]
    width = vector_width(context, root.shape[order[-1]])
    kernel = KernelBuilder(context, root.size // width, width * _TYPICAL_TAPS)
    body, elements = kernel.body, kernel.elements
    with kernel.vector(root.shape, order, width) as (scope, index):
        box, channel, *numbers = index
        image = elements.position(root, images, (box,), 0, True)
        bins = [_bin(elements, root, box, axis, number) for axis, number in enumerate(numbers)]
        total = Accumulator(body, scope, op.op, root.dtype)
        with ExitStack() as loops:
            inner, taps, places = scope, [], []
            for each, size in zip(bins, x.shape[2:], strict=True):
                count = 2 * op.ratio or body.variable(body.let("ix", "{}.taps", each), MAX_SIZE)
                inner, tap = loops.enter_context(body.loop(inner, count))
                operands = each, body.index(tap), body.index(size)
                taps.append(body.let("Tap", "tap_of({}, {}, {})", *operands))
                places.append(body.variable(body.let("ix", "{}.index", taps[-1]), size))
            exists = body.less(0, x.size)
            element = elements.at(x, (image, channel, *places), exists)
            element = elements.choose(exists, element, elements.literal(0, x))
            weight = body.let("float", "{}.weight * {}.weight", *taps)
            total.add(inner, body.let(element.ctype, "{} * {}", weight, element))
        scale = body.let("float", "1 / ({}.count * {}.count)" if op.op is Op.ADD else "1", *bins)
        pooled, template = total.result(), "{}.taps && {}.taps ? {} * {} : 0"
        result = body.let(pooled.ctype, template, *bins, pooled, scale)
        store(body, scope, context.buffer(root), context.layouts.offset(root, index), result)
    return [kernel.launch("pool", "sampling.h")]


def _bin(elements: Elements, root: Value, box: Dim, axis: int, number: Dim) -> Term:
    assert isinstance(root.op, p.RoiAlign)
    body, (x, spans, _) = elements.body, root.inputs
    start, extent = (elements.at(spans, (box, at)) for at in (axis, 2 + axis))
    integers = number, root.op.bins[axis], root.op.ratio, x.shape[2 + axis]
    template = "bin_of({}, {}, {}, {}, {}, {})"
    return body.let("Bin", template, start, extent, *map(body.index, integers))


FAMILY = fixed_family("roi align", render)
