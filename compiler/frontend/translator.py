"""Walks blocks, and calls each node's importer."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx
from onnx import TypeProto

from compiler.errors import Category, Error
from compiler.frontend import limits, paths
from compiler.frontend.blocks import Block, Operation, Step
from compiler.frontend.containers import Item, Maybe
from compiler.frontend.node import Inline, Node, attributed, invalid
from compiler.frontend.parser import Parser
from compiler.frontend.paths import Fork, Path, Tree
from compiler.frontend.sizes import with_short_sizes
from compiler.frontend.tensors import code_of
from compiler.ir import dims
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim, Symbol
from compiler.ir.graph import Value, expect
from compiler.ir.primitives import Relation

_ILL_TYPED = (Category.SHAPE, Category.INVALID_MODEL)
_LEAST_WORK = 20_000


class AlreadyRefused(Error):
    """The translation has reached a node that is among the parser's blockers."""

    def __init__(self) -> None:
        super().__init__(Category.UNSUPPORTED_OPERATOR, "the node is refused")


class _Undecided(Exception):
    def __init__(self, condition: Dim) -> None:
        self.condition = condition


class Translator:
    def __init__(self, parser: Parser, size: int) -> None:
        self._parser = parser
        self._work_left = _LEAST_WORK + min(limits.MAX_COPIES * size, 4 * limits.MAX_NODES)
        self.occasion: tuple[Dim | str, ...] = ()

    def run(self, block: Block, path: Path, arguments: Sequence[Item | None]) -> Tree:
        """Translates `block` in the scope of `path`. Forks that do not join stay open."""
        self.enter(block, path, arguments)
        tree: Tree = path
        for position in range(len(block.steps)):
            tree = self.advance(block, tree, position)
        return tree

    def run_on(
        self, occasion: Dim | str, block: Block, path: Path, arguments: Sequence[Item | None]
    ) -> Tree:
        """`run`, for one iteration of a loop or one call of a function."""
        outer, self.occasion = self.occasion, (*self.occasion, occasion)
        try:
            return self.run(block, path, arguments)
        finally:
            self.occasion = outer

    def enter(self, block: Block, path: Path, arguments: Sequence[Item | None]) -> None:
        """An input without an argument is its initializer, or else is left out."""
        path.scope.update(dict.fromkeys(block.inputs))
        path.scope.update((name, path.builder.constant(a)) for name, a in block.constants.items())
        given = zip(block.inputs, arguments, strict=False)
        path.scope.update((name, item) for name, item in given if item is not None)

    def advance(self, block: Block, tree: Tree, position: int) -> Tree:
        tree = self._step(tree, block.steps[position])
        if isinstance(tree, Fork):
            tree = paths.joined(tree, lambda name: block.last_use.get(name, -1) > position)
            message = f"branches that differ in rank leave over {limits.MAX_PATHS} cases open"
            expect(len(list(paths.leaves(tree))) <= limits.MAX_PATHS, message, Category.LIMIT)
        return tree

    def _step(self, tree: Tree, step: Step) -> Tree:
        if isinstance(tree, Fork):
            return self._step_both(tree, step)
        self._work_left -= 1
        b = tree.builder
        outer, b.origin = b.origin, step.origin or b.origin
        try:
            message = "nested loops and branches make too many copies of their nodes"
            expect(self._work_left >= 0, message, Category.LIMIT)
            return self._import(tree, step)
        except _Undecided as undecided:
            return self._step_both(tree.fork(undecided.condition), step)
        except Error as error:
            attributed(error, step.origin)
            raise
        except Exception as error:
            if step.origin is None:
                raise
            bug = Error(Category.INTERNAL, f"{type(error).__name__}: {error}")
            raise attributed(bug, step.origin) from error
        finally:
            b.origin = outer

    def _step_both(self, fork: Fork, step: Step) -> Tree:
        errors: dict[bool, Error] = {}
        for taken in (True, False):
            try:
                if taken:
                    fork.then = self._step(fork.then, step)
                else:
                    fork.otherwise = self._step(fork.otherwise, step)
            except Error as error:
                if error.category not in _ILL_TYPED:
                    raise
                if errors:
                    raise errors[True] from None
                errors[taken] = error
        return paths.without_branch(fork, *errors.popitem()) if errors else fork

    def _import(self, path: Path, step: Step) -> Tree:
        operation = step.operation
        if operation.refused:
            raise AlreadyRefused
        items = path.lookup(step.inputs)
        key = (operation, *items) if _is_repeatable(operation, items) else None
        if known := path.imported.get(key):
            path.scope.update(zip(filter(None, step.outputs), known, strict=True))
            return path
        if operation.schema and step.origin:
            operation.schema.check_types(items)
        if operation.importer is None:
            body = operation.callee or self._parser.standard_body(step, [*map(_type_proto, items)])
            names = list(filter(None, step.outputs))
            tree = self.run_on(repr(names), body, Path(path.builder, ChainMap(), path.facts), items)
            return paths.returned(tree, path, body.outputs, names)
        node = Node(
            operation.operator,
            step.origin.name if step.origin else "",
            operation.opset,
            items,
            step.outputs,
            operation.attributes,
            self._parser.external,
            operation.decoded,
            _Context(self, path, step),
            operation.schema.proto if operation.schema else None,
        )
        results = operation.importer(path.builder, node)
        if isinstance(results, Inline):
            branch = operation.subgraphs[results.attribute]
            tree = self.run(branch, path.nested(), _arguments(branch, ()))
            if len(branch.outputs) != len(step.outputs):
                raise invalid(f"{results.attribute} and the node differ in their number of outputs")
            return paths.returned(tree, path, branch.outputs, step.outputs)
        named = _named_outputs(path.builder, step, results)
        path.scope.update(named)
        if key:
            path.imported[key] = tuple(named.values())
        return path


