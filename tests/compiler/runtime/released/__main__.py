"""Writes the samples of the present format. Once released, a version's samples never change."""

from pathlib import Path

import compiler
from compiler.saved.file import VERSION
from tests.compiler.runtime.models import control

for target in ("ref", "cpu:x86-64"):
    name = f"version-{VERSION}-{target.removeprefix('cpu:')}.farm"
    compiler.compile(control(), target).save(Path(__file__).parent / name)
