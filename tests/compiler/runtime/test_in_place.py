"""`Options.in_place`: a cache is updated where it lies, and only when the caller asks for that."""

import functools

import numpy as np
import onnx
import pytest

import compiler
from compiler.runtime.sim import SimDriver
from tests.compiler.decoders import decoder
from tests.compiler.operators.nodes import floats
from tests.compiler.references import open_session

IN_PLACE = compiler.Options(in_place=["past*"], verify=True)


def model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 24]> g {text}')


APPENDING = """(float[b, 2, t, 8] past, float[b, 2, s, 8] new) => (float[] y, float[] present) {
    twice = Add(new, new)
    present = Concat<axis = 2>(past, twice)
    y = ReduceMax(present) }"""

SCATTERING = """(float[2, 4, 8] past_a, float[2, 4, 8] past_b, float[2, 2, 8] new, int64[2] at)
    => (float[] a, float[] b) {
    a = TensorScatter(past_a, new, at) b = TensorScatter(past_b, new) }"""


@functools.cache
def appending(target):
    return compiler.compile(model(APPENDING), target, options=IN_PLACE)


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array._tensor.address


def test_an_appended_cache_moves_only_when_it_has_doubled(target):
    program, expected, places = appending(target), floats(2, 2, 0, 8), []
    cache = expected
    for step, count in enumerate([5, 1, 0, 250, 1, 255, 2, 1]):
        new = floats(2, 2, count, 8) + step
        y, cache = program.run({"past": cache, "new": new})
        expected = np.concatenate([expected, 2 * new], 2)
        np.testing.assert_array_equal(np.asarray(cache), expected)
        assert isinstance(y, np.ndarray)
        assert y == expected.max()
        places.append(address(cache))
    assert [places.count(place) for place in places] == [4] * 8
    assert program.missed_fast_paths == ()


def test_an_earlier_cache_and_other_sequences_may_be_given_at_any_step(target):
    program, new = appending(target), floats(2, 2, 1, 8)
    caches = {"": new[:, :, :0]}
    for given, letter in [("", "a"), ("a", "b"), ("", "c"), ("ab", "c"), ("a", "d"), ("c", "a")]:
        feed = {"past": caches[given], "new": new + ord(letter)}
        _, caches[given + letter] = program.run(feed)
        expected = np.concatenate([2 * (new + ord(each)) for each in given + letter], 2)
        np.testing.assert_array_equal(np.asarray(caches[given + letter]), expected)


def test_a_cache_that_is_cut_short_is_overwritten_from_there():
    program, new = appending("cpu"), floats(2, 2, 3, 8)
    _, first = program.run({"past": new, "new": new})
    _, second = program.run({"past": first[:, :, :4], "new": -new})
    assert np.shares_memory(first, second)
    np.testing.assert_array_equal(second[:, :, 3:], 2 * np.concatenate([new[:, :, :1], -new], 2))


def test_nothing_beyond_a_view_of_the_callers_own_array_is_written():
    buffer = np.zeros((2, 2, 16, 8), np.float32)
    appending("cpu").run({"past": buffer[:, :, :4], "new": floats(2, 2, 3, 8)})
    assert not buffer.any()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, 2:6],
        lambda x: x[:1, :, :4],
        lambda x: x[:, :, :8:2],
        lambda x: np.broadcast_to(x[:, :, :4], (2, 2, 4, 8)),
    ],
    ids=["from the middle", "of one sequence", "with a step", "read-only"],
)
def test_any_other_view_of_a_cache_is_copied_and_left_alone(view):
    _, cache = appending("cpu").run({"past": floats(2, 2, 9, 8), "new": floats(2, 2, 7, 8)})
    past, before = view(cache), cache.copy()
    new = floats(len(past), 2, 3, 8)
    _, present = appending("cpu").run({"past": past, "new": new})
    np.testing.assert_array_equal(present, np.concatenate([past, 2 * new], 2))
    np.testing.assert_array_equal(cache, before)


