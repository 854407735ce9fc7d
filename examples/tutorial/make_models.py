"""Writes the three small models of docs/tutorial.md into the folder `models`."""

from pathlib import Path

import onnx

BODIES = {
    "block": "[sum] a = Add(x, x) [rectify] y = Relu(a)",
    "cell": "[sum] a = Add(x, x) [squash] b = Tanh(a) [carry] y = Add(b, x)",
    "head": "[rectify] a = Relu(x) [squash] y = Tanh(a)",
}

Path("models").mkdir(exist_ok=True)
for name, body in BODIES.items():
    signature = f"{name} (float[32, 256] x) => (float[32, 256] y)"
    text = f'<ir_version: 8, opset_import: ["" : 17]> {signature} {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), f"models/{name}.onnx")
