"""`farm read|compile|run|verify|perf`: one model, in this process, with no Ray and no database."""

import dataclasses
import socket
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import compiler
from farm import verdicts
from farm.commands import model_views as views
from farm.commands.options import Database, Format, TextOrJson, print_json
from farm.commands.reporting import emit
from farm.commands.subject import Build, Subject, open_subject
from farm.commands.tensor_flags import write_npz
from farm.config import load_config
from farm.engines.own import CompiledProgram
from farm.errors import GateFailed, UsageError
from farm.jobs.calls import make_calls
from farm.jobs.job import DetailedResult
from farm.results import is_simulated
from farm.verdicts.comparison import tensors_by_name
from reports.formats.document import Section

Source = Annotated[
    str, typer.Argument(metavar="MODEL", help="A SOURCE of one model, or a starter's name.")
]
Runnable = Annotated[
    str, typer.Argument(metavar="MODEL", help="A SOURCE of one model, or a saved program.")
]
Target = Annotated[
    str | None,
    typer.Option(
        metavar="T", help="auto (the default), cpu, cuda, hip, ref, sim:ARCH, hip:ARCH..."
    ),
]
Precision = Annotated[
    str | None,
    typer.Option(metavar="P", parser=str.lower, help="fp32 (the default), fp16 or bf16."),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--input-dim", metavar="NAME=1x3x416x416", help="An input's shape."),
]
Values = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=VALUE", help="A .npy or .pb file, a number or a list."),
]
Dynamic = Annotated[
    bool, typer.Option("--dynamic", help="Feed --input-dim's shapes, but don't compile for them.")
]
SkipPasses = Annotated[
    list[str] | None, typer.Option("--skip-pass", metavar="NAME", help="Leave out a pass.")
]
Tune = Annotated[bool, typer.Option("--tune", help="Choose GPU kernels by timing them.")]
VerifyPasses = Annotated[
    bool, typer.Option("--verify-passes", help="Check the graph after each pass.")
]
Dump = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Write each stage's graph, the kernels and the launch plan."),
]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Default: farm.toml here.")
]


def read(
    model: Source,
    input_dim: Dims = None,
    graph: Annotated[bool, typer.Option("--graph", help="Print the imported graph too.")] = False,
    config: ConfigFile = None,
    output: Format = TextOrJson.TEXT,
) -> None:
    """Import a model, and print its inputs, outputs and operators."""
    with open_subject(model, load_config(config), input_dim, output=output) as subject:
        if subject.saved is not None:
            facts = views.program_facts(subject.name, subject.saved, None)
            return _show(output, facts, views.program_sections(facts))
        assert subject.model is not None
        summary = compiler.read(subject.model.path, subject.shapes())
        facts = views.model_facts(subject.model, summary) | (
            {"graph": summary.text} if graph else {}
        )
        return _show(output, facts, views.model_sections(facts))


def compile_(
    model: Source,
    target: Target = None,
    precision: Precision = None,
    input_dim: Dims = None,
    save: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the program.")
    ] = None,
    dump: Dump = None,
    cold: Annotated[bool, typer.Option("--cold", help="Don't use the kernel cache.")] = False,
    tune: Tune = False,
    skip_pass: SkipPasses = None,
    verify_passes: VerifyPasses = False,
    config: ConfigFile = None,
    output: Format = TextOrJson.TEXT,
) -> None:
    """Compile a model. Axes that --input-dim does not pin stay symbolic."""
    options = _options(skip_pass, verify_passes, dump)
    options = dataclasses.replace(options, cache=not cold, tune=tune)
    with open_subject(model, load_config(config), input_dim, output=output) as subject:
        if subject.saved is not None:
            raise UsageError(f"{model} is compiled already")
        _check_writable(save, subject)
        with _writing(dump):
            program, seconds = subject.program(
                Build(target=target, precision=precision, options=options)
            )
        if save is not None:
            with _writing(save):
                program.save(save)
        facts = views.program_facts(subject.name, program, seconds) | {"saved": save and str(save)}
        _show(output, facts, views.program_sections(facts))


