"""`farm doctor`."""

import dataclasses
import itertools
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import compiler
from farm.cluster import gpus
from farm.commands.options import Database, Format, TextOrJson, print_json
from farm.config import load_config
from farm.doctor import checks, selftest
from farm.doctor.card_report import write_report
from farm.doctor.findings import Finding, State, examine_and_collect
from farm.errors import GateFailed, UsageError
from farm.jobs.watch import Report
from farm.sweep.plan import zoo_settings

_DESCRIBE_SECONDS = 60.0


def doctor(
    self_test: Annotated[
        bool,
        typer.Option("--self-test", help="Instead, check every kernel template against `ref`."),
    ] = False,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="T", help="What to test: auto (the default), hip, cuda, cpu, sim:ARCH."
        ),
    ] = None,
    db: Database = None,
    output: Format = TextOrJson.TEXT,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Instead, run the self-test and the benchmarks, and save both."
        ),
    ] = None,
) -> None:
    """Say what this machine has, and how to fix what is missing."""
    gpus.prepare()  # So that the card that is examined is one that a sweep would use.
    if self_test or report:
        return _self_test(target or "auto", report, output)
    if target is not None:
        raise UsageError("--target goes with --self-test or --report")
    config = load_config()
    _show(checks.findings(config, db or config.db, zoo_settings(config)), output)
    return None


def _self_test(target: str, report: Path | None, output: TextOrJson) -> None:
    try:
        compiler.check_target(target)
    except ValueError as error:
        raise UsageError(str(error)) from None
    device, fields = examine_and_collect("Target", partial(_describe, target), _DESCRIBE_SECONDS)
    if device.state is not State.OK:
        raise UsageError(f"cannot test {target}: {device.detail}")
    findings = write_report(report, fields["target"]) if report else selftest.self_test(target)
    shown = _show(itertools.chain([device], findings), output)
    if report and output is TextOrJson.TEXT:
        print(f"The report is in {report}.")
    if failed := [each.subject for each in shown if each.state is State.PROBLEM]:
        raise GateFailed(f"the self-test failed: {', '.join(failed)}")


def _describe(target: str, report: Report) -> tuple[State, str]:
    try:
        found = compiler.describe_target(target)
    except compiler.Error as error:
        return State.PROBLEM, str(error)
    if not found.runnable:
        return State.PROBLEM, f"it only compiles; sim:{found.arch} runs its kernels"
    report(target=found)
    return State.OK, f"{found.name} on {found.hardware}, with {found.toolchain}"


def _show(findings: Iterable[Finding], output: TextOrJson) -> list[Finding]:
    """Prints text as each check ends, so that the user sees which one is slow."""
    shown = []
    for finding in findings:
        shown.append(finding)
        if output is TextOrJson.TEXT:
            print(f"{finding.state:8} {finding.subject:19} {finding.detail}", flush=True)
    if output is TextOrJson.JSON:
        print_json([dataclasses.asdict(finding) for finding in shown])
    return shown