def _is_repeatable(operation: Operation, items: Sequence[Item | None]) -> bool:
    """Whether a second node with the same operation and inputs has the same results."""
    is_deterministic = operation.schema is not None and operation.schema.is_deterministic
    return is_deterministic and all(x is None or isinstance(x, Value) for x in items)


def _named_outputs(
    b: Builder, step: Step, results: Item | Sequence[Item | None]
) -> dict[str, Item]:
    outputs = list(results) if isinstance(results, Sequence) else [results]
    named = {}
    for index, name in enumerate(step.outputs):
        if name:
            if index >= len(outputs) or (item := outputs[index]) is None:
                raise invalid(f"the node has no output {index} to call {name!r}")
            if isinstance(item, Value):
                limits.check_shape(item.shape, "a result")
                item = with_short_sizes(b, item)
            named[name] = item
    return named


@dataclass(frozen=True)
class _Context:
    translator: Translator
    path: Path
    step: Step
    start: Symbol = field(default_factory=lambda: Symbol("the start of a node"))
    """A marker in the order of symbols: those that the node defines are newer, and all others
    older."""

    def decide(self, condition: Dim) -> bool:
        if isinstance(condition, int):
            return condition != 0
        if condition in self.path.facts:
            return self.path.facts[condition]
        if 1 - condition in self.path.facts:
            return not self.path.facts[1 - condition]
        raise _Undecided(condition)

    def require(self, value: Dim, wanted: int, message: str) -> None:
        self.path.builder.require(value, Relation.EQUAL, wanted, message)

    def call(
        self, attribute: str, b: Builder, arguments: Sequence[Item], iteration: Dim
    ) -> list[Item]:
        block = self.step.operation.subgraphs[attribute]
        arguments = _arguments(block, arguments)
        tree = self.translator.run_on(iteration, block, self.path.nested(b), arguments)
        tree = paths.joined(tree, set(block.outputs).__contains__)
        if isinstance(tree, Fork):
            # Ranks differ within the body. If it is settled before the loop which way it goes,
            # there is a loop for each way.
            if all(s.serial < self.start.serial for s in dims.symbols_of(tree.condition)):
                raise _Undecided(tree.condition)
            declared = self.step.operation.attributes[attribute].g.output
            shapes = {x.name: x.type.tensor_type for x in declared}
            ranks = {name: len(t.shape.dim) for name, t in shapes.items() if t.HasField("shape")}
            tree = paths.with_ranks(tree, ranks)
        return outputs_of(block, tree)

    @property
    def occasion(self) -> Sequence[Dim | str]:
        return self.translator.occasion


def outputs_of(block: Block, tree: Tree) -> list[Item]:
    """Closes the forks that are still open at the end of `block`."""
    path = paths.root(paths.joined(tree, set(block.outputs).__contains__, force=True))
    outputs = [item for item in path.lookup(block.outputs) if item is not None]
    expect(len(outputs) == len(block.outputs), "an output has no value", Category.INVALID_MODEL)
    return outputs


def _arguments(block: Block, arguments: Sequence[Item]) -> Sequence[Item]:
    lacking = [name for name in block.inputs[len(arguments) :] if name not in block.constants]
    if lacking or len(arguments) > len(block.inputs):
        raise invalid(f"a subgraph has {len(block.inputs)} inputs, and is given {len(arguments)}")
    return arguments


def _type_proto(item: Item | None) -> TypeProto:
    if item is None:
        return TypeProto()
    if isinstance(item, Value):
        shape = [size if isinstance(size, int) else None for size in item.shape]
        return onnx.helper.make_tensor_type_proto(code_of(item.dtype), shape)
    if isinstance(item, Maybe):
        return onnx.helper.make_optional_type_proto(_type_proto(item.content))
    element = onnx.helper.make_tensor_type_proto(code_of(item.dtype), None)
    return onnx.helper.make_sequence_type_proto(element)
