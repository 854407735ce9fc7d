"""Rewrites of a finished random model that keep its results but hide facts from the compiler.

Afterwards sizes come from data, constants come from inputs, and nodes lie in branches and loops.
"""

import numpy as np
from onnx import TensorProto, helper

from tests.compiler.differential.draft import BOOL, F32, FEEDS, I64, Tensor, declared, names_used


def disguise(g, outputs):
    """`outputs` are the tensors that must keep their names."""
    cursor = _Cursor(g, outputs)
    for _ in range(g.choice(1, 2, 3, 5)):
        g.choice(*_DISGUISES)(cursor)


class _Cursor:
    """A position between two nodes of the model, at which new nodes are inserted."""

    def __init__(self, g, outputs):
        self.g = g
        self.tensors = {x.name: x for x in (*g.pool, *g.constants)}
        self.outputs = {x.name for x in outputs}
        self.at = 0

    def move(self):
        """Moves to just before a random node, and returns that node."""
        self.at = self.g.random.randrange(len(self.g.nodes))
        return self.g.nodes[self.at]

    def add(self, operator, *inputs, outputs=None, **attributes):
        node = helper.make_node(operator, inputs, outputs or [self.g.name()], **attributes)
        self.g.nodes.insert(self.at, node)
        self.at += 1
        return node.output[0]

    def constant(self, contents, dtype=I64):
        return self.g.constant(contents, dtype).name

    def fed(self, array):
        arrays = [np.asarray(array)] * FEEDS
        self.g.inputs.append(Tensor(self.g.name(), arrays, arrays, True))
        return self.g.inputs[-1].name

    def earlier(self):
        names = (name for node in self.g.nodes[: self.at] for name in node.output)
        return [self.tensors[name] for name in names if name in self.tensors]

    def hidden(self, integers):
        """Adds a zero that is computed at run time, so that the integers are no longer constant."""
        earlier = self.earlier()
        if not earlier or self.g.chance(0.3):
            return self.add("Add", integers, self.fed(np.int64(0)))
        x = self.add("Cast", self.g.choice(*earlier[-3:]).name, to=TensorProto.FLOAT)
        negative = self.add("Less", self.add("ReduceL1", x, keepdims=0), self.constant(-1, F32))
        return self.add("Add", integers, self.add("Cast", negative, to=TensorProto.INT64))

    def change_operand(self, change):
        """Replaces one operand of a random node. `change` returns its replacement, or None."""
        node = self.move()
        known = [i for i, name in enumerate(node.input) if name in self.tensors]
        for index in self.g.random.sample(known, len(known)):
            if name := change(self.tensors[node.input[index]]):
                node.input[index] = name
                return

    def cut(self):
        """Removes consecutive nodes if it can. Returns them, and their results that are used."""
        self.move()
        nodes, end = self.g.nodes, self.at + self.g.choice(1, 2, 4, 8, 16)
        needed = {*self.outputs, *(name for node in nodes[end:] for name in names_used(node))}
        run = nodes[self.at : end]
        names = [name for node in run for name in node.output if name in needed]
        if not names or not all(name in self.tensors for name in names):
            return [], []
        del nodes[self.at : end]
        return run, [self.tensors[name] for name in names]

    def copy(self, nodes, names):
        """Copies of the nodes, with their results renamed. `names` receives the new names."""
        copies = [type(node).FromString(node.SerializeToString()) for node in nodes]
        self._rename(copies, names)
        return copies

    def _rename(self, nodes, names):
        for node in nodes:
            node.input[:] = [names.get(name, name) for name in node.input]
            for attribute in node.attribute:
                names.update((port.name, self.g.name()) for port in attribute.g.input)
                self._rename(attribute.g.node, names)
                for port in (*attribute.g.input, *attribute.g.output):
                    port.name = names[port.name]
            names.update((name, self.g.name()) for name in node.output)
            node.output[:] = [names[name] for name in node.output]

    def placeholder(self, x):
        """A constant of the same type, and mostly of the same rank."""
        shape = self.g.choice((0,) * x.rank, (1,) * x.rank, x.arrays[0].shape, ())
        return self.constant(np.zeros(shape), x.dtype)


def _feed_a_constant(s):
    s.change_operand(lambda x: s.fed(x.arrays[0]) if x in s.g.constants else None)


def _hide_integers(s):
    s.change_operand(lambda x: s.hidden(x.name) if x.dtype == I64 else None)


