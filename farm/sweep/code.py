"""The code under test: where it is, and the copy that a cluster's nodes get."""

import importlib.machinery
import importlib.util
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from farm.config import Config
from farm.engines import FOREIGN_TARGETS, ONNXRUNTIME, OPENVINO
from farm.errors import UsageError
from farm.provenance import DISTRIBUTION, Revision, branch_of, revision_of
from farm.results import OWN_ENGINE, is_simulated

_ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = ("compiler", "farm", "model_zoo", "reports")


@dataclass(frozen=True)
class EngineCode:
    name: str
    """As rows have it, and as `load_engine` takes it."""
    location: Path
    """The top-level module's file or the package's folder."""

    @property
    def is_users(self) -> bool:
        """Whether nodes cannot be expected to have it installed."""
        installed = {"site-packages", "dist-packages"} & set(self.location.parts)
        return self.name != OWN_ENGINE and not installed

    @property
    def _file(self) -> Path:
        return self.location / "__init__.py" if self.location.is_dir() else self.location

    def revision(self) -> Revision:
        distribution = DISTRIBUTION if self.name == OWN_ENGINE else self.location.stem
        return revision_of(self._file, distribution)

    def branch(self) -> str | None:
        return branch_of(self._file)

    def check_target(self, target: str) -> None:
        if self.name == OWN_ENGINE:
            import compiler

            try:
                compiler.check_target(target)
            except ValueError as error:
                raise UsageError(str(error)) from None
            return
        choices = ("auto", "cpu") if self.name == OPENVINO else FOREIGN_TARGETS
        if target not in choices:
            raise UsageError(f"unknown target {target!r}: {self.name} takes {', '.join(choices)}")


def find_engine(given: str, also_in: Sequence[str] = ()) -> EngineCode:
    """From a name, `MODULE[:NAME]` or `FILE.py`. Nothing is imported: that could crash."""
    if given == OWN_ENGINE:
        return EngineCode(given, _ROOT / "compiler")
    folders = [*also_in, *sys.path, str(Path.cwd())]
    name = given
    if match := re.fullmatch(r"(.*)\.py(:\w+)?", given):
        file = Path(match[1]).expanduser().absolute()
        name, folders = file.name + (match[2] or ""), [str(file.parent)]
    if re.fullmatch(r"[\w-]+(\.\w+)*(:\w+)?", name):
        top = re.split("[.:]", name)[0]
        spec = importlib.machinery.PathFinder.find_spec(top, folders)
        if spec is None and not match:
            spec = importlib.util.find_spec(top)  # An editable install has a finder of its own.
        if spec and (places := [*(spec.submodule_search_locations or ()), spec.origin])[0]:
            return EngineCode(name, Path(str(places[0])).absolute())
    if given == OPENVINO:
        raise UsageError("OpenVINO is not installed: pip install --no-deps openvino")
    raise UsageError(
        f"cannot find the engine {given!r}: give {OWN_ENGINE}, {ONNXRUNTIME}, {OPENVINO}, or a "
        "module or Python file with prepare(model, device) or compile(request)"
    )


def find_engines(config: Config, also_in: Sequence[str] = ()) -> tuple[Config, list[EngineCode]]:
    """The engines, and the configuration with their names and a target that all of them take."""
    engines = [*dict.fromkeys(find_engine(given, also_in) for given in config.engine)]
    names = tuple(engine.name for engine in engines)
    if len(set(names)) < len(names):
        raise UsageError("two engines have the same name, so their rows could not be told apart")
    if config.engine_option and set(names) <= {OWN_ENGINE, ONNXRUNTIME}:
        raise UsageError(f"the engine {names[0]} takes no --engine-option")
    # For any engine but our own, `auto` is the CPU.
    target = "cpu" if len(engines) > 1 and config.target == "auto" else config.target
    for engine in engines:
        engine.check_target(target)
    runs_on_gpu = target in ("auto", "cuda", "hip") or is_simulated(target)
    if config.tune and not (OWN_ENGINE in names and runs_on_gpu):
        raise UsageError(f"--tune needs the engine {OWN_ENGINE} and a GPU target: cuda or hip")
    return replace(config, engine=names, target=target), engines


def shipment(engines: Sequence[EngineCode], folder: Path) -> list[Path]:
    """A copy in `folder`, laid out as the wheel is, of what every node must run."""
    litter = shutil.ignore_patterns("__pycache__", ".*")
    copies = [shutil.copytree(_ROOT / name, folder / name, ignore=litter) for name in _PACKAGES]
    if not (folder / "compiler" / "kernels").exists() and (_ROOT / "kernels").is_dir():
        shutil.copytree(_ROOT / "kernels", folder / "compiler" / "kernels", ignore=litter)
    users = (e.location for e in engines if e.is_users and e.location.name not in _PACKAGES)
    return [*copies, *dict.fromkeys(users)]
