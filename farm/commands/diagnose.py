"""`farm reduce`, `farm bisect`, and the supervised forms of `farm verify`."""

import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import onnx
import typer

import model_zoo
from farm.commands import model_views
from farm.commands.names import engine_named, model_named, revision_named
from farm.commands.options import Database, Format, TextOrJson, print_json
from farm.commands.reporting import chosen, emit
from farm.commands.tensor_flags import parse_dims, parse_values
from farm.config import Config, load_config
from farm.diagnose import commits, nodes
from farm.diagnose.cutting import PRODUCER, name_node
from farm.diagnose.git import repository_with
from farm.diagnose.passes import bisect_passes
from farm.diagnose.reduction import Reduced, reduce_model
from farm.diagnose.trials import Trials, causes_of, open_trials, works
from farm.errors import GateFailed, UsageError
from farm.jobs import Job
from farm.jobs.job import DetailedResult
from farm.results import OWN_ENGINE, Result, Status
from farm.sweep import plan
from farm.text import one_line
from model_zoo.skeleton import read_skeleton
from reports.figures import counted, error_figure
from reports.formats.document import Section
from reports.metrics import Kind
from reports.signatures import LOCATED, Cause, headline

if TYPE_CHECKING:
    import compiler

Source = Annotated[
    str, typer.Argument(metavar="MODEL", help="A SOURCE of one model, or its name in a report.")
]
Target = Annotated[str | None, typer.Option(metavar="T", help="As for `farm sweep`.")]
Precision = Annotated[
    str | None, typer.Option(metavar="P", help="Default: fp32, and fp16 if all is well there.")
]
Engine = Annotated[str | None, typer.Option(metavar="NAME", help="As for `farm sweep`.")]
Timeout = Annotated[
    str | None, typer.Option(metavar="TIME", help="For each trial. Keep it short for a hang.")
]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="For each trial.")]
Batch = Annotated[str | None, typer.Option(metavar="N", help="As for `farm sweep`.")]
Tolerance = Annotated[str | None, typer.Option(metavar="X", help="As for `farm sweep`.")]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Default: farm.toml here.")
]

_MOST_NODES = 12
_WRITTEN = {"model.onnx", "model.data", "test_data_set_0"}


@dataclass(frozen=True)
class Examined:
    """One model's jobs, at each precision that may be looked at."""

    jobs: Sequence[Job]
    settings: model_zoo.Settings
    engine_location: Path


def examined(source: str, config: Config, **flags: str | None) -> Examined:
    config = config.with_flags(flags)
    # Of the several engines that farm.toml may name, the first is the one under test.
    engine = engine_named(config.engine[0], config)
    engine.check_target(config.target)
    if flags.get("engine") and len(config.engine) > 1:
        raise UsageError("--engine takes one engine here")
    if engine.is_users:
        sys.path.append(str(engine.location.parent))
    # A flag outranks the model's own table in farm.toml, too.
    given = {key for key, value in flags.items() if value is not None}
    tables = {
        pattern: {key: value for key, value in table.items() if key not in given}
        for pattern, table in config.models.items()
    }
    config = replace(config, engine=(engine.name,), models=tables)
    settings = plan.zoo_settings(config)
    with plan.zoo_errors():
        model = model_named(source, config)
    try:
        model_zoo.pull(model, settings)
    except model_zoo.FetchError as error:
        if not error.transient:
            raise UsageError(str(error)) from None
    batches = config.batch if flags.get("batch") else [None]
    jobs = [
        plan.make_job(config, model, precision, engine.name, batch)
        for precision in config.precision
        for batch in batches
    ]
    return Examined(jobs, settings, engine.location)


def reduce(
    model: Source,
    folder: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Default: NAME-reduced.")
    ] = None,
    signature: Annotated[
        str | None, typer.Option(metavar="ID", help="Which of several blockers to keep.")
    ] = None,
    target: Target = None,
    precision: Precision = None,
    engine: Engine = None,
    timeout: Timeout = None,
    memory: Memory = None,
    tolerance: Tolerance = None,
    batch: Batch = None,
    config: ConfigFile = None,
    db: Database = None,
    output: Format = TextOrJson.TEXT,
) -> None:
    """Cut a failing model down to the fewest nodes that fail with the same signature."""
    flags = {"timeout": timeout, "memory": memory, "tolerance": tolerance, "engine": engine}
    settings = load_config(config).with_flags({"db": db})
    subject = examined(model, settings, target=target, precision=precision, batch=batch, **flags)
    name = subject.jobs[0].model.name
    folder = folder or Path(f"{name.replace('/', '-')}-reduced")
    _check_replaceable(folder, Path(model))
    with open_trials(subject.jobs[0], subject.settings, _tell) as trials:
        failure, cause = _first_failure(trials, subject.jobs, signature)
        try:
            best = reduce_model(trials, failure, cause, lambda better: _write(better, folder))
        except KeyboardInterrupt:
            if folder.exists():
                _tell(f"interrupted; the smallest case so far is in {folder}")
            raise
    # As triage has it. A wrong answer's signature has the operator of its first wrong node.
    if failure.status in LOCATED:
        (cause,) = causes_of(failure, located=True)
    kept = best.submodel.model.graph.node
    command = _verify_command(folder, trials.job, best.result, engine)
    if output is TextOrJson.JSON:
        facts = {"model": name, "folder": str(folder), "signature": cause.signature}
        sizes = {"nodes": len(kept), "original_nodes": best.original_nodes, "trials": trials.count}
        operators = [node.op_type for node in kept]
        print_json(
            facts | sizes | _row(best.result) | {"operators": operators, "reproduce": command}
        )
        return
    notes = [
        *map(name_node, kept[:_MOST_NODES]),
        f"{best.result.status}, signature {cause.signature}: {_headline(best.result)}",
        f"Reproduce it with: {command}",
    ]
    title = (
        f"Reduced {name} from {counted(best.original_nodes, 'node')} to {len(kept)}, in {folder}"
    )
    emit([Section(title, notes)])