def _hide_a_shape(s):
    def reshaped(x):
        return s.add("Reshape", x.name, s.hidden(s.add("Shape", x.name)), allowzero=1)

    s.change_operand(reshaped)


def _hide_a_result(s):
    nodes, results = s.cut()
    names = {}
    s.g.nodes[s.at : s.at] = s.copy(nodes, names)
    s.at += len(nodes)
    for x in results:
        shape = s.hidden(s.add("Shape", names[x.name]))
        s.add("Reshape", names[x.name], shape, outputs=[x.name], allowzero=1)


def _pass_through_a_sequence(s):
    def element(x):
        others = [y.name for y in s.earlier() if (y.dtype, y.rank) == (x.dtype, x.rank)]
        sequence = s.add("SequenceConstruct", *others[-2:], x.name)
        return s.add("SequenceAt", sequence, s.hidden(s.constant(-1)))

    s.change_operand(element)


def _graph(s, nodes, inputs, outputs):
    ports = [helper.make_empty_tensor_value_info(name) for name in outputs]
    return helper.make_graph(nodes, s.g.name(), inputs, ports)


def _identity(s, nodes, name):
    nodes.append(helper.make_node("Identity", [name], [s.g.name()]))
    return nodes[-1].output[0]


def _put_in_a_branch(s):
    nodes, results = s.cut()
    if not nodes:
        return
    arms = []
    for is_copy in (True, s.g.chance(0.5)):
        names = {} if is_copy else {x.name: s.placeholder(x) for x in results}
        inner = s.copy(nodes, names) if is_copy else []
        ends = [_identity(s, inner, names[x.name]) for x in results]
        arms.append(_graph(s, inner, [], ends))
    taken = s.g.choice(0, 1)
    condition = s.add("Cast", s.hidden(s.constant(taken)), to=TensorProto.BOOL)
    then, otherwise = arms if taken else arms[::-1]
    outputs = [x.name for x in results]
    s.add("If", condition, outputs=outputs, then_branch=then, else_branch=otherwise)


def _put_in_a_loop(s):
    """Every iteration computes the same values. Some pass through loop-carried variables."""
    nodes, results = s.cut()
    if not nodes:
        return
    own = {name for node in nodes for name in node.output}
    operands = dict.fromkeys(name for node in nodes for name in node.input if name not in own)
    passed = [s.tensors[name] for name in operands if name in s.tensors and s.g.chance(0.4)]
    kept = [x for x in results if s.g.chance(0.5)]
    stacked = [x for x in results if x not in kept]
    names = {x.name: s.g.name() for x in passed}
    counter, going = s.g.name(), s.g.name()
    ports = [
        helper.make_tensor_value_info(counter, TensorProto.INT64, []),
        helper.make_tensor_value_info(going, TensorProto.BOOL, []),
    ]
    for x in (*passed, *kept):
        ports.append(declared(x, None))
        ports[-1].name = names.get(x.name) or s.g.name()
    inner, trips = s.copy(nodes, names), s.constant(s.g.choice(1, 2, 3))
    trips = s.hidden(trips) if s.g.chance(0.5) else trips
    if s.g.chance(0.3):
        inner.append(helper.make_node("Less", [counter, trips], [going := s.g.name()]))
        trips = ""
    ends = [going, *(names[x.name] for x in (*passed, *kept, *stacked))]
    ends = [_identity(s, inner, name) for name in ends]
    initial = [*(x.name for x in passed), *map(s.placeholder, kept)]
    stacks = [s.g.name() for _ in stacked]
    outputs = [*(s.g.name() for _ in passed), *(x.name for x in kept), *stacks]
    body = _graph(s, inner, ports, ends)
    for port, x in zip(body.output[1:], (*passed, *kept, *stacked), strict=True):
        port.type.CopyFrom(declared(x, [None] * x.rank).type)
    s.add("Loop", trips, s.constant(True, BOOL), *initial, outputs=outputs, body=body)
    for x, stack in zip(stacked, stacks, strict=True):
        s.add("Gather", stack, s.constant(-1), outputs=[x.name])


_DISGUISES = (
    _feed_a_constant,
    _hide_integers,
    _hide_a_shape,
    _hide_a_result,
    _pass_through_a_sequence,
    _put_in_a_branch,
    _put_in_a_loop,
)
