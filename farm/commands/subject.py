"""What a one-model command works on: a model or a saved program, with the user's settings."""

import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import onnx

import compiler
import model_zoo
from farm import verdicts
from farm.cluster import gpus
from farm.commands.model_views import result_facts
from farm.commands.names import model_named
from farm.commands.options import TextOrJson, print_json
from farm.commands.tensor_flags import parse_dims, parse_values
from farm.config import PRECISIONS, Config
from farm.errors import FarmError, GateFailed, UsageError
from farm.jobs.job import DetailedResult
from farm.results import Status
from farm.sweep import plan
from model_zoo import Feed, InputHints, Model, Shape
from model_zoo.model import declared_shape

_SOURCE, _SHA256 = "source", "model_sha256"

# Whose fault a refusal is decides the exit code. Any other category is the compiler's own.
_BLAME: dict[str, type[FarmError]] = {
    "invalid_model": UsageError,
    "shape": UsageError,
    "device": UsageError,
    "toolchain": FarmError,
}


@dataclass(frozen=True, kw_only=True)
class Build:
    """The flags that say how to compile."""

    target: str | None = None
    precision: str | None = None
    dynamic: bool = False
    options: compiler.Options | None = None


@dataclass(frozen=True, kw_only=True)
class Subject:
    name: str
    config: Config
    hints: InputHints
    dims: Sequence[dict[str, Shape]]
    """The sets of shapes that `--input-dim` gives. A single one is compiled in."""

    source: str | None
    model: Model | None
    """None for a saved program whose model is not at hand."""

    saved: "compiler.Program | None"

    def shapes(self, dynamic: bool = False) -> dict[str, Shape] | None:
        assert self.model is not None
        needed = model_zoo.pinned_shapes(self.model, self.hints) or {}
        return needed | ({} if dynamic or len(self.dims) != 1 else self.dims[0]) or None

    def program(self, build: Build) -> "tuple[compiler.Program, float | None]":
        """The program, and the seconds that it took to compile unless it was saved."""
        if self.saved is not None:
            _check_fits(self.name, self.saved, build)
            return self.saved, None
        assert self.model is not None and self.source is not None
        target, precision = build.target or self.config.target, build.precision or PRECISIONS[0]
        try:
            compiler.check_target(target)
        except ValueError as error:
            raise UsageError(str(error)) from None
        if precision not in PRECISIONS:
            raise UsageError(f"--precision cannot be {precision!r}: choose fp32, fp16 or bf16")
        shapes = self.shapes(build.dynamic)
        start = perf_counter()
        program = compiler.compile(
            self.model.path, target, precision, shapes, options=build.options
        )
        program.notes.update({_SOURCE: self.source, _SHA256: self.model.sha256})
        return program, perf_counter() - start

    def feed(self) -> Feed:
        if self.model is not None:
            return model_zoo.sample_feed(self.model, self.hints)
        assert self.saved is not None
        # With no graph to read bounds from, the one safe index is the smallest: this style's.
        style = replace(model_zoo.STYLES[0], low=0, high=1)
        return model_zoo.sample_feed(_signature_only(self.name, self.saved), self.hints, style)

    def expectation(self) -> verdicts.Expectation:
        if self.model is None:
            origin = f" ({self.source}) has changed or is gone" if self.source else " is unknown"
            raise UsageError(f"the model of {self.name}{origin}; name it with --model")
        return verdicts.expect(self.model, plan.zoo_settings(self.config), self.hints)


@contextmanager
def open_subject(
    source: str,
    config: Config,
    dims: Sequence[str] | None = None,
    values: Sequence[str] | None = None,
    *,
    model_source: str | None = None,
    verifying: Build | None = None,
    output: TextOrJson = TextOrJson.TEXT,
) -> Iterator[Subject]:
    """Within it, every failure becomes one line and an exit code, and JSON if that is wanted.

    `verifying` is given by `farm verify`, which takes several sets of shapes.
    """
    gpus.prepare()  # So that an integrated GPU is not taken for the discrete card beside it.
    shape_sets, given = parse_dims(dims or ()), parse_values(values or ())
    if len(shape_sets) > 1 and verifying is None:
        raise UsageError("--input-dim names an input twice, which only `farm verify` takes")
    blank = None
    if verifying is not None:
        blank = DetailedResult(
            model=source,
            target=verifying.target or config.target,
            precision=verifying.precision or PRECISIONS[0],
            hardware="unknown",
            status=Status.ERROR,
            rules_version=verdicts.RULES_VERSION,
        )
    with _failures_reported(output, blank), ExitStack() as stack:
        is_program = (
            os.access(source, os.R_OK)
            and Path(source).is_file()
            and compiler.is_saved_program(source)
        )
        saved = compiler.load(source) if is_program else None
        if saved is None and model_source is not None:
            raise UsageError("--model goes with a saved program, and this is not one")
        if saved is None or model_source is not None:
            origin, model = _fetched(model_source or source, config, stack)
        else:
            origin, model = _origin_of(saved, config, stack)
        settings = config.model(model.name if model else source)
        hints = InputHints(
            shapes=shape_sets or settings.shapes,
            values={**settings.values, **given},
            ranges=settings.ranges,
        )
        if model is not None:
            hints.check(model)
            hints = _as_compiled(hints, model, saved)
        yield Subject(
            name=source if saved or not model else model.name,
            config=config,
            hints=hints,
            dims=shape_sets,
            source=origin,
            model=model,
            saved=saved,
        )


