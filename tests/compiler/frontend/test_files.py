"""Model files and external data, good and bad."""

import gzip
import os
import random

import numpy as np
import onnx
import pytest
from onnx import helper

import compiler
from compiler.files.memory_map import files_of
from compiler.frontend import import_model
from compiler.ir.folding import array_of
from tests.compiler.cases.catalog import all_cases
from tests.compiler.cases.graphs import F32, Graph, tensor
from tests.compiler.frontend.models import assert_same, build, refusal
from tests.compiler.operators.nodes import floats

WEIGHT = floats(64, 8)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def linear():
    g = Graph()
    return g.result(g.MatMul(g.input("x", F32, [1, 64]), WEIGHT)).model()


WHOLE = linear().SerializeToString()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (WHOLE[:1000], "is cut off: it has 1000 bytes of at least"),
        (WHOLE[:2], "has no graph"),
        (POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "HTML"),
        (gzip.compress(WHOLE, mtime=0), "gzip"),
        (b"just some notes\n", "not an ONNX model"),
        (tensor(WEIGHT).SerializeToString(), "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_by_its_cause(contents, cause, tmp_path):
    (tmp_path / "model.onnx").write_bytes(contents)
    refusal(tmp_path / "model.onnx", "invalid_model", cause)
    refusal(contents, "invalid_model", cause)


def test_a_path_that_is_no_file_is_named(tmp_path):
    refusal(tmp_path / "absent.onnx", "invalid_model", "absent.onnx does not exist")
    refusal(tmp_path, "invalid_model", "is a folder")
    os.mkfifo(tmp_path / "pipe")
    refusal(tmp_path / "pipe", "invalid_model", "not a regular file")


@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_a_program_outlives_its_models_file(target, tmp_path):
    g, path, big = Graph(), tmp_path / "model.onnx", floats(64, 64)
    x = g.MatMul(g.input("x", F32, [1, 64]), g.input(g.const(big, "default"), F32, [64, 64]))
    g.result(g.MatMul(g.MatMul(x, -big), g.Constant(value=tensor(big.T))), g.const(2 * big))
    onnx.save(g.model(), path)
    program = build(path, target)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    y, constant = program.run({"x": floats(1, 64)})
    np.testing.assert_allclose(y, floats(1, 64) @ big @ -big @ big.T, atol=1e-2)
    assert_same(constant, 2 * big)


def test_weights_stay_in_a_mapped_file(tmp_path):
    g = Graph()
    onnx.save(g.result(g.const(floats(64, 64))).model(), tmp_path / "model.onnx")
    assert is_mapped(import_model(tmp_path / "model.onnx", mapped=True).graph.results[0])


def is_mapped(constant):
    return bool(files_of([array_of(constant)]))


def save_split(folder, location="weights.bin", **entries):
    model = linear()
    (weight,) = model.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_works(path):
    assert_same(build(path).run({"x": floats(1, 64)}), [floats(1, 64) @ WEIGHT])


@pytest.mark.parametrize("offset", [0, 3, 64])
def test_external_data_is_read_at_its_offset(offset, tmp_path):
    (tmp_path / "weights.bin").write_bytes(bytes(offset) + WEIGHT.tobytes() + b"more")
    assert_works(save_split(tmp_path, offset=offset, length=WEIGHT.nbytes))


def test_external_data_is_mapped(tmp_path):
    (tmp_path / "weights.bin").write_bytes(WEIGHT.tobytes())
    assert is_mapped(import_model(save_split(tmp_path)).graph.results[0].inputs[1])


@pytest.mark.parametrize(
    ("contents", "entries", "cause"),
    [
        (None, {}, "'weights.bin' is missing"),
        (POINTER, {}, "Git LFS pointer"),
        (b"1234", {"length": WEIGHT.nbytes}, "is cut off: it has 4 bytes"),
        (b"", {}, r"is not float32\[64, 8\]"),
        (b"1234", {"offset": "x"}, "no number"),
    ],
)
def test_bad_external_data_is_named_by_its_cause(contents, entries, cause, tmp_path):
    if contents is not None:
        (tmp_path / "weights.bin").write_bytes(contents)
    refusal(save_split(tmp_path, **entries), "invalid_model", cause)


def test_external_data_never_comes_from_outside_the_folder(tmp_path):
    outside, folder = tmp_path / "outside.bin", tmp_path / "model"
    outside.write_bytes(WEIGHT.tobytes())
    folder.mkdir()
    (folder / "link.bin").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    for location in ("../outside.bin", outside, "link.bin", "up/outside.bin"):
        refusal(save_split(folder, location), "invalid_model", "outside the model's folder")


def test_a_model_in_memory_has_no_folder(tmp_path):
    refusal(save_split(tmp_path).read_bytes(), "invalid_model", "give the model as a path")


def test_external_data_is_found_in_a_hugging_face_cache(tmp_path):
    blob, snapshot = save_split(tmp_path / "blobs"), tmp_path / "snapshots" / "main"
    (blob.parent / "1234").write_bytes(WEIGHT.tobytes())
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(blob)
    (snapshot / "weights.bin").symlink_to(blob.parent / "1234")
    assert_works(snapshot / "model.onnx")


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer_is_made_dense(indices):
    g = Graph()
    model = g.result(g.Neg("w")).model()
    sparse = helper.make_sparse_tensor(tensor([2.0, 3.0], name="w"), tensor(indices), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    assert_same(build(model).run({}), [-F32([[0, 2, 0], [0, 0, 3]])])


def mutate_bytes(model, rng):
    data = bytearray(model.SerializeToString())
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data))
        data[at] = rng.choice([0, 1, 127, 255, data[at] ^ 1 << rng.randrange(8), data[at - 1]])
    return bytes(data)


