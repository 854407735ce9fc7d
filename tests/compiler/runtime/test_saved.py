import dataclasses
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import compiler
from compiler.hardware import processors
from compiler.ir import dims
from compiler.ir.dims import Bindings, Symbol
from compiler.ir.types import BF16, F16, F32
from compiler.saved.encoding import Decoder, Encoder
from tests.compiler.runtime import models
from tests.compiler.runtime.plans import Writer, weight

RELEASED = sorted((Path(__file__).parent / "released").glob("*.farm"))
RELEASED_SIMULATED = sorted((Path(__file__).parent / "released" / "simulated").glob("*.farm"))
RELEASED_CONTRACTIONS = sorted((Path(__file__).parent / "released" / "contractions").glob("*.farm"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "layer.farm"
    compiler.compile(models.layer(), "ref").save(path)
    return path.read_bytes()


def check_control(program):
    for flag in (True, False):
        outputs = program.run(models.control_feed(flag))
        assert [each.tolist() for each in outputs] == models.control_oracle(flag)


@pytest.mark.parametrize("target", ["ref", "cpu", "sim:gfx942"])
def test_a_loaded_program_is_the_same_and_needs_no_toolchain(target, tmp_path, monkeypatch):
    program = compiler.compile(models.control(), target)
    program.notes["@"] = "from a test"
    check_control(program)
    program.save(tmp_path / "one")
    for variable in ("PATH", "CC", "CXX"):
        monkeypatch.setenv(variable, str(tmp_path / "nothing"))
    compiler.load(tmp_path / "one").save(tmp_path / "two")
    loaded = compiler.load(tmp_path / "two")
    check_control(loaded)
    facts = [
        "inputs",
        "outputs",
        "target",
        "precision",
        "code_hash",
        "kernels",
        "host_operators",
        "notes",
    ]
    assert [getattr(loaded, each) for each in facts] == [getattr(program, each) for each in facts]
    assert compiler.is_saved_program(tmp_path / "two")


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_what_earlier_releases_saved_still_runs(path):
    if "x86-64" in path.stem and not processors.LEVELS["x86-64"].is_available:
        pytest.skip("its code is for x86-64")
    check_control(compiler.load(path))


@pytest.mark.parametrize("path", RELEASED_SIMULATED, ids=lambda path: path.stem)
def test_what_earlier_releases_saved_for_the_simulator_still_links_and_runs(path):
    if not processors.LEVELS["avx2"].is_available:
        pytest.skip("its code is for x86-64 with AVX2")
    random = np.random.default_rng(0)
    a, b = (random.integers(-4, 5, shape).astype(F32) for shape in ((256, 128), (128, 256)))
    np.testing.assert_array_equal(compiler.load(path).run({"a": a, "b": b})[0], a @ b)


@pytest.mark.slow
@pytest.mark.parametrize("path", RELEASED_CONTRACTIONS, ids=lambda path: path.stem)
def test_the_contractions_that_earlier_releases_saved_still_run(path):
    if not processors.LEVELS["avx2"].is_available:
        pytest.skip("its code is for x86-64 with AVX2")
    feed = models.contractions_feed()
    *floats, sums = compiler.load(path).run(feed)
    *expected, exact = compiler.compile(models.contractions(), "ref").run(feed)
    np.testing.assert_array_equal(sums, exact)
    for actual, wanted in zip(floats, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-3 * np.abs(wanted).max())


def test_weights_are_saved_as_the_device_has_them_and_are_not_in_the_size(tmp_path):
    source = np.random.default_rng(0).normal(size=(300, 500)).astype(F32)
    weights = (weight(source.T, F16), weight(source[0], BF16), weight(source[:0]))
    program = Writer("cpu").program((), [], weights)
    program.save(tmp_path / "weights")
    assert program.size_bytes < 2000
    assert (tmp_path / "weights").stat().st_size < source.nbytes / 2 + 4000
    for result, each in zip(compiler.load(tmp_path / "weights").run({}), weights, strict=True):
        np.testing.assert_array_equal(result, each.contents.astype(each.dtype), strict=True)


def test_dimensions_keep_their_values():
    a, b = Symbol("a"), Symbol("b", -5, 99)
    shared = (a * b + 3) // 4
    before = (a, b, dims.maximum(shared, a) * shared - b % 3, dims.broadcast(a, shared) + 2**70)
    encoder = Encoder(())
    encoded = encoder.encode(before)
    after = Decoder(encoder.rows, None).decode(encoded)

    def values(listed):
        sizes = Bindings()
        sizes.values.update({listed[0]: 7, listed[1]: -2})
        return sizes.each(listed), [dims.bounds(dim) for dim in listed]

    assert values(after) == values(before)


def test_any_changed_or_missing_byte_is_refused(saved, tmp_path):
    path = tmp_path / "damaged"
    for at in (*range(24), *range(24, len(saved), 61), len(saved) - 1):
        for content in (saved[:at], saved[:at] + bytes([saved[at] ^ 1]) + saved[at + 1 :]):
            path.write_bytes(content)
            with pytest.raises(compiler.Error, match=r"damaged|not a saved|is version") as caught:
                compiler.load(path)
            assert (caught.value.stage, caught.value.category) == ("parse", "invalid_model")


def test_a_later_format_is_refused_by_its_number(saved, tmp_path):
    (tmp_path / "later").write_bytes(saved[:8] + struct.pack("<I", 99) + saved[12:])
    assert compiler.is_saved_program(tmp_path / "later")
    with pytest.raises(compiler.Error, match="its format is version 99"):
        compiler.load(tmp_path / "later")


def test_other_files_are_refused_by_name(tmp_path):
    (tmp_path / "model.onnx").write_bytes(models.layer().SerializeToString())
    causes = {"model.onnx": "it is not a saved program", "absent": "No such", "": "Is a directory"}
    for name, cause in causes.items():
        assert not compiler.is_saved_program(tmp_path / name)
        with pytest.raises(compiler.Error, match=f"{name}: {cause}"):
            compiler.load(tmp_path / name)


def test_code_for_another_processor_is_refused(tmp_path):
    program = Writer("cpu").doubling(1, 1)
    absent = next(name for name, level in processors.LEVELS.items() if not level.is_available)
    elsewhere = dataclasses.replace(program.target, arch=absent)
    program._compiled = dataclasses.replace(program._compiled, target=elsewhere)
    program.save(tmp_path / "foreign")
    with pytest.raises(compiler.Error, match=f"it was built for {absent}, and this processor"):
        compiler.load(tmp_path / "foreign")


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("no space")

    program = Writer("cpu").program((), [], (weight(np.ones(3, F32)),))
    (tmp_path / "kept").write_text("old")
    monkeypatch.setattr(program._engine, "contents", fail)
    with pytest.raises(OSError, match="no space"):
        program.save(tmp_path / "kept")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_saving_follows_links_and_names_the_path_that_it_cannot_write(tmp_path):
    program = Writer("cpu").program((), [], ())
    (tmp_path / "link").symlink_to("real")
    program.save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert compiler.is_saved_program(tmp_path / "real")
    with pytest.raises(FileNotFoundError, match="absent/model"):
        program.save(tmp_path / "absent/model")


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as reader:
        content = reader.submit((tmp_path / "pipe").read_bytes)
        Writer("cpu").program((), [], ()).save(tmp_path / "pipe")
    (tmp_path / "copy").write_bytes(content.result())
    assert compiler.load(tmp_path / "copy").run({}) == []
    assert (tmp_path / "pipe").is_fifo()
