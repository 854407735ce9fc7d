"""From a model, or from a saved file, to a `Program`."""

import dataclasses
import hashlib
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from compiler import codegen, dump, frontend, passes, targets
from compiler.codegen.family import Chooser, by_cost
from compiler.errors import During, Error, Stage
from compiler.hardware import processors
from compiler.ir.graph import Graph
from compiler.ir.missed import MissedFastPaths
from compiler.ir.precision import PRECISIONS
from compiler.ir.signature import Port, Signature
from compiler.ir.text import format_graph
from compiler.ir.types import Array
from compiler.options import Options
from compiler.passes.in_place import update_in_place
from compiler.plan import Buffer, Kernel, Plan
from compiler.program import Program
from compiler.runtime import weights
from compiler.runtime.cpu import build_runtime, runtime_parts
from compiler.runtime.engine import Engine, Interpreter, Unrunnable
from compiler.runtime.executor import Executor
from compiler.saved import file
from compiler.saved.compiled import Compiled, kernels_of
from compiler.schedule import schedule_graph
from compiler.targets import Family, Target
from compiler.toolchains.build import build, fingerprint
from compiler.toolchains.toolchain import CodeObject, Toolchain
from compiler.tuning import Tuner

if TYPE_CHECKING:
    import onnx

Model: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"
Shapes: TypeAlias = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Summary:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    opsets: Mapping[str, int]
    operators: Mapping[str, int]
    """How many nodes the model has of each."""
    text: str
    """The imported graph."""


def read(model: Model, shapes: Shapes | None = None) -> Summary:
    """Imports a model and goes no further."""
    with During(Stage.PARSE):
        imported = frontend.import_model(model, shapes, mapped=True)
        signature, text = imported.signature, format_graph(imported.graph)
    return Summary(signature.inputs, signature.outputs, imported.opsets, imported.operators, text)


def compile(
    model: Model,
    target: str = "cpu",
    precision: str = "fp32",
    shapes: Shapes | None = None,
    *,
    options: Options | None = None,
) -> Program:
    """`shapes` pins inputs; whatever it leaves open stays symbolic.

    A wrong target, precision or option is a `ValueError`. Every other failure is an `Error`.
    """
    return compile_with(None, model, target, precision, shapes, options or Options())


def compile_with(
    choose: Chooser | None,
    model: Model,
    target: str,
    precision: str,
    shapes: Shapes | None,
    options: Options,
) -> Program:
    """`compile`, for a test or a benchmark that chooses the kernels' configurations itself."""
    if options.dump:
        options = dataclasses.replace(options, dump=Path(options.dump))
    _check_settings(target, precision, options)
    with During(Stage.CODEGEN):
        resolved = targets.resolve(target)
        info = resolved.describe(resolved.toolchain_description())
        choose = choose or (Tuner(resolved, options) if options.tune else by_cost)
    seconds: dict[str, float] = {}
    missed = MissedFastPaths()
    skips_required = bool(set(options.skip_passes) & set(passes.REQUIRED_PASSES))
    interpreted = resolved.architecture is None or skips_required

    # Each stage's input is dropped as soon as it can be, since all of them hold the weights.
    with _stage(Stage.PARSE, options, seconds):
        # A device gets its own copy of the weights. Other programs keep the graph's.
        uploads = resolved.is_runnable and not interpreted
        # A cache cannot be updated in place from inside one of two variants.
        imported = frontend.import_model(
            model, shapes, mapped=uploads, specialises=not options.in_place
        )
        graph, signature = imported.graph, imported.signature
        del imported
        if options.dump:
            dump.dump_graph(options.dump, "00-import", graph)
    overwritten = _inputs_matching(options.in_place, signature)
    with _stage(Stage.OPTIMIZE, options, seconds):
        if overwritten and not interpreted:
            graph = update_in_place(graph, overwritten, missed)
        graph = passes.optimize(graph, precision, resolved.architecture, options, missed)
    with _stage(Stage.CODEGEN, options, seconds):
        if resolved.architecture is None or interpreted:
            compiled = Compiled(info, precision, signature, graph, (), _digest(format_graph(graph)))
            return Program(compiled, Interpreter(graph), seconds)
        schedule = schedule_graph(graph, resolved.architecture)
        if options.dump:
            dump.dump_schedule(options.dump, schedule)
        plan, contents = weights.detach(codegen.lower(schedule, resolved.architecture, choose))
        codegen.note_missed_fast_paths(schedule, resolved.architecture, missed)
        del graph, schedule
        engine, code, code_hash = realize(plan, contents, resolved, options)
        compiled = Compiled(info, precision, signature, plan, code, code_hash, missed.sentences())
        return Program(compiled, engine, seconds)