def mutate_fields(model, rng):
    """Most changes of bytes stop at the decoder; these reach the importers."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    graph, number = model.graph, rng.choice([0, 1, 2, 3, 7, -1, -2, -9, 2**31, 2**62, -(2**63)])
    node, other = rng.choice(graph.node), rng.choice(graph.node)
    attribute = rng.choice(node.attribute or [onnx.AttributeProto()])
    declared = rng.choice(graph.input or [onnx.ValueInfoProto()]).type.tensor_type
    small = [t for t in graph.initializer if t.data_type == t.INT64 and t.raw_data]
    match rng.randrange(9):
        case 0 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(["", *other.input])
        case 1:
            node.op_type = other.op_type
        case 2 if attribute.ints:
            attribute.ints[rng.randrange(len(attribute.ints))] = number
        case 3 if attribute.ints:
            attribute.ints.pop()
        case 4 if small:
            chosen = rng.choice(small)
            chosen.raw_data = np.int64(number).tobytes() + chosen.raw_data[8:]
        case 5 if declared.shape.dim:
            rng.choice(declared.shape.dim).dim_value = number
        case 6 if declared.shape.dim:
            declared.shape.dim.pop()
        case 7:
            model.opset_import[0].version = rng.randrange(1, 24)
        case _:
            attribute.i = number
            declared.shape.dim.extend(declared.shape.dim[: rng.randrange(2)])
    return model


def crashes(models, mutate, rounds):
    """The mutants that end in anything but a graph or a classified refusal."""
    for name, model in models:
        for seed in rounds:
            try:
                import_model(mutate(model, random.Random(f"{name} {seed}")))
            except compiler.Error as error:
                if any(each.category == "internal" for each in (error, *error.blockers)):
                    yield f"{name}, seed {seed}: {error}"


@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_fields])
@pytest.mark.parametrize("rounds", [range(15), pytest.param(range(15, 80), marks=pytest.mark.slow)])
def test_mutated_models_never_crash_the_importer(mutate, rounds):
    assert list(crashes([(case.name, case.model) for case in all_cases()], mutate, rounds)) == []
