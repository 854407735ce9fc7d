"""Writes the samples of the present format. Once released, a version's samples never change."""

from pathlib import Path

import compiler
from compiler.saved.file import VERSION
from tests.compiler.runtime.models import control, product

for target in ("ref", "cpu:x86-64"):
    name = f"version-{VERSION}-{target.removeprefix('cpu:')}.farm"
    compiler.compile(control(), target).save(Path(__file__).parent / name)

# A simulated kernel links to the simulator, so there is a sample for each matrix instruction.
for architecture in ("gfx90a", "gfx942", "gfx1100", "gfx1201", "sm_80", "sm_90"):
    path = Path(__file__).parent / "simulated" / f"version-{VERSION}-{architecture}.farm"
    compiler.compile(product(), f"sim:{architecture}", "fp16").save(path)
