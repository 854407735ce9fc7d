"""The project's compiler as an engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import compiler
from farm.engines.interface import Compiled, Device, Engine, Feed, Refusal, Request
from farm.results import Blocker, Kernel, KernelTime, Stage

# The first call grows the arena, the second binds launches to it, and the third records graphs.
_GPU_WARM_UP_CALLS = 3


class OwnCompiler(Engine):
    def describe(self, target: str) -> Device:
        with _classified():
            info = compiler.describe_target(target)
        return Device(
            target=info.name,
            hardware=info.hardware,
            runnable=info.runnable,
            toolchain=info.toolchain,
            driver=info.driver,
            compiles_without_device=True,
        )

    def compile(self, request: Request) -> Compiled:
        options = compiler.Options(
            cache=not request.cold,
            threads=request.threads,
            verify=request.verify_passes,
            skip_passes=request.skip_passes,
            on_stage=lambda stage: request.on_stage(Stage(stage)),
        )
        # `farm check` and `farm bisect` drive older compilers, which lack the newer options.
        if request.tune:
            options = replace(options, tune=request.tune)
        if request.before_device:
            options = replace(options, before_device=request.before_device)
        with _classified():
            return CompiledProgram(
                compiler.compile(
                    request.path, request.target, request.precision, request.shapes, options=options
                )
            )


class CompiledProgram(Compiled):
    def __init__(self, program: "compiler.Program") -> None:
        self._program = program
        self._first_count = program.compile_count
        self._has_run = False
        self.warm_up_calls = _GPU_WARM_UP_CALLS if program.target.gpu else 1

    def run(self, feed: Feed) -> list[Any]:
        self._has_run = True
        with _classified():
            return self._program.run(feed)

    def kernel_times(self, feed: Feed) -> list[KernelTime]:
        with _classified():
            return [
                KernelTime(each.name, each.kind, each.ms, 1, tuple(each.origins))
                for each in self._program.profile(feed)
            ]

    def place(self, feed: Feed) -> dict[str, Any]:
        with _classified():
            return self._program.to_device(super().place(feed))

    def overwrite(self, placed: dict[str, Any], feed: Feed) -> None:
        if not self._program.target.gpu:
            super().overwrite(placed, feed)
            return
        # A device array cannot be written, so the old ones are freed for the new ones to reuse.
        placed.clear()
        placed.update(self.place(feed))

    def restore(self, placed: dict[str, Any], feed: Feed) -> None:
        """Our programs must leave their inputs alone, so one that does not is to fail."""

    def to_host(self, outputs: list[Any]) -> list[Any]:
        with _classified():
            return [
                each.numpy() if isinstance(each, compiler.DeviceArray) else each for each in outputs
            ]

    def facts(self) -> dict[str, Any]:
        program = self._program
        kernels = tuple(
            Kernel(each.name, each.kind, each.registers, each.spills, each.shared_bytes)
            for each in program.kernels
            if each.registers is not None
        )
        return {
            "stage_seconds": dict(program.stage_seconds),
            "program_size": program.size_bytes,
            "code_hash": program.code_hash,
            "kernels": kernels,
            "spills": sum(kernel.spills or 0 for kernel in kernels) if kernels else None,
            "host_operators": tuple(program.host_operators),
            "recompiles": program.compile_count - self._first_count if self._has_run else None,
            "peak_device_bytes": program.peak_device_bytes if self._has_run else None,
        }


@contextmanager
def _classified() -> Iterator[None]:
    try:
        yield
    except compiler.Error as error:
        raise Refusal(
            error.category.value,
            str(error),
            stage=error.stage and error.stage.value,
            operator=error.operator,
            node=error.node,
            pass_name=error.pass_name,
            blockers=tuple(
                Blocker(each.category.value, str(each), each.operator, each.node)
                for each in error.blockers
            ),
        ) from error