def bisect(
    model: Source,
    passes: Annotated[bool, typer.Option("--passes", help="Find the guilty pass.")] = False,
    good: Annotated[
        str | None,
        typer.Option(metavar="COMMIT", help="Where all is well: a commit, run, branch or A..B."),
    ] = None,
    bad: Annotated[str | None, typer.Option(metavar="COMMIT", help="Default: HEAD.")] = None,
    kind: Annotated[
        str | None,
        typer.Option(
            "--kind", metavar="KIND", help=f"{', '.join(Kind)}. Default: whichever is worse."
        ),
    ] = None,
    repo: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: here, else where the engine is.")
    ] = None,
    build: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="A shell command to build each commit.")
    ] = None,
    target: Target = None,
    precision: Precision = None,
    engine: Engine = None,
    timeout: Timeout = None,
    memory: Memory = None,
    tolerance: Tolerance = None,
    batch: Batch = None,
    config: ConfigFile = None,
    db: Database = None,
    output: Format = TextOrJson.TEXT,
) -> None:
    """Name the pass (--passes) or the commit (--good, --bad) that makes a model fail or slow."""
    if passes == (good is not None) or (passes and (bad or kind or repo or build)):
        raise UsageError("give either --passes, or --good COMMIT with --bad COMMIT")
    kinds = chosen("--kind", [kind.replace("speed", Kind.LATENCY)] if kind else [], list(Kind))
    if len(kinds) > 1:
        raise UsageError("--kind takes one kind")
    flags = {"timeout": timeout, "memory": memory, "tolerance": tolerance, "engine": engine}
    settings = load_config(config).with_flags({"db": db})
    subject = examined(model, settings, target=target, precision=precision, batch=batch, **flags)
    if good is None:
        return _bisect_passes(subject, output)
    places = [repo] if repo else [Path.cwd(), subject.engine_location.parent]
    if ".." in good and bad is None:  # As a report prints the commits of a regression.
        good, _, bad = good.partition("..")
    good, bad = (revision_named(end, settings, places) for end in (good, bad or "HEAD"))
    code = commits.Code(
        repository=repository_with(good, places),
        engine_location=subject.engine_location,
        build=build,
    )
    ends, wanted = (good, bad), Kind(kinds[0]) if kinds else None
    found = commits.bisect_commits(subject.jobs, subject.settings, ends, wanted, code, _tell)
    return _print_commit(found, output)


def _bisect_passes(subject: Examined, output: TextOrJson) -> None:
    if subject.jobs[0].engine != OWN_ENGINE:
        raise UsageError("--passes needs the project's own compiler: other engines name no passes")
    from compiler import passes

    with open_trials(subject.jobs[0], subject.settings, _tell) as trials:
        failure, cause = _first_failure(trials, subject.jobs, None)
        found = bisect_passes(trials, passes.ORDER, passes.REQUIRED_PASSES, cause)
    if output is TextOrJson.JSON:
        print_json({"pass": found.name, "evidence": found.evidence} | _row(failure))
        return
    title = f"The guilty pass is {found.name}" if found.name else "No pass is guilty"
    emit([Section(title, [found.evidence])])


def _print_commit(found: commits.GuiltyCommit, output: TextOrJson) -> None:
    first, *others = found.candidates
    if output is TextOrJson.JSON:
        print_json({"commit": None if others else first.sha} | asdict(found))
    else:
        title = f"The guilty commit is {first.sha}"
        title = "One of these is guilty; the rest could not be tested" if others else title
        lines = [f"{commit.sha[:10]} {commit.subject}" for commit in found.candidates]
        emit([Section(title, [*lines, f"{found.kind} at {found.precision}: {found.symptom}"])])
    if others:
        raise GateFailed(f"{len(found.candidates)} commits remain")


