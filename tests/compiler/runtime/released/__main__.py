"""Writes the samples that the present format lacks. Once released, a sample never changes."""

from pathlib import Path

import compiler
from compiler.saved.file import VERSION
from tests.compiler.runtime.models import contractions, control, product


def write(folder, model, target, precision):
    path = Path(__file__).parent / folder / f"version-{VERSION}-{target.split(':')[-1]}.farm"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        compiler.compile(model, target, precision).save(path)


for target in ("ref", "cpu:x86-64"):
    write(".", control(), target, "fp32")

# A simulated kernel links to the simulator, so there is a sample for each matrix instruction.
for architecture in ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_80", "sm_90"):
    write("simulated", product(), f"sim:{architecture}", "fp16")

for target in ("ref", "cpu:x86-64", "sim:gfx942", "sim:sm_90"):
    write("contractions", contractions(), target, "fp16")
