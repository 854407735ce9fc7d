"""How compile time grows with the number of nodes, and how long files take to import.

    python benchmarks/importing.py [--target ref] [MODEL.onnx ...]

Times are the processor's, so they hold on a busy machine too.
"""

import argparse
import itertools
import time

import onnx
from onnx import helper

import compiler


def chain(length: int) -> onnx.ModelProto:
    operators = itertools.cycle([("Tanh", []), ("Add", ["t0"]), ("Sin", []), ("Mul", ["t0"])])
    nodes = [
        helper.make_node(operator, [f"t{i}", *more], [f"t{i + 1}"])
        for i, (operator, more) in zip(range(length), operators, strict=False)
    ]
    first, last = (helper.make_tensor_value_info(f"t{i}", 1, ["n", 8]) for i in (0, length))
    graph = helper.make_graph(nodes, "chain", [first], [last])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--target", default="ref")
    arguments = parser.parse_args()
    compiler.compile(chain(4), arguments.target)
    for length in (5_000, 50_000):
        model, started = chain(length), time.process_time()
        compiler.compile(model, arguments.target, options=compiler.Options(cache=False))
        print(f"a chain of {length:,} nodes compiles in {time.process_time() - started:.2f} s")
    for path in arguments.models:
        started = time.process_time()
        compiler.read(path)
        print(f"{path} is read in {time.process_time() - started:.2f} s")


if __name__ == "__main__":
    main()