def run(
    model: Runnable,
    target: Target = None,
    precision: Precision = None,
    input_dim: Dims = None,
    inputs: Values = None,
    dynamic: Dynamic = False,
    save: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz."),
    ] = None,
    skip_pass: SkipPasses = None,
    config: ConfigFile = None,
    output: Format = TextOrJson.TEXT,
) -> None:
    """Run a model once: on --input, else on its first test data set, else on generated inputs."""
    build = Build(target=target, precision=precision, dynamic=dynamic, options=_options(skip_pass))
    with open_subject(model, load_config(config), input_dim, inputs, output=output) as subject:
        _check_writable(save, subject)
        program, _ = subject.program(build)
        feed = subject.feed()
        names = (port.name for port in program.outputs)
        tensors = tensors_by_name(dict(zip(names, program.run(feed), strict=True)))
        if save is not None:
            with _writing(save):
                write_npz(save, tensors)
        facts = views.heading(subject.name, program) | {
            "inputs": views.tensor_facts(tensors_by_name(feed)),
            "outputs": views.tensor_facts(tensors),
        }
        _show(output, facts, views.run_sections(facts))


def verify(
    model: Runnable,
    target: Target = None,
    precision: Precision = None,
    input_dim: Dims = None,
    inputs: Values = None,
    dynamic: Dynamic = False,
    tolerance: Annotated[
        str | None,
        typer.Option(metavar="X", help="The relative RMS error to allow. Default: measured."),
    ] = None,
    origin: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="What a saved program was compiled from."),
    ] = None,
    per_node: Annotated[
        bool, typer.Option("--per-node", help="Name the first node that goes wrong, and why.")
    ] = False,
    engine: Annotated[str | None, typer.Option(metavar="NAME", help="As for `farm sweep`.")] = None,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="As for a job.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="As for a job.")] = None,
    batch: Annotated[str | None, typer.Option(metavar="N", help="As for `farm sweep`.")] = None,
    db: Database = None,
    skip_pass: SkipPasses = None,
    verify_passes: VerifyPasses = False,
    dump: Dump = None,
    config: ConfigFile = None,
    output: Format = TextOrJson.TEXT,
) -> None:
    """Check a model as a sweep would. Exits 1 unless it passes."""
    settings = load_config(config).with_flags({"db": db})
    forced = (
        settings.with_flags({"tolerance": tolerance}).tolerance if tolerance is not None else {}
    )
    options = _options(skip_pass, verify_passes, dump)
    if per_node or engine or timeout or memory or batch:
        if origin or dump:
            supervised = "--per-node, --engine, --batch, --timeout and --memory"
            raise UsageError(f"{supervised} take a model, and neither --model nor --dump")
        from farm.commands import diagnose

        flags = {"target": target, "precision": precision or "fp32", "tolerance": tolerance}
        flags |= {"engine": engine, "timeout": timeout, "memory": memory, "batch": batch}
        examined = diagnose.examined(model, settings, **flags)
        return diagnose.verify_supervised(examined, input_dim, inputs, options, per_node, output)
    build = Build(target=target, precision=precision, dynamic=dynamic, options=options)
    with open_subject(
        model, settings, input_dim, inputs, model_source=origin, verifying=build, output=output
    ) as subject:
        program, _ = subject.program(build)
        result = _verified(subject, program, forced)
    _show(output, views.result_facts(result), views.verdict_sections(result))
    if result.message is not None:
        raise GateFailed(f"{result.status}: {result.message.splitlines()[0]}")
    return None


def _verified(
    subject: Subject, program: "compiler.Program", forced: Mapping[str, float]
) -> DetailedResult:
    expectation = subject.expectation()
    model, compiled = expectation.model, CompiledProgram(program)
    tolerance = (forced or subject.config.model(model.name).tolerance).get(program.precision)
    # A sweep judges its timed calls too, so a fault that shows only in them must show here.
    timed = not is_simulated(program.target.name)
    calls = make_calls(compiled, expectation.cases, timed=timed)
    verdict = verdicts.judge(expectation, calls.first, program.precision, tolerance, calls.later)
    return DetailedResult(
        **views.heading(subject.name, program),
        **compiled.facts(),
        **verdict.as_fields(),
        checks=verdict.checks(expectation.cases),
        shapes=expectation.shapes[0],
        checked_shapes=expectation.shapes,
        source=subject.source,
        model_sha256=model.sha256,
        host=socket.gethostname(),
        toolchain=program.target.toolchain,
        driver=program.target.driver,
    )


