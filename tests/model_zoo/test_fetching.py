import hashlib
import json
import os
import random
import re
import subprocess
import sys
import tarfile

import onnx
import pytest
from google.protobuf.internal.encoder import _VarintBytes

import model_zoo
from farm.files import strip_weights
from model_zoo import FetchError, Settings, archives
from model_zoo.external import load_with_weights
from model_zoo.skeleton import read_skeleton
from tests.environment import ROOT
from tests.model_zoo.samples import (
    RELU,
    build,
    fetched,
    refusal,
    relu_tarball,
    save,
    save_external,
    save_tarball,
    weights,
)

MATMUL = build("(float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=weights(64, 64))
WHOLE = MATMUL.SerializeToString()
READERS = pytest.mark.parametrize("reader", [bytes, strip_weights])
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 26454\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.onnx", None, "does not exist"),
        ("a.onnx", b"", "is empty"),
        ("a.onnx", WHOLE[:9000], "cut off"),
        ("a.onnx", POINTER, "Git LFS pointer"),
        ("a.onnx", b"<!DOCTYPE html><title>404</title>", "a web page"),
        ("a.onnx", b"PK\x03\x04" + bytes(99), "zip archive"),
        ("a.onnx", b"\x08\x07", "not an ONNX model"),
        ("a.txt", b"mnist-8\nmnist-7\n", "write @a.txt"),
        ("a.tar.gz", POINTER, "Git LFS pointer"),
        ("a.tar.gz", WHOLE, "not a tar archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@READERS
def test_a_bad_file_resolves_and_then_fails_with_its_cause(tmp_path, name, content, cause, reader):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    error = refusal(tmp_path / name, Settings(strip_weights=reader))
    assert cause in str(error)
    assert (error.category, error.transient) == ("invalid_model", False)


@READERS
def test_a_mutated_file_is_read_or_refused_but_never_crashes(tmp_path, reader):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        content = bytearray(WHOLE)
        for _ in range(3):
            content[rng.choice([1, -1]) * rng.randrange(90)] = rng.randrange(256)
        (tmp_path / "a.onnx").write_bytes(content)
        try:
            fetched(tmp_path / "a.onnx", Settings(strip_weights=reader))
        except FetchError:
            refused += 1
    assert 0 < refused < 300


@READERS
def test_the_skeleton_is_the_model_without_its_weights(tmp_path, reader):
    (tmp_path / "a.onnx").write_bytes(WHOLE)
    expected = onnx.ModelProto.FromString(WHOLE)
    expected.graph.initializer[0].ClearField("raw_data")
    assert read_skeleton(tmp_path / "a.onnx", reader) == expected
    assert fetched(tmp_path / "a.onnx").sha256 == hashlib.sha256(WHOLE).hexdigest()


PEAK_OF_COMMANDS = """
import sys
from farm.cli import main
assert main(["zoo", "list", sys.argv[1]]) == main(["sweep", sys.argv[1], "--dry-run"]) == 0
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


def save_sparse_model(path, data_field, size):
    """A model whose weight is a hole at the end of its file, and so takes no disk."""
    graph, initializer = 7, 5
    tail = onnx.TensorProto(name="w", dims=[size // 4], data_type=1).SerializeToString()
    tail += bytes([data_field << 3 | 2]) + _VarintBytes(size)
    for field in (initializer, graph):
        tail = bytes([field << 3 | 2]) + _VarintBytes(len(tail) + size) + tail
    with save(path).open("ab") as file:
        file.write(tail)
        file.truncate(file.tell() + size)
    return path


def test_listing_and_planning_do_not_load_the_weights_of_large_models(tmp_path):
    raw_data, float_data = 9, 4
    save_sparse_model(tmp_path / "m/raw.onnx", raw_data, 2 * 10**9)
    save_sparse_model(tmp_path / "m/typed.onnx", float_data, 2 * 10**9)
    os.truncate(save_sparse_model(tmp_path / "m/cut.onnx", raw_data, 2 * 10**9), 10**9)
    command = [sys.executable, "-c", PEAK_OF_COMMANDS, "m"]
    printed = subprocess.check_output(
        command, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True
    )
    assert re.search(r"raw +17 +1.9 GiB", printed) and re.search(r"typed +17 +1.9 GiB", printed)
    assert int(printed.split()[-1]) << 10 < 500 << 20


def test_external_data_is_part_of_the_digest_and_must_be_whole(tmp_path):
    path, data = save_external(tmp_path / "m/model.onnx"), tmp_path / "m/weights.bin"
    before = fetched(path).sha256
    data.write_bytes(bytes(data.stat().st_size))
    assert fetched(path).sha256 != before
    data.write_bytes(bytes(100))
    assert "weights.bin is cut off" in str(refusal(path))
    data.unlink()
    assert "weights.bin of model.onnx is missing" in str(refusal(path))


def test_external_data_counts_towards_the_size_that_a_sweep_plans_with(tmp_path):
    path, data = save_external(tmp_path / "m/model.onnx"), tmp_path / "m/weights.bin"
    assert model_zoo.resolve_one(str(path)).size == path.stat().st_size + data.stat().st_size


def test_external_data_stays_in_the_models_folder(tmp_path):
    model = onnx.load(save_external(tmp_path / "model.onnx"), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    (tmp_path / "m").mkdir()
    (tmp_path / "m/model.onnx").write_bytes(model.SerializeToString())
    assert "outside the model's folder" in str(refusal(tmp_path / "m"))


@pytest.mark.parametrize("elsewhere", ["private", "blobs"])
def test_a_link_does_not_lead_external_data_out_of_the_folder(elsewhere, tmp_path):
    path, link = save_external(tmp_path / "m/model.onnx"), tmp_path / "m/weights.bin"
    (tmp_path / elsewhere).mkdir()
    link.symlink_to(link.rename(tmp_path / elsewhere / "data"))
    assert "weights.bin is a link to outside the model's folder" in str(refusal(path))
    with pytest.raises(FetchError, match="outside the model's folder"):
        load_with_weights(path)


def test_a_mirrored_file_must_have_the_manifests_digest(tmp_path):
    save(tmp_path / "zoo/validated/a/model/a-7.onnx")
    record = {"model_path": "validated/a/model/a-7.onnx", "metadata": {"model_sha": "0" * 64}}
    (tmp_path / "zoo/ONNX_HUB_MANIFEST.json").write_text(json.dumps([record]))
    assert "manifest says 000" in str(refusal("zoo:a-7", Settings(mirror=tmp_path / "zoo")))


def test_a_tarball_gives_its_model_and_data_without_macos_files(tmp_path):
    model = fetched(relu_tarball(tmp_path / "relu.tar.gz"))
    assert (model.name, len(model_zoo.data_sets(model))) == ("relu", 1)


def test_a_tarball_that_was_replaced_is_unpacked_again(tmp_path):
    path = relu_tarball(tmp_path / "a.tar.gz")
    fetched(path)
    save_tarball(path, {"model.onnx": WHOLE})
    assert fetched(path).path.read_bytes() == WHOLE


def link(name, target):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = tarfile.SYMTYPE, target
    return info


def test_no_tarball_writes_outside_its_folder(tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    for members in (
        {"../../../../../outside/file": b"x"},
        {str(outside / "file"): b"x"},
        {"door": link("door", str(outside)), "door/file": b"x"},
    ):
        error = refusal(save_tarball(tmp_path / "a.tar.gz", {"model.onnx": WHOLE, **members}))
        assert "outside its folder" in str(error) or "has a link" in str(error)
        assert not any(outside.iterdir())


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"model.onnx": bytes(4 << 20)}, "expands to over"),
        ({f"{number}.pb": b"" for number in range(11)}, "over 10 members"),
        ({"n" * (5 << 20): b""}, "header is absurdly large"),
        ({"readme": b"x"}, "holds no .onnx"),
        ({"b.onnx": WHOLE, "c.onnx": WHOLE}, "holds 2 models"),
        ({"b": b"x", "b/c": b"x"}, "both file and folder"),
    ],
)
def test_an_unusable_tarball_is_refused(tmp_path, monkeypatch, members, cause):
    monkeypatch.setattr(archives, "ALLOWANCE", 1 << 20)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 10)
    error = refusal(save_tarball(tmp_path / "a.tar.gz", members))
    assert cause in str(error)
    assert not error.transient


@pytest.mark.parametrize("fault", [lambda b: b[:20_000], lambda b: b[:-8] + bytes(4) + b[-4:]])
def test_a_cut_off_or_damaged_tarball_is_refused(tmp_path, fault):
    members = {"model.onnx": build(RELU).SerializeToString(), "big.pb": weights(9999).tobytes()}
    path = save_tarball(tmp_path / "a.tar.gz", members)
    path.write_bytes(fault(path.read_bytes()))
    assert "cut off" in str(refusal(path))


@pytest.mark.parametrize("size", ["-1", "0", "batch", ".inf", "null"])
def test_a_shape_with_an_open_axis_in_the_zoos_metadata_is_left_out(tmp_path, size):
    onnx.save(build(RELU), tmp_path / "net.onnx")
    stats = f"onnx_input_dimensions: {{open: [{size}, 4], fixed: [1, 4]}}"
    (tmp_path / "turnkey_stats.yaml").write_text(stats)
    assert fetched(str(tmp_path / "net.onnx")).shapes == {"fixed": (1, 4)}
