"""From protobuf to blocks: everything that can be checked without knowing types and shapes."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx.defs
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto
from onnx import OperatorSetIdProto as OpsetProto

from compiler.errors import Category, Error
from compiler.frontend import limits
from compiler.frontend.blocks import Block, Operation, Step
from compiler.frontend.external import ExternalData
from compiler.frontend.node import attributed, invalid
from compiler.frontend.registry import find_importer, has_body
from compiler.frontend.schemas import find_schema
from compiler.frontend.tensors import decode, decode_sparse
from compiler.ir.graph import Origin, expect
from compiler.ir.types import Array

_MOST_COMPARED_ELEMENTS = 64
_KINDS_BY_FIELD = {
    "f": AttributeProto.FLOAT,
    "i": AttributeProto.INT,
    "s": AttributeProto.STRING,
    "t": AttributeProto.TENSOR,
    "g": AttributeProto.GRAPH,
    "floats": AttributeProto.FLOATS,
    "ints": AttributeProto.INTS,
    "strings": AttributeProto.STRINGS,
}


@dataclass(frozen=True)
class _Setting:
    """The context in which the nodes of one graph or function are parsed."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto]
    """The attributes of the call, for those of a function's nodes that refer to them."""
    calls: tuple[str, ...] = ()
    depth: int = 0
    standard: bool = False
    """Whether the nodes are ONNX's own function body of an operator."""


class Parser:
    """What is wrong with one node goes into `blockers`; what is wrong with a graph is raised."""

    def __init__(self, model: ModelProto, external: ExternalData, blockers: list[Error]) -> None:
        self.external = external
        self.opsets = _opsets(model.opset_import)
        self._blockers = blockers
        self.operators: Counter[str] = Counter()
        if not self.opsets:
            expect(model.ir_version < 3, "the model names no opset", Category.INVALID_MODEL)
            self.opsets[""] = 1
        self._main = model.graph
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._bodies: dict[object, Block] = {}
        self._operations: dict[object, Operation] = {}
        self._read = 0

    def main(self) -> Block:
        block = self._graph(self._main, _Setting(self.opsets, {}))
        block.check_closed()
        return block

    def standard_body(self, step: Step, types: Sequence[TypeProto]) -> Block:
        """ONNX's definition of an operator that has no importer, for inputs of these types."""
        operation = step.operation
        assert operation.schema is not None
        node = NodeProto(op_type=operation.operator, input=step.inputs, output=step.outputs)
        for name, attribute in operation.attributes.items():
            node.attribute.append(attribute)
            node.attribute[-1].name = name
        body = FunctionProto.FromString(
            _serialized_body(operation.schema.proto, operation.opset, node, types)
        )
        if not body.node:
            message = "the operator is not supported with these inputs and attributes"
            raise Error(Category.UNSUPPORTED_ATTRIBUTE, message)
        return self._function(body, step, _Setting(operation.opsets, {}, standard=True))

    def _graph(self, graph: GraphProto, setting: _Setting) -> Block:
        constants: dict[str, Array] = {}
        for tensor in graph.initializer:
            constants[tensor.name] = decode(tensor, self.external)
        for sparse in graph.sparse_initializer:
            constants[sparse.values.name] = decode_sparse(sparse, self.external)
        inputs, outputs = ([each.name for each in ports] for ports in (graph.input, graph.output))
        return self._block(inputs, constants, graph.node, outputs, setting)

    def _function(self, function: FunctionProto, call: Step, caller: _Setting) -> Block:
        name = f"{function.domain}.{function.name}"
        if name in caller.calls:
            raise invalid(f"function {function.name!r} calls itself")
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            counts = f"{len(function.input)} inputs and {len(function.output)} outputs"
            raise invalid(f"function {function.name!r} has only {counts}")
        defaults = {each.name: each for each in function.attribute_proto}
        arguments = {**defaults, **call.operation.attributes}
        opsets = {**caller.opsets, **_opsets(function.opset_import)}
        if caller.standard and call.operation.subgraphs:
            # The body holds the model's own nodes, as that of SequenceMap does.
            opsets |= caller.opsets
        setting = replace(caller, opsets=opsets, arguments=arguments, calls=(*caller.calls, name))
        # A body need not define the outputs that its call leaves out.
        outputs = [
            inner for inner, outer in zip(function.output, call.outputs, strict=False) if outer
        ]
        block = self._block(function.input, {}, function.node, outputs, setting)
        block.check_closed()
        return block

    def _block(
        self,
        inputs: Sequence[str],
        constants: Mapping[str, Array],
        nodes: Sequence[NodeProto],
        outputs: Sequence[str],
        setting: _Setting,
    ) -> Block:
        self._read += len(nodes)
        _check_extent(self._read, setting.depth)
        inner = replace(setting, depth=setting.depth + 1)
        block = Block(inputs, constants, [self._step(node, inner) for node in nodes], outputs)
        _check_extent(block.size, block.depth - 1)
        return block

    def _step(self, node: NodeProto, setting: _Setting) -> Step:
        operator, outputs = text_of(node.op_type), tuple(node.output)
        name = text_of(node.name or next(filter(None, outputs), ""))
        origin = None if setting.standard else Origin(operator, name, _domain(node.domain))
        inputs = tuple(node.input)
        # A function's nodes are left out, since their attributes and opsets depend on the call.
        key = None if setting.calls else _without_names(node, inputs, outputs)
        if operation := self._operations.get(key):
            self.operators[operator] += 1
            return Step(operation, origin, inputs, outputs)
        step = Step(Operation(operator), origin, inputs, outputs)
        try:
            self._resolve(step, node, setting)
        except Error as error:
            if setting.standard or error.category is Category.LIMIT:
                raise
            self._blockers.append(attributed(error, origin))
            step.operation.refused = True
        if key and not step.operation.refused and not step.operation.callee:
            self._operations[key] = step.operation
        return step

    def _resolve(self, step: Step, node: NodeProto, setting: _Setting) -> None:
        domain, operation = _domain(node.domain), step.operation
        operation.attributes = given = _attributes(node, setting.arguments)
        function = self._functions.get((domain, node.op_type, node.overload))
        if function is not None and not setting.standard:
            arguments = tuple((name, each.SerializeToString()) for name, each in given.items())
            key = (id(function), arguments, len(step.inputs), tuple(map(bool, step.outputs)))
            if key not in self._bodies:
                self._bodies[key] = self._function(function, step, setting)
            operation.callee = self._bodies[key]
            return
        self.operators[operation.operator] += not setting.standard
        for name, attribute in given.items():
            if attribute.type == AttributeProto.GRAPH:
                operation.subgraphs[name] = self._graph(attribute.g, setting)
        # ONNX Runtime takes its own operators from models that do not import their domain.
        operation.opsets, operation.opset = setting.opsets, setting.opsets.get(domain, 1)
        operation.importer = find_importer(domain, operation.operator, operation.opset)
        operation.schema = schema = find_schema(domain, operation.operator, operation.opset)
        if operation.importer is None and not (schema and has_body(schema.proto)):
            place = f"domain {domain or 'ai.onnx'!r}, opset {operation.opset}"
            raise Error(Category.UNSUPPORTED_OPERATOR, f"the operator is not supported ({place})")
        if schema:
            if not setting.standard:
                schema.check_node(node, given)
            operation.attributes = {**schema.defaults, **given}


