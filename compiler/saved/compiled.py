"""What a compile produces, apart from the weights: the data that is run, and that is saved."""

from dataclasses import dataclass

from compiler.ir.graph import Graph
from compiler.ir.signature import Signature
from compiler.plan import Block, Kernel, Plan
from compiler.targets import TargetInfo
from compiler.toolchains.toolchain import CodeObject


@dataclass(frozen=True)
class Compiled:
    target: TargetInfo
    precision: str
    signature: Signature
    body: Graph | Plan
    """A graph on `ref`. A plan's weights are empty buffers, whose contents the engine has."""
    code: tuple[CodeObject, ...]
    code_hash: str
    missed_fast_paths: tuple[str, ...] = ()


def kernels_of(block: Block) -> list[Kernel]:
    """Each once, in the order of their first launches."""
    kernels = [launch.kernel for launch in block.launches()]
    kernels += [launch.wide.kernel for launch in block.launches() if launch.wide]
    return list({kernel.name: kernel for kernel in kernels}.values())
