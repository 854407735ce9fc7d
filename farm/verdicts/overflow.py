"""Finds the first node whose result is too large for fp16."""

from dataclasses import dataclass

from farm.verdicts.engines import Refused, peaks
from model_zoo import Feed, Model

FP16_MAX = 65504.0

# An fp16 engine stores the operands of these as fp16. Other values may stay in fp32 registers.
_STORED_OPERANDS = {"BatchNormalization", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}


@dataclass(frozen=True)
class Overflow:
    node: str
    operator: str
    peak: float

    def __str__(self) -> str:
        return (
            f"{self.operator} node {self.node!r} is the first to overflow fp16: a value there "
            f"reaches {self.peak:.3g}, and fp16 ends at {FP16_MAX:.0f}. Run this model at bf16 or "
            "fp32, or scale that node's weights or inputs down, and the result up again later."
        )


def first_overflow(
    model: Model, feed: Feed, threads: int | None, *, non_finite: bool
) -> Overflow | None:
    """Follows too large values to a node that stores them, and names the node where they began.

    Failing that, it names the first node with too large a weight or, if the program's outputs were
    `non_finite`, result. A mask, which a huge constant such as -1e9 makes large, does not count.
    """
    try:
        graph, magnitudes = peaks(model, feed, threads)
    except Refused:
        return None
    large = {name: peak for name, peak in magnitudes.items() if peak > FP16_MAX}
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {n.output[0] for n in graph.node if n.op_type in {"Constant", "ConstantOfShape"}}
    masks = constants & large.keys()
    origins: dict[str, Overflow] = {}
    weights: list[Overflow] = []
    for node in graph.node:
        stores, label = node.op_type in _STORED_OPERANDS, node.name or "".join(node.output[:1])
        inherited = next((origins[name] for name in node.input if name in origins), None)
        if stores and inherited:
            return inherited
        if stores:
            huge = (large[name] for name in node.input if name in constants and name in large)
            weights += [Overflow(label, node.op_type, peak) for peak in huge]
        for name in (name for name in node.output if name in large and name not in masks):
            if stores:
                return Overflow(label, node.op_type, large[name])
            if masks.intersection(node.input):
                masks.add(name)
            else:
                origins[name] = inherited or Overflow(label, node.op_type, large[name])
    return next(iter([*weights, *(origins.values() if non_finite else ())]), None)
