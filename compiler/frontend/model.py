"""Imports a whole model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx import ModelProto

from compiler.errors import Category, Error, Stage
from compiler.frontend import packing, paths
from compiler.frontend.blocks import Block, Step
from compiler.frontend.containers import Item, Listed
from compiler.frontend.external import ExternalData
from compiler.frontend.loading import Model, load_model
from compiler.frontend.parser import Parser
from compiler.frontend.paths import Fork, Path, Tree
from compiler.frontend.ports import Inputs, Shapes, output_port, read_inputs
from compiler.frontend.translator import AlreadyRefused, Translator, outputs_of
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim, Symbol
from compiler.ir.graph import Graph, Value, expect
from compiler.ir.signature import Signature
from compiler.ir.types import F32, TensorType

_MOST_BLOCKERS = 50


@dataclass(frozen=True)
class Imported:
    graph: Graph
    signature: Signature
    opsets: Mapping[str, int]
    """By domain; the standard one is ""."""
    operators: Mapping[str, int]
    """How many nodes of each operator the file has."""


def import_model(
    model: Model, shapes: Shapes | None = None, *, mapped: bool = False, specialises: bool = True
) -> Imported:
    """With `mapped`, the graph's constants are views of the model's file. That saves reading it,
    but whatever is kept must be copied, since the user may overwrite the file.

    If it `specialises`, the graph may have a second variant for when axes of one name are equal.
    """
    blockers: list[Error] = []
    try:
        return _import(*load_model(model, mapped), shapes or {}, specialises, blockers)
    except AlreadyRefused:
        pass
    except Error as error:
        blockers.append(error)
    raise _refusal(blockers)


def _import(
    proto: ModelProto,
    external: ExternalData,
    shapes: Shapes,
    specialises: bool,
    blockers: list[Error],
) -> Imported:
    parser = Parser(proto, external, blockers)
    block, b = parser.main(), Builder()
    expect(bool(block.outputs), "the graph has no outputs", Category.INVALID_MODEL)
    inputs = read_inputs(b, proto, block.constants, shapes)
    translator = Translator(parser, block.size)
    groups = inputs.namesakes() if specialises else []
    tree = _translate(translator, block, b, inputs, groups, blockers)
    any_rank = _pack_mixed_ranks(block, tree)
    outputs = outputs_of(block, tree)
    b.origin = None
    results = [x for item in outputs for x in packing.tensors_of(b, packing.packed(b, item))]
    pairs = zip(proto.graph.output, outputs, strict=True)
    ports = tuple(output_port(info, item, info.name in any_rank) for info, item in pairs)
    signature = Signature(tuple(inputs.ports), ports, inputs.defaults, tuple(inputs.frozen))
    return Imported(b.finish(inputs.params, results), signature, parser.opsets, +parser.operators)


def _translate(
    translator: Translator,
    block: Block,
    b: Builder,
    inputs: Inputs,
    groups: Sequence[Sequence[Symbol]],
    blockers: list[Error],
) -> Tree:
    """Imports the main graph. It gets a second variant if knowing that the axes in each group are
    equal would settle a broadcast at compile time."""
    spreads = [dims.maximum(*group) - dims.minimum(*group) for group in groups]
    arguments = [inputs.items.get(name) for name in block.inputs]
    if not groups:
        return _run_through(translator, block, Path(b), arguments, blockers)
    fork = Path(b).fork(dims.if_less(sum(spreads), 1))
    fast, general = paths.root(fork.then), paths.root(fork.otherwise)
    fork.otherwise = _run_through(translator, block, general, arguments, blockers)
    if not _stretches(general.builder.finish([], _tensors(fork.otherwise, block)), groups):
        return paths.only_branch(fork, fork.otherwise)
    renamed: dict[Dim, Dim] = {symbol: group[0] for group in groups for symbol in group}
    try:
        matched = [
            fast.builder.match(x, [renamed.get(n, n) for n in x.shape])
            if isinstance(x, Value)
            else x
            for x in arguments
        ]
        fork.then = translator.run(block, fast, matched)
    except Error:
        # The names were wrong: the model cannot run with those axes equal.
        return paths.only_branch(fork, fork.otherwise)
    return fork


def _tensors(tree: Tree, block: Block) -> list[Value]:
    """The values that were computed before the first open fork, and may still be needed."""
    scope = paths.root(tree).scope
    items = scope.values() if isinstance(tree, Fork) else map(scope.get, block.outputs)
    return [item for item in items if isinstance(item, Value)]


def _stretches(graph: Graph, groups: Sequence[Sequence[Symbol]]) -> bool:
    """Whether the graph decides a broadcast at run time that would be known if the axes in each
    group were equal."""
    first = {symbol: group[0] for group in groups for symbol in group}
    return any(
        size != target and dims.substitute(size, first) == dims.substitute(target, first)
        for node in graph.walk()
        if isinstance(node.op, p.Broadcast)
        for size, target in zip(node.inputs[0].shape, node.op.shape, strict=True)
    )


def _run_through(
    translator: Translator,
    block: Block,
    path: Path,
    arguments: Sequence[Item | None],
    blockers: list[Error],
) -> Tree:
    """Goes on after a node is refused, with guesses for its outputs, to find every blocker."""
    translator.enter(block, path, arguments)
    tree: Tree = path
    guessed: set[str] = set()
    for position, step in enumerate(block.steps):
        doubtful = bool(guessed) and not guessed.isdisjoint(step.uses())
        try:
            tree = translator.advance(block, tree, position)
        except Error as error:
            certain = not doubtful or error.category is Category.UNSUPPORTED_ATTRIBUTE
            if certain and not isinstance(error, AlreadyRefused):
                blockers.append(error)
            if error.category is Category.LIMIT or len(blockers) > _MOST_BLOCKERS:
                break
            tree, doubtful = _guess_outputs(next(paths.leaves(tree)), step), True
        if doubtful:
            guessed.update(step.outputs)
    if blockers:
        raise AlreadyRefused
    return tree


def _guess_outputs(path: Path, step: Step) -> Path:
    types = [x.type for name in step.inputs if isinstance(x := path.scope.get(name), Value)]
    for name in step.outputs:
        path.scope[name] = Value(types[0] if types else TensorType(F32, ()))
    return path


def _pack_mixed_ranks(block: Block, tree: Tree) -> set[str]:
    """Wraps each output whose rank depends on the run in a sequence of one element, and returns the
    names of those outputs."""
    ends, mixed = list(paths.leaves(tree)), set()
    for name in block.outputs:
        values = [x for path in ends if isinstance(x := path.scope.get(name), Value)]
        if len(values) == len(ends) and len({x.rank for x in values}) > 1:
            mixed.add(name)
            for path, x in zip(ends, values, strict=True):
                path.scope[name] = Listed(x.dtype, (x,))
    return mixed


def _refusal(blockers: Sequence[Error]) -> Error:
    """One error for all. A cause that many nodes share is named once."""
    alike: dict[object, list[Error]] = {}
    for error in blockers:
        error.stage = Stage.PARSE
        alike.setdefault((error.operator, error.message), []).append(error)
    causes = [errors[0] for errors in alike.values()]
    first = next((e for e in causes if e.category is not Category.INTERNAL), causes[0])
    if len(causes) == 1:
        return first
    return Error(
        first.category,
        f"the model has {len(causes)} blockers",
        stage=Stage.PARSE,
        operator=first.operator,
        node=first.node,
        blockers=causes,
    )
