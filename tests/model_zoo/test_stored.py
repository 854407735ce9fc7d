import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from model_zoo import FetchError, data_sets
from tests.model_zoo.samples import X, fetched, save, save_data

PAIR = "(float[2, 3] a, int64[1] b) => (float[2, 3] c, int64[1] d) { c = Neg(a) d = Neg(b) }"
B = np.array([7])


def read(folder):
    return data_sets(fetched(folder / "model.onnx"))


def assert_pair(data):
    np.testing.assert_equal((data.feed, data.outputs), ({"a": X, "b": B}, {"c": -X, "d": -B}))


@pytest.mark.parametrize(
    ("inputs", "outputs", "first"),
    [
        ([X, B], [-X, -B], 0),
        ([X, B], [-X, -B], 1),
        ([X, B], [-X, -B], 9),
        ({"b": B, "a": X}, {"d": -B, "c": -X}, 0),
        ({"input_0": X, "input_1": B}, {"old": -X, "c": -B}, 0),
    ],
    ids=["unnamed", "from-one", "past-nine", "named-out-of-order", "stale-names"],
)
def test_tensors_are_bound_by_name_or_else_by_number(tmp_path, inputs, outputs, first):
    save(tmp_path / "model.onnx", PAIR)
    save_data(tmp_path / "test_data_set_1", inputs, outputs, first)
    assert_pair(*read(tmp_path))


def test_weights_that_are_listed_first_as_inputs_are_passed_over(tmp_path):
    graph = "(float[2, 3] w, float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }"
    save(tmp_path / "model.onnx", graph, w=X)
    save_data(tmp_path / "test_data_set_10", [X], [2 * X])
    save_data(tmp_path / "test_data_set_2", [-X, X], [0 * X])
    assert [list(data.feed) for data in read(tmp_path)] == [["w", "x"], ["x"]]


@pytest.mark.parametrize("stacked", [True, False])
def test_npz_of_one_tensor(tmp_path, stacked):
    save(tmp_path / "model.onnx")
    np.savez(tmp_path / "test_data_0.npz", inputs=[X] if stacked else X, outputs=[-X])
    (data,) = read(tmp_path)
    assert_array_equal(data.feed["x"], X, strict=True)
    assert_array_equal(data.outputs["y"], -X, strict=True)


def objects(*items):
    array = np.empty(len(items), object)
    array[:] = items
    return array


def test_npz_of_tensors_of_unequal_shapes(tmp_path):
    save(tmp_path / "model.onnx", PAIR)
    np.savez(tmp_path / "test_data_0.npz", inputs=objects(X, B), outputs=objects(-X, -B))
    assert_pair(*read(tmp_path))


class Touches:
    def __reduce__(self):
        return open, ("touched", "w")


def test_pickled_code_is_not_run(tmp_path):
    save(tmp_path / "model.onnx")
    np.savez(tmp_path / "test_data_0.npz", inputs=objects(Touches()), outputs=[X])
    with pytest.raises(FetchError, match="pickled code"):
        read(tmp_path)
    assert not (tmp_path / "touched").exists()


def test_sequences_and_absent_optionals(tmp_path):
    graph = """(seq(float[2, 3]) s, optional(float[2]) o) => (int64 n, bool has)
        { n = SequenceLength(s) has = OptionalHasElement(o) }"""
    save(tmp_path / "model.onnx", graph)
    save_data(folder := tmp_path / "test_data_set_0", [], [np.array(2), np.array(False)])
    sequence, absent = onnx.numpy_helper.from_list([X, -X]), onnx.numpy_helper.from_optional(None)
    (folder / "input_0.pb").write_bytes(sequence.SerializeToString())
    (folder / "input_1.pb").write_bytes(absent.SerializeToString())
    np.testing.assert_equal(read(tmp_path)[0].feed, {"s": [X, -X], "o": None})


def test_data_beside_several_models_is_only_model_onnxs(tmp_path):
    save(tmp_path / "model.onnx")
    save_data(tmp_path / "test_data_set_0", [X], [X])
    assert not data_sets(fetched(save(tmp_path / "other.onnx")))
    assert len(read(tmp_path)) == 1


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([X], "no tensor for input 'b'"),
        ([X, B, B], "one more than the model has"),
        ([X.T, B], "input 'a' has shape"),
        ([X, B.astype(np.int32)], "input 'b' is int32"),
    ],
)
def test_data_that_does_not_fit_is_not_blamed_on_the_compiler(tmp_path, inputs, cause):
    save(tmp_path / "model.onnx", PAIR)
    save_data(tmp_path / "test_data_set_0", inputs, [-X, -B])
    with pytest.raises(FetchError, match=cause):
        read(tmp_path)


@pytest.mark.parametrize("kept", [0, 12])
def test_a_cut_off_tensor_is_named(tmp_path, kept):
    save(tmp_path / "model.onnx")
    save_data(tmp_path / "test_data_set_0", [X], [X])
    path = tmp_path / "test_data_set_0/output_0.pb"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(FetchError, match=r"test_data_set_0.*output_0.pb is cut off"):
        read(tmp_path)
