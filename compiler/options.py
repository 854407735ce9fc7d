"""Settings of one compile, beyond its target, precision and shapes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from compiler.errors import Stage


@dataclass(frozen=True, kw_only=True)
class Options:
    cache: bool = True
    """Whether built kernels are read from and written to the disk cache. Off: a cold compile."""

    threads: int | None = None
    """Cores for building kernels and for the CPU target. None: all that the process may use."""

    in_place: Collection[str] = ()
    """Inputs that a run may overwrite, by name or by a pattern such as `past*`.

    An output that only adds positions to such an input, as a decoder's present cache does to its
    past one, then shares that input's memory.
    """

    tune: bool = False
    """Choose each GPU kernel's configuration by timing its candidates, not by the cost model."""

    verify: bool = False
    """Check the graph's invariants after each pass."""

    skip_passes: frozenset[str] = frozenset()
    """Names, from `compiler.PASSES`, of passes to leave out.

    For debugging, a name from `compiler.REQUIRED_PASSES` ends the pipeline before that pass, and
    NumPy then evaluates the graph as it stands.
    """

    dump: Path | None = None
    """A folder that receives each stage's graph, the kernel source and the code objects."""

    on_stage: Callable[[Stage], None] | None = None
    """Called as each stage begins, so that a supervisor knows where a crash happened."""

    before_device: Callable[[], None] | None = None
    """Called once the kernels are built, before the weights go to the device.

    It may block until the device is free. Without it, the upload overlaps the build.
    """
