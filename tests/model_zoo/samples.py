"""Small models, test data and tarballs, written where a test wants them."""

import io
import tarfile

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import model_zoo

RELU = "(float[2, 3] x) => (float[2, 3] y) { y = Relu(x) }"
NEGATE = "(float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }"
X = np.array([[-1.1, 2.2, -3.3], [4.4, -5.5, 6.6]], np.float32)


@pytest.fixture(autouse=True)
def own_environment(tmp_path, monkeypatch):
    """A cache of the test's own, and none of the settings of whoever runs it."""
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    for name in ("FARM_CACHE_LIMIT", "FARM_ZOO_MIRROR", "FARM_CONFIG", "FARM_DB"):
        monkeypatch.delenv(name, raising=False)


def build(graph, opset=17, **weights):
    header = f'<ir_version: 8, opset_import: ["": {opset}, "ai.onnx.ml": 2]>'
    model = onnx.parser.parse_model(f"{header} sample {graph}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    return model


def save(path, graph=RELU, opset=17, **weights):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(build(graph, opset, **weights), path)
    return path


def save_external(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    model = build("(float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=weights(64, 64))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    return path


def weights(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def save_data(folder, inputs, outputs, first=0):
    """Lists give unnamed tensors, dictionaries named ones."""
    folder.mkdir(parents=True, exist_ok=True)
    for kind, tensors in (("input", inputs), ("output", outputs)):
        named = tensors.items() if isinstance(tensors, dict) else [("", t) for t in tensors]
        for number, (name, tensor) in enumerate(named, first):
            onnx.save_tensor(numpy_helper.from_array(tensor, name), folder / f"{kind}_{number}.pb")


def save_tarball(path, members):
    """Each member is its content, or a TarInfo for anything but a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as tar:
        for name, content in members.items():
            if isinstance(content, tarfile.TarInfo):
                tar.addfile(content)
                continue
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def relu_tarball(path):
    return save_tarball(
        path,
        {
            "any/._model.onnx": b"\0\5\26\7",
            "any/model.onnx": build(RELU).SerializeToString(),
            "any/test_data_set_0/._input_0.pb": b"\0\5\26\7",
            "any/test_data_set_0/input_0.pb": numpy_helper.from_array(X).SerializeToString(),
            "any/test_data_set_0/output_0.pb": numpy_helper.from_array(
                np.maximum(X, 0)
            ).SerializeToString(),
        },
    )


def fetched(source, settings=None):
    with model_zoo.fetch(model_zoo.resolve_one(str(source), settings), settings) as model:
        return model


def refusal(source, settings=None):
    with pytest.raises(model_zoo.FetchError) as caught:
        fetched(source, settings)
    return caught.value


def names(*sources, settings=None):
    return [ref.name for ref in model_zoo.resolve(list(map(str, sources)), settings)]
