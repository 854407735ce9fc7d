"""`farm ops`."""

from typing import Annotated

import typer

import compiler
from farm.commands.options import Format, TextOrJson, print_json
from farm.commands.reporting import emit
from farm.config import covers
from farm.errors import UsageError
from reports.figures import counted
from reports.formats.document import Section


def ops(
    patterns: Annotated[
        list[str] | None, typer.Argument(metavar="[GLOB]...", help="Only these operators.")
    ] = None,
    output: Format = TextOrJson.TEXT,
) -> None:
    """List the operators that the compiler imports, and the opset of each of their versions."""
    found = sorted(
        (operator.domain or "ai.onnx", operator.name, list(operator.versions))
        for operator in compiler.operators()
        if not patterns or any(covers(pattern, operator.name) for pattern in patterns)
    )
    if not found:
        raise UsageError(f"no supported operator matches {' or '.join(patterns or ())}")
    header = ("domain", "name", "versions")
    if output is TextOrJson.JSON:
        print_json([dict(zip(header, row, strict=True)) for row in found])
    else:
        rows = [(domain, name, " ".join(map(str, versions))) for domain, name, versions in found]
        emit([Section(counted(len(rows), "operator"), header=header, rows=rows)])
