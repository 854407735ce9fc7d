"""Merges neighbouring elementwise kernels into one that has several outputs.

Fusion gives each stored value its own kernel. An LSTM's step stores its cell state, and then its
output, which is computed from that state. One kernel can store both.
"""

from collections.abc import Mapping, Sequence

from compiler.ir.graph import Value
from compiler.ir.indexing import Order
from compiler.schedule.fusion import MOST_NODES, POINTWISE, Group


def merge_neighbours(groups: Sequence[Group], orders: Mapping[Value, Order]) -> list[Group]:
    """`groups` are in the order in which they run."""
    merged: list[Group] = []
    for group in groups:
        if merged and _can_merge(first := merged[-1], group, orders):
            merged[-1] = Group(
                group.root,
                nodes=list(dict.fromkeys([*first.nodes[::-1], *group.nodes[::-1]]))[::-1],
                reads=first.reads | {x: None for x in group.reads if x not in first.outputs},
                other_outputs=first.outputs,
            )
        else:
            merged.append(group)
    return merged


def _can_merge(first: Group, second: Group, orders: Mapping[Value, Order]) -> bool:
    if any(each.anchor or each.reduction for each in (first, second)):
        return False
    if first.root.shape != second.root.shape or orders[first.root] != orders[second.root]:
        return False
    size = sum(len(each.nodes) + len(each.reads) for each in (first, second))
    return size <= MOST_NODES and _reads_in_place(second, first.outputs)


def _reads_in_place(group: Group, values: Sequence[Value]) -> bool:
    """Whether `group` needs of each of `values` only the element at the index that it stores."""
    derived = set(values)
    for node in reversed(group.nodes):
        if not derived.isdisjoint(node.inputs):
            if not isinstance(node.op, POINTWISE) or node.outputs[0].shape != group.root.shape:
                return False
            derived.update(node.outputs)
    return True
