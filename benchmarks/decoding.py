"""One decoding step of a model of TinyLlama's size, with weights in fp16 and in 4-bit blocks.

    python -m benchmarks.decoding [--target cuda] [--past 256] [--prompt N...] [--profile] [--tune]

The graph is the one that onnxruntime-genai's builder writes, and the weights are random. The cache
is updated in place. docs/language-models.md explains the columns of the table that it prints.
"""

import argparse
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import compiler

_HIDDEN, _INNER, _VOCABULARY = 2048, 5632, 32000
_HEADS, _GROUPS, _HEAD_SIZE, _BLOCK = 32, 4, 64, 32
_CALLS = 64
_MICROSOFT = {"domain": "com.microsoft"}


class Decoder:
    def __init__(self, is_quantised: bool) -> None:
        self._is_quantised, self._random = is_quantised, np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[TensorProto] = []

    def model(self, layers: int) -> onnx.ModelProto:
        last = self._node("ReduceSum", "attention_mask", self._weight(np.array([1])), keepdims=0)
        last = self._node(
            "Cast", self._node("Sub", last, self._weight(np.array(1))), to=TensorProto.INT32
        )
        total = self._node("Shape", "attention_mask", start=1)
        total = self._node("Cast", total, to=TensorProto.INT32)
        angles = np.outer(np.arange(2048), 1e4 ** -np.linspace(0, 1, _HEAD_SIZE // 2))
        tables = [self._weight(each(angles).astype(np.float16)) for each in (np.cos, np.sin)]
        gamma = self._weight(np.ones(_HIDDEN, np.float16))
        skip = self._node("Gather", self._weight(self._noise(_VOCABULARY, _HIDDEN)), "input_ids")
        x, caches = self._node("SimplifiedLayerNormalization", skip, gamma), []
        for layer in range(layers):
            caches += (own := [f"{layer}.key", f"{layer}.value"])
            qkv = self._linear(x, _HIDDEN, (_HEADS + 2 * _GROUPS) * _HEAD_SIZE)
            x = self._node(
                "GroupQueryAttention",
                *(qkv, "", "", *(f"past.{name}" for name in own), last, total, *tables),
                also=[f"present.{name}" for name in own],
                **{"num_heads": _HEADS, "kv_num_heads": _GROUPS, "do_rotary": 1, **_MICROSOFT},
            )
            x, skip = self._norm(skip, self._linear(x, _HIDDEN, _HIDDEN), gamma)
            gate, up = self._linear(x, _HIDDEN, _INNER), self._linear(x, _HIDDEN, _INNER)
            x = self._node("Mul", self._node("Mul", gate, self._node("Sigmoid", gate)), up)
            x, skip = self._norm(skip, self._linear(x, _INNER, _HIDDEN), gamma)
        outputs = [self._linear(x, _HIDDEN, _VOCABULARY), *(f"present.{name}" for name in caches)]
        port, cache = helper.make_tensor_value_info, ["batch", _GROUPS, "past", _HEAD_SIZE]
        inputs = [
            port("input_ids", TensorProto.INT64, ["batch", "sequence"]),
            port("attention_mask", TensorProto.INT64, ["batch", "total"]),
            *(port(f"past.{name}", TensorProto.FLOAT16, cache) for name in caches),
        ]
        results = [port(name, TensorProto.FLOAT16, None) for name in outputs]
        model = helper.make_model_gen_version(
            helper.make_graph(self._nodes, "decoder", inputs, results),
            opset_imports=[helper.make_opsetid("", 21)],
        )
        model.graph.initializer.extend(self._weights)
        return model

    def _node(self, operator: str, *inputs: str, also: Any = (), **attributes: Any) -> str:
        name = f"{operator}.{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name, *also], **attributes))
        return name

    def _weight(self, array: np.ndarray) -> str:
        self._weights.append(numpy_helper.from_array(array, f"weight.{len(self._weights)}"))
        return self._weights[-1].name

    def _bytes(self, *shape: int) -> np.ndarray:
        return self._random.integers(0, 256, shape, np.uint8)

    def _noise(self, *shape: int) -> np.ndarray:
        return np.linspace(-0.03, 0.03, 256, dtype=np.float16)[self._bytes(*shape)]

    def _linear(self, x: str, k: int, n: int) -> str:
        if not self._is_quantised:
            return self._node("MatMul", x, self._weight(self._noise(k, n)))
        codes, scales = self._bytes(n, k // _BLOCK, _BLOCK // 2), self._noise(n, k // _BLOCK) / 4
        operands = x, self._weight(codes), self._weight(scales)
        return self._node("MatMulNBits", *operands, K=k, N=n, block_size=_BLOCK, **_MICROSOFT)

    def _norm(self, skip: str, x: str, gamma: str) -> tuple[str, str]:
        also = ["", "", total := f"{x}.sum"]
        operator = "SkipSimplifiedLayerNormalization"
        return self._node(operator, skip, x, gamma, also=also, **_MICROSOFT), total


def compiled(is_quantised: bool, arguments: argparse.Namespace) -> compiler.Program:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(Decoder(is_quantised).model(arguments.layers), path, save_as_external_data=True)
        options = compiler.Options(in_place=["past*"], tune=arguments.tune)
        return compiler.compile(path, arguments.target, "fp16", options=options)


def feed_of(program: compiler.Program, past: int, tokens: int) -> dict[str, Any]:
    """On the device. The caches have room for all the tokens."""
    shape = (1, _GROUPS, past + tokens, _HEAD_SIZE)
    feed = {port.name: np.full(shape, 0.1, np.float16) for port in program.inputs}
    ids, mask = np.arange(tokens)[None], np.ones((1, past + tokens), np.int64)
    return program.to_device(feed | {"input_ids": ids, "attention_mask": mask})


def generation_ms(program: compiler.Program, past: int) -> list[float]:
    """The steps of a loop whose tokens and logits are on the host, and whose lengths grow."""
    feed, times = feed_of(program, past - 1, 1), []
    caches = [name for name in feed if name.startswith("past")]
    for total in range(past + 1, past + 1 + _CALLS):
        feed |= {"input_ids": np.array([[total]]), "attention_mask": np.ones((1, total), np.int64)}
        started = time.perf_counter()
        _, *present = program.run(feed)
        times.append((time.perf_counter() - started) * 1e3)
        feed.update(zip(caches, present, strict=True))
    return times


def report(name: str, program: compiler.Program, arguments: argparse.Namespace) -> None:
    step = feed_of(program, arguments.past - 1, 1)
    times = (
        program.benchmark(step, _CALLS),
        generation_ms(program, arguments.past),
        *(program.benchmark(feed_of(program, 0, tokens), _CALLS) for tokens in arguments.prompt),
    )
    print(f"| {name} |", *(f"{statistics.median(each):.3f} |" for each in times), flush=True)
    if arguments.profile:
        totals: Counter[str] = Counter()
        for each in program.profile(step):
            totals[each.name] += each.ms
        print(*(f"  {ms:.3f} {kernel}" for kernel, ms in totals.most_common(12)), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--past", type=int, default=256)
    parser.add_argument("--prompt", type=int, nargs="+", default=[8, 32, 128, 512, 2048])
    parser.add_argument("--profile", action="store_true", help="list the costliest kernels too")
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    columns = ["Step", "Step of a generation", *(f"Prompt of {n}" for n in arguments.prompt)]
    print(f"| Weights | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in ("fp16", "int4"):
        report(name, compiled(name == "int4", arguments), arguments)


if __name__ == "__main__":
    main()
