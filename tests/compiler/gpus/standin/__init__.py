"""A ROCm installation for machines with no AMD GPU.

Its libamdhip64 is called through the real hip-python, checks what it is given, and runs launches on
the simulator. Its hipRTC is the real one, but notes which source made each code object.

    python -m tests.compiler.gpus.standin FOLDER    # prints the environment that selects it

`settings.py` lists the variables that choose the cards and plant faults.
"""

import os
import subprocess
from pathlib import Path
from unittest.mock import patch

from compiler.errors import Error
from compiler.toolchains import cache, simulator
from compiler.toolchains.build import build, fingerprint
from compiler.toolchains.c import find_compiler
from compiler.toolchains.hiprtc import find_hiprtc
from tests.compiler.gpus.standin.api import FUNCTIONS
from tests.environment import ROOT, need


def install(folder):
    """Builds it in `folder`, and returns the environment variables that make a process use it."""
    try:
        hiprtc = find_hiprtc().library
    except Error as error:
        need(False, f"hipRTC: {error}")
    libraries = folder / "lib"
    libraries.mkdir(parents=True, exist_ok=True)
    source = Path(__file__).with_name("forward.c").read_text()
    source += "".join(function.definition() for function in FUNCTIONS.values())
    # What the library does not define, hip-python's dlsym finds in the real hipRTC that it links.
    linking = ["-Wl,--no-as-needed", str(hiprtc), f"-Wl,-rpath,{hiprtc.parent}"]
    command = [*find_compiler("CC", ("gcc", "cc")).words, "-shared", "-fPIC", *linking]
    command += ["-xc", "-", "-o", str(libraries / "libstandin.so")]
    subprocess.run(command, input=source, text=True, check=True)
    for name in ("libamdhip64.so", "libhiprtc.so"):
        (libraries / name).unlink(missing_ok=True)
        (libraries / name).symlink_to("libstandin.so")
    # A cache of its own: a code object that was built elsewhere has no source on record.
    own_cache = {"FARM_CACHE": str(folder / "cache")}
    _copy_simulator_runtime(own_cache)
    return {"ROCM_PATH": str(folder), "PYTHONPATH": str(ROOT)} | own_cache


def _copy_simulator_runtime(environment):
    """From this process's cache to the one that `environment` names. It is slow to build."""
    toolchain, unit = simulator.runtime_toolchain(), [simulator.RUNTIME]
    code = build(toolchain, unit, cores=1, use_cache=True)
    with patch.dict(os.environ, environment):
        cache.store(fingerprint(toolchain, unit), code)
