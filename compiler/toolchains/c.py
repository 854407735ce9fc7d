"""The machine's C compiler, for the `cpu` target."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from compiler.errors import Category, Error
from compiler.hardware.processors import Level
from compiler.plan import Kernel
from compiler.toolchains.sources import KERNELS
from compiler.toolchains.toolchain import CodeObject, Toolchain

_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-ftree-vectorize",
    "-fopenmp-simd",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=fast",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-semantic-interposition",
    "-Werror=implicit-function-declaration",
    "-Wno-psabi",
    "-pthread",
)


@dataclass(frozen=True)
class Command:
    """A compiler that takes GCC's options."""

    words: tuple[str, ...]
    version: str


def find_compiler(variable: str, names: Sequence[str]) -> Command:
    """The command in the environment's `variable`, or else the first of `names` on the path."""
    if chosen := os.environ.get(variable, "").strip():
        program, *options = shlex.split(chosen)
        if path := shutil.which(program):
            return _identify((path, *options))
        raise Error(Category.TOOLCHAIN, f"{variable} names {program!r}, which is not a program")
    if path := next(filter(None, map(shutil.which, names)), None):
        return _identify((path,))
    message = f"found none of {', '.join(names)}: install one, or name a compiler in {variable}"
    raise Error(Category.TOOLCHAIN, message)


@cache
def _identify(words: tuple[str, ...]) -> Command:
    done = _run([*words, "--version"])
    if done.returncode or not done.stdout.strip():
        raise Error(Category.TOOLCHAIN, f"`{shlex.join(words)} --version` failed: {done.stderr}")
    return Command(words, " ".join([done.stdout.strip().splitlines()[0], *words[1:]]))


def _run(words: Sequence[str], folder: str | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            words,
            cwd=folder,
            env={**os.environ, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise Error(Category.TOOLCHAIN, f"cannot run {words[0]}: {error}") from error


def build_library(toolchain: Toolchain, command: Command, source: str) -> bytes:
    """A shared library from `source`, with the toolchain's flags."""
    try:
        with tempfile.TemporaryDirectory(prefix="farm-") as folder:
            unit = f"kernels{toolchain.source_suffix}"
            Path(folder, unit).write_text(source, encoding="utf-8")
            options = [*toolchain.flags, "-shared", "-fPIC", "-pipe", f"-I{KERNELS}"]
            done = _run([*command.words, *options, unit, "-o", "kernels.so", "-lm"], folder)
            if done.returncode:
                raise toolchain.failure(done.stderr or f"exit status {done.returncode}")
            return Path(folder, "kernels.so").read_bytes()
    except OSError as error:
        raise Error(Category.TOOLCHAIN, f"cannot build in a temporary folder: {error}") from error


class CCompiler(Toolchain):
    source_suffix = ".c"
    image_suffix = ".so"

    def __init__(self, level: Level) -> None:
        self._command = find_compiler("CC", ("gcc", "clang", "cc"))
        self.architecture = level.architecture
        self.description = self._command.version
        self.flags = (*_FLAGS, *level.flags.split())

    def build(self, kernels: Sequence[Kernel]) -> CodeObject:
        image = build_library(self, self._command, self.source(kernels))
        return CodeObject(image, {kernel.name: None for kernel in kernels})
