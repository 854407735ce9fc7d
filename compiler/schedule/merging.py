"""Merges neighbouring kernels into one that has several outputs.

Fusion gives each stored value its own kernel. An LSTM's step stores its cell state, and then its
output, which is computed from that state. One kernel can store both. The same goes for a row's sum
and its variance.
"""

from collections.abc import Mapping, Sequence

from compiler.ir import primitives as p
from compiler.ir.graph import Value
from compiler.ir.indexing import Order
from compiler.schedule.fusion import MOST_NODES, POINTWISE, Group, Rows


def merge_neighbours(groups: Sequence[Group], orders: Mapping[Value, Order]) -> list[Group]:
    """`groups` are in the order in which they run."""
    merged: list[Group] = []
    for group in groups:
        if merged and _can_merge(first := merged[-1], group, orders):
            merged[-1] = Group(
                group.root,
                nodes=list(dict.fromkeys([*first.nodes[::-1], *group.nodes[::-1]]))[::-1],
                reads=first.reads | {x: None for x in group.reads if x not in first.outputs},
                rows=_reduced_rows(first),
                other_outputs=first.outputs,
            )
        else:
            merged.append(group)
    return merged


def _reduced_rows(group: Group) -> Rows | None:
    return group.rows if group.reduction else None


def _can_merge(first: Group, second: Group, orders: Mapping[Value, Order]) -> bool:
    if first.anchor or second.anchor or _reduced_rows(first) != _reduced_rows(second):
        return False
    # Kernels over the same rows merge if each stores one value for each row.
    if first.reduction and first.root.shape != first.reduction.outputs[0].shape:
        return False
    if first.root.shape != second.root.shape or orders[first.root] != orders[second.root]:
        return False
    size = sum(len(each.nodes) + len(each.reads) for each in (first, second))
    return size <= MOST_NODES and _reads_in_place(second, first.outputs)


def _reads_in_place(group: Group, values: Sequence[Value]) -> bool:
    """Whether `group` needs of each of `values` only the element at the index that it stores.

    A kernel over rows may use that element anywhere in its own row.
    """
    derived = set(values)
    rows = _reduced_rows(group)
    kinds = (*POINTWISE, p.Reduce) if rows else POINTWISE
    shapes = (group.root.shape, rows.shape) if rows else (group.root.shape,)
    for node in reversed(group.nodes):
        if not derived.isdisjoint(node.inputs):
            if not isinstance(node.op, kinds) or node.outputs[0].shape not in shapes:
                return False
            derived.update(node.outputs)
    return True