def perf(
    model: Runnable,
    target: Target = None,
    precision: Precision = None,
    input_dim: Dims = None,
    inputs: Values = None,
    dynamic: Dynamic = False,
    repeats: Annotated[int, typer.Option("--repeats", "-n", min=1, help="Timed calls.")] = 20,
    top: Annotated[int, typer.Option(min=0, help="Print so many kernels; 0 for all.")] = 0,
    tune: Tune = False,
    skip_pass: SkipPasses = None,
    config: ConfigFile = None,
    output: Format = TextOrJson.TEXT,
) -> None:
    """Time a model as a whole, and each kernel with the ONNX nodes behind it."""
    options = dataclasses.replace(_options(skip_pass), tune=tune)
    build = Build(target=target, precision=precision, dynamic=dynamic, options=options)
    with open_subject(model, load_config(config), input_dim, inputs, output=output) as subject:
        program, seconds = subject.program(build)
        feed = subject.feed()
        samples = program.benchmark(feed, repeats)
        kernels = _kernel_times([program.profile(feed) for _ in range(min(repeats, 5))])
        kinds = Counter(kernel["kind"] for kernel in kernels)
        totals = [
            {
                "kind": kind,
                "launches": count,
                "ms": sum(k["ms"] for k in kernels if k["kind"] == kind),
            }
            for kind, count in kinds.items()
        ]
        facts = views.heading(subject.name, program) | {
            "shapes": {name: tensor.shape for name, tensor in tensors_by_name(feed).items()},
            "compile_s": seconds,
            "tuned": tune,
            "latency_ms": statistics.median(samples),
            "latency_samples_ms": samples,
            "host_reads": program.host_reads,
            "peak_device_bytes": program.peak_device_bytes,
            "kernels": kernels,
            "kinds": totals,
            "missed_fast_paths": list(program.missed_fast_paths),
        }
        _show(output, facts, views.perf_sections(facts, top))


def _kernel_times(profiles: "Sequence[Sequence[compiler.KernelTime]]") -> list[dict[str, Any]]:
    """Each launch's median time. A random model may launch other kernels from call to call."""
    launches = [[launch.name for launch in profile] for profile in profiles]
    alike = [p for p, names in zip(profiles, launches, strict=True) if names == launches[0]]
    return [
        {
            "name": same[0].name,
            "kind": same[0].kind,
            "ms": statistics.median(launch.ms for launch in same),
            "origins": list(same[0].origins),
        }
        for same in zip(*alike, strict=True)
    ]


def _options(
    skip: Sequence[str] | None, verify_passes: bool = False, dump: Path | None = None
) -> compiler.Options:
    names = frozenset(name.strip() for flag in skip or () for name in flag.split(","))
    if unknown := sorted(names - set(compiler.PASSES)):
        raise UsageError(
            f"--skip-pass cannot be {unknown[0]!r}: choose from {', '.join(compiler.PASSES)}"
        )
    if dump is not None:
        with _writing(dump):
            dump.mkdir(parents=True, exist_ok=True)
    return compiler.Options(skip_passes=names, verify=verify_passes, dump=dump)


def _check_writable(path: Path | None, subject: Subject) -> None:
    """Before the work, and so that a slip of the hand does not replace the model."""
    if path is None:
        return
    if not path.parent.is_dir() or path.is_dir():
        raise UsageError(f"cannot write {path}: give a file in a folder that exists")
    sources = [Path(subject.name)] * bool(subject.saved) + [m.path for m in [subject.model] if m]
    if path.exists() and any(map(path.samefile, sources)):
        raise UsageError(f"-o {path} would overwrite the input")


@contextmanager
def _writing(path: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _show(output: TextOrJson, facts: dict[str, Any], sections: Sequence[Section]) -> None:
    if output is TextOrJson.JSON:
        print_json(facts)
    else:
        emit(sections)