def test_a_cache_can_be_given_to_an_ordinary_input(target):
    program, new = appending(target), floats(2, 2, 3, 8)
    _, cache = program.run({"past": new[:, :, :0], "new": new})
    _, present = program.run({"past": new[:, :, :0], "new": cache})
    np.testing.assert_array_equal(np.asarray(present), 4 * new)


def test_a_saved_program_still_updates_in_place(tmp_path):
    appending("cpu").save(tmp_path / "program")
    program, new = compiler.load(tmp_path / "program"), floats(2, 2, 3, 8)
    _, first = program.run({"past": new, "new": new})
    _, second = program.run({"past": first, "new": new})
    assert np.shares_memory(first, second)
    np.testing.assert_array_equal(second, np.concatenate([new, 2 * new, 2 * new], 2))


def test_without_the_request_nothing_is_shared_or_overwritten():
    feed = {"past_a": floats(2, 4, 8), "past_b": floats(2, 4, 8), "new": floats(2, 2, 8)}
    a, _ = compiler.compile(model(SCATTERING)).run(feed | {"at": np.array([1, 3])})
    assert not np.shares_memory(a, feed["past_a"])
    np.testing.assert_array_equal(feed["past_a"], floats(2, 4, 8))


def test_a_cache_whose_positions_are_innermost(target):
    text = """(float16[3, t] past, float16[3, s] new) => (float16[] y) {
        y = Concat<axis = 1>(past, new) }"""
    program, x = compiler.compile(model(text), target, options=IN_PLACE), floats(3, 40)
    x = x.astype(np.float16)
    (cache,) = program.run({"past": x[:, :3].copy(), "new": x[:, 3:4]})
    (cache,) = program.run({"past": cache, "new": x[:, 4:]})
    np.testing.assert_array_equal(np.asarray(cache), x)


def test_one_buffer_is_both_the_past_and_the_present(target):
    program = compiler.compile(model(SCATTERING), target, options=IN_PLACE)
    given = {"past_a": floats(2, 4, 8), "past_b": floats(2, 4, 8), "new": floats(2, 2, 8)}
    given["at"] = np.array([1, 3])
    expected = compiler.compile(model(SCATTERING), "ref").run(given)
    np.testing.assert_array_equal(expected[0][1, 3], given["new"][1, 0])
    feed = program.to_device(given)
    program.run(feed)
    for name, wanted in zip(("past_a", "past_b"), expected, strict=True):
        np.testing.assert_array_equal(np.asarray(feed[name]), wanted)
    with pytest.raises(compiler.Error, match="updated in place are the same array"):
        program.run(feed | {"past_b": feed["past_a"]})


def test_an_input_that_shares_a_caches_memory_is_read_as_it_was_given(target):
    text = """(float[1, 64, 8] past, float[1, 64, 8] new, int64[1] at) => (float[] y, float[] z) {
        y = TensorScatter(past, new, at) most = ReduceMax(y) z = Add(new, most) }"""
    program, x = compiler.compile(model(text), target, options=IN_PLACE), floats(1, 64, 8)
    feed = program.to_device({"past": x.copy(), "new": x, "at": np.array([1])})
    y, z = map(np.asarray, program.run(feed | {"new": feed["past"]}))
    np.testing.assert_array_equal(y, np.concatenate([x[:, :1], x[:, :-1]], 1))
    np.testing.assert_array_equal(z, x + y.max())


def test_caches_that_overlap_are_refused_before_either_is_written():
    program, buffer = compiler.compile(model(SCATTERING), options=IN_PLACE), np.zeros(96, "f")
    feed = {"past_a": buffer[:64].reshape(2, 4, 8), "past_b": buffer[32:].reshape(2, 4, 8)}
    with pytest.raises(compiler.Error, match="or overlap"):
        program.run(feed | {"new": floats(2, 2, 8), "at": np.array([1, 2])})
    assert not buffer.any()


