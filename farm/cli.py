"""The `farm` command. Only the module of the command that is called gets imported."""

import importlib
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated

import typer

from farm import streams
from farm.errors import FarmError, UsageError
from farm.text import one_line

# Name: where it is under farm.commands (a function, or a Typer for a group), and its summary.
COMMANDS = {
    "sweep": ("sweep:sweep", "Compile, check and time models, and store the results."),
    "check": ("check:check", "Tell whether the working tree made a model slower or wrong."),
    "report": ("report:report", "Tell what got worse, and what got better."),
    "publish": ("publish:publish", "Write the history as a static site."),
    "triage": ("triage:triage", "Group failures by cause, the most rewarding fix first."),
    "show": ("show:show", "Print one model's history."),
    "compare": ("compare:compare", "Set two runs or engines side by side."),
    "known": ("known:app", "Quiet failures that are tracked elsewhere."),
    "accept": ("accept:accept", "Accept a slowdown as the new level, or a refusal as expected."),
    "reduce": ("diagnose:reduce", "Cut a failing model down to a few nodes."),
    "bisect": ("diagnose:bisect", "Name the guilty pass or commit."),
    "rerun": ("rerun:rerun", "Run the regressed jobs again, to confirm them."),
    "status": ("runs:status", "Show how far the live runs, or the latest one, have come."),
    "runs": ("runs:app", "List runs, or delete some."),
    "results": ("results:results", "Print the rows of a run."),
    "import": ("results:import_", "Load rows from JSON or CSV."),
    "node": ("node:app", "Make this machine a node of a cluster."),
    "zoo": ("zoo:app", "List and download models, and prune the cache."),
    "read": ("model:read", "Import one model and describe it."),
    "compile": ("model:compile_", "Compile one model, and save the program."),
    "run": ("model:run", "Run one model or saved program."),
    "verify": ("model:verify", "Check one model or saved program against its reference."),
    "perf": ("model:perf", "Time one model or saved program, kernel by kernel."),
    "doctor": ("doctor:doctor", "Say what this machine has and lacks, and test its GPU."),
    "ops": ("ops:ops", "List the supported operators."),
}

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    streams.protect()
    try:
        command = typer.main.get_command(_application(called=arguments[0]))
        try:
            code = command.main(arguments, prog_name="farm", standalone_mode=False)
        finally:
            sys.stdout.flush()
    except FarmError as error:
        return _fail(str(error), error.exit_code)
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except Exception as error:
        if isinstance(error, PermissionError) and error.filename:
            return _fail(f"cannot use {error.filename}: {error.strerror}", UsageError.exit_code)
        # Click's exceptions have no name that is public in every supported Typer.
        if describe := getattr(error, "format_message", None):
            called = getattr(getattr(error, "ctx", None), "command_path", "farm")
            return _fail(f"{describe()} (see `{called} --help`)", UsageError.exit_code)
        traceback.print_exc()
        return FarmError.exit_code
    return code if isinstance(code, int) else 0


def _fail(message: str, code: int) -> int:
    print(f"farm: {one_line(message)}", file=sys.stderr)
    return code


def _application(called: str) -> typer.Typer:
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_root)
    for name, (place, summary) in COMMANDS.items():
        if name != called:
            app.command(name, short_help=summary)(lambda: None)
            continue
        module, attribute = place.split(":")
        command = getattr(importlib.import_module(f"farm.commands.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, help=command.info.help or summary)
        else:
            app.command(name)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from farm.provenance import package_version

        print(package_version())
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print it and end."),
    ] = False,
) -> None:
    """A benchmark and regression farm for ONNX compilers."""
