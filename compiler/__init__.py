"""An ONNX compiler for CPUs and for AMD's and NVIDIA's GPUs. This is all of its public interface.

program = compiler.compile("model.onnx", target="cpu", precision="fp32")
outputs = program.run({"input": array})
"""

from compiler import backend
from compiler.errors import Category, Error, Stage
from compiler.frontend.registry import OperatorSupport, operators
from compiler.ir.signature import Port
from compiler.options import Options
from compiler.passes import PASSES, REQUIRED_PASSES
from compiler.pipeline import Summary, compile, load, read
from compiler.program import KernelInfo, KernelTime, Program
from compiler.runtime.dlpack import DeviceArray
from compiler.saved.file import is_saved_program
from compiler.targets import TargetInfo, check_target, describe_target

__all__ = [
    "PASSES",
    "REQUIRED_PASSES",
    "Category",
    "DeviceArray",
    "Error",
    "KernelInfo",
    "KernelTime",
    "OperatorSupport",
    "Options",
    "Port",
    "Program",
    "Stage",
    "Summary",
    "TargetInfo",
    "backend",
    "check_target",
    "compile",
    "describe_target",
    "is_saved_program",
    "load",
    "operators",
    "read",
]