def _fetched(source: str, config: Config, stack: ExitStack) -> tuple[str | None, Model | None]:
    settings = plan.zoo_settings(config)
    ref = model_named(source, config)
    return ref.source, stack.enter_context(model_zoo.fetch(ref, settings))


def _origin_of(
    program: "compiler.Program", config: Config, stack: ExitStack
) -> tuple[str | None, Model | None]:
    """The model that a program was compiled from, if this node has it unchanged."""
    source = program.notes.get(_SOURCE)
    try:
        model = _fetched(source, replace(config, offline=True), stack)[1] if source else None
    except (model_zoo.SourceError, model_zoo.FetchError):
        return source, None
    return source, model if model and model.sha256 == program.notes.get(_SHA256) else None


def _as_compiled(hints: InputHints, model: Model, saved: "compiler.Program | None") -> InputHints:
    """With the shapes that a saved program pins; without those that only repeat the model's own."""
    declared = {port.name: declared_shape(port.type) for port in hints.ports(model).values()}
    pinned = {
        port.name: tuple(size for size in port.shape if isinstance(size, int))
        for port in (saved.inputs if saved else ())
        if port.name in declared and port.shape is not None
        if all(isinstance(size, int) for size in port.shape)
    }
    sets = [
        {name: shape for name, shape in {**pinned, **shapes}.items() if shape != declared[name]}
        for shapes in hints.shapes or [{}]
    ]
    return replace(hints, shapes=[shapes for shapes in sets if shapes])


def _signature_only(name: str, program: "compiler.Program") -> Model:
    ports = []
    for port in program.inputs:
        element = onnx.helper.np_dtype_to_tensor_dtype(port.dtype)
        declared = onnx.helper.make_tensor_type_proto(element, port.shape)
        if port.kind.is_sequence:
            declared = onnx.helper.make_sequence_type_proto(declared)
        if port.required:
            ports.append(onnx.helper.make_value_info(port.name, declared))
    skeleton = onnx.ModelProto(graph=onnx.GraphProto(input=ports))
    return Model(name=name, path=Path(name), sha256="", size=0, skeleton=skeleton)


def _check_fits(name: str, program: "compiler.Program", build: Build) -> None:
    targets = {None, "auto", program.target.name, program.target.name.partition(":")[0]}
    if build.target not in targets or build.precision not in {None, program.precision}:
        raise UsageError(f"{name} was compiled for {program.target.name} at {program.precision}")
    if build.options not in (None, compiler.Options()):
        raise UsageError(f"{name} is compiled already: give the model to change how")


@contextmanager
def _failures_reported(output: TextOrJson, blank: DetailedResult | None) -> Iterator[None]:
    """`blank` is the row to fill in for `farm verify`, whose JSON is always a whole row."""

    def failure(kind: type[FarmError], stage: object, category: str, error: Exception) -> FarmError:
        facts: dict[str, Any] = {
            "status": "error",
            "stage": stage,
            "category": category,
            "message": str(error),
        }
        if blank is not None:
            facts |= {key: getattr(error, key, None) for key in ("operator", "node", "pass_name")}
            facts = result_facts(replace(blank, **facts))
        if output is TextOrJson.JSON:
            print_json(facts)
        return kind(f"{category}: {error}")

    try:
        yield
    except (model_zoo.SourceError, model_zoo.HintError) as error:
        raise UsageError(str(error)) from None
    except model_zoo.FetchError as error:
        kind = FarmError if error.transient else UsageError
        raise failure(kind, error.stage, error.category, error) from None
    except verdicts.NoReference as error:
        raise failure(UsageError, "verify", "reference", error) from None
    except compiler.Error as error:
        if error.category is compiler.Category.INTERNAL:
            traceback.print_exc()
        raise failure(
            _BLAME.get(error.category, GateFailed), error.stage, error.category, error
        ) from error