def _without_names(
    node: NodeProto, inputs: Sequence[str], outputs: Sequence[str]
) -> tuple[object, ...] | None:
    """A key that is equal for nodes that differ only in names. None if it would be large."""
    key: list[object] = [node.domain, node.op_type, node.overload, len(inputs)]
    key += map(bool, (*inputs, *outputs))
    for attribute in node.attribute:
        if attribute.HasField("g") or math.prod(attribute.t.dims) > _MOST_COMPARED_ELEMENTS:
            return None
        key.append(attribute.SerializeToString())
    return tuple(key)


def text_of(name: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text_of(name)


def _opsets(imports: Iterable[OpsetProto]) -> dict[str, int]:
    opsets = {_domain(each.domain): each.version for each in imports}
    newest = min(limits.NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if opsets.get("", 1) > newest:
        message = f"opset {opsets['']} is not supported; the newest is {newest}"
        raise Error(Category.UNSUPPORTED_OPERATOR, message)
    for domain, version in opsets.items():
        if not 0 < version < 2**31:
            raise invalid(f"{version} is not a version of {domain or 'ai.onnx'!r}")
    return opsets


def _check_extent(nodes: int, depth: int) -> None:
    message = f"the model has more than {limits.MAX_NODES:,} nodes"
    expect(nodes <= limits.MAX_NODES, message, Category.LIMIT)
    message = f"graphs and functions are nested more than {limits.MAX_NESTING} deep"
    expect(depth <= limits.MAX_NESTING, message, Category.LIMIT)


def _attributes(
    node: NodeProto, arguments: Mapping[str, AttributeProto]
) -> dict[str, AttributeProto]:
    attributes = {}
    for attribute in node.attribute:
        if attribute.name in attributes:
            raise invalid(f"attribute {attribute.name!r} is given twice")
        given = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if given is not None:
            attributes[attribute.name] = given if given.type else _typed(given)
    return attributes


def _typed(attribute: AttributeProto) -> AttributeProto:
    """The first version of the format has no `type` field."""
    typed = AttributeProto()
    typed.CopyFrom(attribute)
    kinds = (_KINDS_BY_FIELD.get(field.name) for field, _ in attribute.ListFields())
    typed.type = next(filter(None, kinds), AttributeProto.INTS)
    return typed


def _serialized_body(schema: Any, opset: int, node: NodeProto, types: Sequence[TypeProto]) -> bytes:
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if schema.has_function:
        return bytes(schema.get_function_with_opset_version(version))
    serialized = [each.SerializeToString() for each in types]
    try:
        build = schema.get_context_dependent_function_with_opset_version
        return bytes(build(version, node.SerializeToString(), serialized))
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise invalid(f"ONNX cannot expand the operator: {error}") from None