def load(path: str | os.PathLike[str], *, options: Options | None = None) -> Program:
    """A program that `Program.save` wrote. Of the options, only `threads` matters.

    The file holds machine code: load only what you would run.
    """
    with During(Stage.PARSE):
        compiled, notes = file.read(Path(path))
    with During(Stage.CODEGEN):
        try:
            target = targets.resolve_saved(compiled.target)
        except Error as error:
            built = f"it was built for {compiled.target.arch}"
            raise Error(error.category, f"cannot load {path}: {built}, and {error}") from error
        compiled = dataclasses.replace(compiled, target=target.describe(compiled.target.toolchain))
        if isinstance(compiled.body, Graph):
            engine: Engine = Interpreter(compiled.body)
        else:
            plan, contents = weights.detach(compiled.body)
            compiled, code = dataclasses.replace(compiled, body=plan), compiled.code
            cores = processors.usable_cores(options.threads if options else None)
            engine = _start(plan, contents, target, cores, lambda: code)
        program = Program(compiled, engine, {})
    program.notes = notes
    return program


def _check_settings(target: str, precision: str, options: Options) -> None:
    targets.check_target(target)
    if precision not in PRECISIONS:
        raise ValueError(f"unknown precision {precision!r}: use {', '.join(PRECISIONS)}")
    if options.threads is not None and options.threads < 1:
        raise ValueError(f"threads must be at least 1, not {options.threads}")
    if unknown := sorted(set(options.skip_passes) - {*passes.PASSES, *passes.REQUIRED_PASSES}):
        raise ValueError(f"unknown pass {unknown[0]!r}: use any of {', '.join(passes.PASSES)}")
    if options.dump:
        try:
            options.dump.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"cannot dump into {options.dump}: {error.strerror}") from error


def _inputs_matching(patterns: Collection[str], signature: Signature) -> dict[str, int]:
    positions: dict[str, int] = {}
    is_several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    for pattern in patterns if is_several else [patterns]:
        if not isinstance(pattern, str):
            raise TypeError(f"in_place takes input names or patterns like 'past*', not {pattern!r}")
        if not (matched := signature.positions(pattern)):
            raise ValueError(f"in_place has {pattern!r}, which matches no required tensor input")
        positions |= matched
    return positions


@contextmanager
def _stage(stage: Stage, options: Options, seconds: dict[str, float]) -> Iterator[None]:
    if options.on_stage:
        options.on_stage(stage)
    started = time.perf_counter()
    with During(stage):
        yield
    seconds[stage.value] = time.perf_counter() - started


def realize(
    plan: Plan, contents: dict[Buffer, Array], target: Target, options: Options
) -> tuple[Engine, tuple[CodeObject, ...], str]:
    """Builds the plan's kernels while its weights go to the device.

    Returns the engine, its code, and a hash of the code and of the order of its launches.
    """
    toolchain, kernels = target.toolchain(), kernels_of(plan.main)
    cores = processors.usable_cores(options.threads)
    runtime = runtime_parts(kernels) if target.family is Family.CPU else []
    weight_buffers = set(contents)
    if options.dump:
        dump.dump_sources(options.dump, toolchain, kernels)
    with ThreadPoolExecutor(2) as background:
        parts = [background.submit(build, toolchain, kernels, cores, options.cache)]
        parts += [background.submit(build_runtime, toolchain, x, options.cache) for x in runtime]

        def code() -> tuple[CodeObject, ...]:
            return tuple(each for part in parts for each in part.result())

        if target.is_runnable:
            if options.before_device:
                code()
                options.before_device()
            engine: Engine = _start(plan, contents, target, cores, code)
        else:
            engine = Unrunnable(target.name, contents)
    if options.dump:
        dump.dump_plan(options.dump, toolchain, plan, weight_buffers, parts[0].result())
    return engine, code(), _code_hash(toolchain, [*kernels, *runtime], plan)


def _start(
    plan: Plan,
    contents: dict[Buffer, Array],
    target: Target,
    cores: int,
    wait_for_code: Callable[[], Sequence[CodeObject]],
) -> Executor:
    device = target.open_device(cores)
    tensors = weights.upload(device, contents, cores)
    with device.current:
        device.load(wait_for_code(), kernels_of(plan.main))
        return Executor(plan, device, tensors)


def _code_hash(toolchain: Toolchain, kernels: Sequence[Kernel], plan: Plan) -> str:
    launches = [(each.kernel.name, each.blocks, each.sizes) for each in plan.main.launches()]
    return _digest(fingerprint(toolchain, kernels) + repr(launches))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