def verify_supervised(
    subject: Examined,
    dims: Sequence[str] | None,
    inputs: Sequence[str] | None,
    options: "compiler.Options",
    per_node: bool,
    output: TextOrJson,
) -> None:
    """`farm verify` in a child process, as a job runs."""
    job = subject.jobs[0]
    hints = replace(
        job.hints,
        shapes=parse_dims(dims or ()) or job.hints.shapes,
        values={**job.hints.values, **parse_values(inputs or ())},
    )
    job = replace(job, hints=hints, skip_passes=options.skip_passes, verify_passes=options.verify)
    with open_trials(job, subject.settings, _tell) as trials:
        result = trials.run(detailed=True, timed=True)  # Timed calls are judged too.
        assert isinstance(result, DetailedResult)
        found = nodes.examine(trials, result) if per_node else None
    if output is TextOrJson.JSON:
        print_json(model_views.result_facts(result) | (_nodes_json(found) if found else {}))
    else:
        emit(model_views.verdict_sections(result) + (_node_sections(found) if found else []))
    if not result.status.ok:
        raise GateFailed(f"{result.status}: {_headline(result)}")


def _nodes_json(found: nodes.Examination) -> dict[str, object]:
    def place(node: onnx.NodeProto) -> dict[str, object]:
        return {"name": node.name, "operator": node.op_type, "outputs": list(node.output)}

    first = None
    if culprit := found.culprit:
        first = place(culprit.node) | {"blame": culprit.blame, "evidence": culprit.evidence}
        first["together_with"] = [*map(place, culprit.together_with)]
    errors = [place(e.node) | {"rel_error": e.rel_error, "passed": e.passed} for e in found.errors]
    return {"first_bad_node": first, "nodes": errors}


def _node_sections(found: nodes.Examination) -> list[Section]:
    if found.culprit:
        headline, *notes = nodes.describe(found.culprit, found.nodes)
        return [Section(headline, notes)]
    worst = sorted(found.errors, key=lambda each: (each.passed, -(each.rel_error or 0)))
    rows = [
        [
            name_node(each.node),
            error_figure(each.rel_error),
            "" if each.passed else "off, harmlessly",
        ]
        for each in worst[:_MOST_NODES]
    ]
    title = f"No node spoils the outputs. The largest errors among {counted(len(worst), 'node')}"
    return [Section(title, (), ["node", "relative error", ""], rows)] if rows else []


def _first_failure(
    trials: Trials, jobs: Sequence[Job], signature: str | None
) -> tuple[Result, Cause]:
    """Leaves `trials` at the job that fails."""
    outcomes = []
    for job in jobs:
        trials.job = job
        result = trials.run(locate_s=job.locate_s)
        _tell(f"{result.model}, {result.precision}: {result.status} {_headline(result)}")
        found = [] if works(result) else causes_of(result, located=True)
        for cause, general in zip(found, causes_of(result), strict=False):
            if any(each.signature.startswith(signature or "") for each in (cause, general)):
                return result, general
        told = " and ".join(cause.signature for cause in found) or result.status
        outcomes.append(f"{told} at {result.precision}")
    what = f"does not fail with signature {signature}" if signature else "does not fail"
    raise GateFailed(f"{result.model} {what} on {result.target}: {', '.join(outcomes)}")


def _check_replaceable(folder: Path, source: Path) -> None:
    """Only an earlier reduction is ever overwritten, and not when it is the input."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        ours = read_skeleton(folder / "model.onnx").producer_name == PRODUCER
        ours &= {entry.name for entry in folder.iterdir()} <= _WRITTEN
    except model_zoo.FetchError:
        ours = False
    if not ours or source.resolve().is_relative_to(folder.resolve()):
        raise UsageError(f"{folder} is in the way; name another folder with --output")


def _write(reduced: Reduced, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as staging:
            reduced.submodel.save(Path(staging))
            shutil.rmtree(folder / "test_data_set_0", ignore_errors=True)
            (folder / "model.data").unlink(missing_ok=True)
            for entry in Path(staging).iterdir():
                entry.replace(folder / entry.name)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror}") from None


def _verify_command(folder: Path, job: Job, result: Result, engine: str | None) -> str:
    words = ["farm", "verify", str(folder), "--target", result.target, "--precision", job.precision]
    words += ["--engine", engine or job.engine] * (job.engine != OWN_ENGINE)
    words += ["--timeout", f"{job.timeout_s:g}"] * (result.status is Status.TIMEOUT)
    if result.status is Status.OOM and job.memory_bytes:
        words += ["--memory", str(job.memory_bytes)]
    return shlex.join(words + ["--tolerance", str(job.tolerance)] * bool(job.tolerance))


def _row(result: Result) -> dict[str, object]:
    fields = (
        "target",
        "precision",
        "engine",
        "status",
        "stage",
        "category",
        "message",
        "rel_error",
    )
    return {name: getattr(result, name) for name in fields}


def _headline(result: Result) -> str:
    return headline(result.message or "")


def _tell(line: str) -> None:
    print(one_line(line, 200), file=sys.stderr, flush=True)