def test_a_cache_that_is_reserved_after_a_read_of_the_device_may_not_overlap_another():
    text = """(float[t] past_a, float[u] past_b, float[s] new) => (float[] a, float[] b)
        <int64[1] end = {9}> {
        a = Concat<axis = 0>(past_a, new) least = ReduceMin(a) start = Cast<to = 7>(least)
        part = Slice(new, start, end) b = Concat<axis = 0>(past_b, part) }"""
    program, x = compiler.compile(model(text), options=IN_PLACE), np.zeros(1, np.float32)
    a, _ = program.run({"past_a": x, "past_b": x, "new": x})
    with pytest.raises(compiler.Error, match="or overlap"):
        program.run({"past_a": a, "past_b": a, "new": x})


def test_a_cache_is_updated_in_place_beside_a_mask_whose_open_batch_may_broadcast():
    text = """(float[b, t] past, float[b, s] new, float[b, 1] mask)
        => (float[] y, float[] present) {
        present = Concat<axis = 1>(past, new) y = Add(present, mask) }"""
    program, new = compiler.compile(model(text), options=IN_PLACE), floats(2, 3)
    _, first = program.run({"past": new, "new": new, "mask": floats(2, 1)})
    y, second = program.run({"past": first, "new": new, "mask": floats(1, 1)})
    assert np.shares_memory(first, second)
    np.testing.assert_array_equal(y, np.tile(new, 3) + floats(1, 1))


@pytest.mark.parametrize("request_", [True, None, [3]])
def test_a_request_that_is_not_a_name_is_refused(request_):
    with pytest.raises(TypeError, match="in_place takes input names"):
        compiler.compile(model(APPENDING), options=compiler.Options(in_place=request_))


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("y = Concat<axis = 0>(past, new) z = Neg(past)", "several nodes read it"),
        (
            """s = Size(new) c = Cast<to = 9>(s) z = Neg(new) y = If(c) <
            then_branch = a () => (float[] u) { u = Concat<axis = 0>(past, new) },
            else_branch = b () => (float[] v) { v = Exp(new) }>""",
            "inside a branch",
        ),
        ("y = Concat<axis = 0>(new, past) z = Neg(new)", "no output is that input with"),
        ("t = Concat<axis = 0>(past, new) y = Neg(t) z = Neg(new)", "no output is that input with"),
    ],
)
def test_an_input_that_cannot_be_updated_in_place_is_named_with_the_reason(nodes, reason):
    text = f"(float[t] past, float[s] new) => (float[] y, float[] z) {{ {nodes} }}"
    (note,) = compiler.compile(model(text), options=IN_PLACE).missed_fast_paths
    assert reason in note
    assert note.endswith("(input 'past')")


def test_a_pattern_that_matches_no_input_is_refused():
    with pytest.raises(ValueError, match=r"'cache\*', which matches no"):
        compiler.compile(model(APPENDING), options=compiler.Options(in_place="cache*"))


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [0, 32], ids=["handed back", "bound once"])
def test_sequences_of_different_lengths_decode_as_in_onnx_runtime(capacity, target, monkeypatch):
    """The shorter prompt is padded. A GPU records no new graph for each token."""
    program, session = compiled_decoder(target), open_session(decoder())
    caches = {x: np.zeros((2, 2, capacity, 16), np.float32) for x in ("past_key", "past_value")}
    theirs = {name: cache[:, :, :0].copy() for name, cache in caches.items()}
    ids, lengths = np.arange(12).reshape(2, 6), np.array([[6], [4]])
    bound = program.to_device({"input_ids": ids, "attention_mask": ids} | caches)
    ours = {name: bound[name] for name in caches}
    for step in range(10):
        if step == 5:
            monkeypatch.setattr(SimDriver, "record", None)
        mask = (np.arange(6 + step) < lengths + step).astype(np.int64)
        feed = {"input_ids": ids[:, -1:] + step if step else ids, "attention_mask": mask}
        logits, *present = program.run(feed | ours)
        expected, *their_present = session.run(None, feed | theirs)
        np.testing.assert_allclose(logits[:, :4], expected[:, :4], atol=1e-4)
        theirs = dict(zip(caches, their_present, strict=True))
        ours = ours if capacity else dict(zip(caches, present, strict=True))


@functools.cache
def compiled_decoder(target):
    return compiler.compile(decoder(), target, options=IN_PLACE)
