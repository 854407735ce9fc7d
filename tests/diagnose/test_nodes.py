import onnx
import pytest

ENGINES = "--engine tests.diagnose.engines"


@pytest.mark.parametrize(
    ("engine", "blame", "company"),
    [
        ("wrong_kernel", "wrong_kernel", []),
        pytest.param("wrong_at_half --precision fp16", "wrong_kernel", [], marks=pytest.mark.slow),
        pytest.param("wrong_fusion", "wrong_kernel", ["negate"], marks=pytest.mark.slow),
        pytest.param("crash", "fails", ["negate"], marks=pytest.mark.slow),
    ],
)
def test_the_first_wrong_node_is_named(farm, engine, blame, company):
    node = farm(f"verify chain.onnx --per-node {ENGINES}:{engine}", code=1)["first_bad_node"]
    assert (node["name"], node["blame"]) == ("squash", blame)
    assert [other["name"] for other in node["together_with"]] == company


@pytest.mark.parametrize(
    ("constant", "first", "second", "name", "blame"),
    [(9000, "Mul", "Div", "first", "overflow"), (8000, "Add", "Sub", "second", "rounding")],
)
@pytest.mark.slow
def test_fp16s_own_limits_are_told_from_a_wrong_kernel(farm, constant, first, second, name, blame):
    text = f"""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[64] x) => (float[64] y) <float[1] k = {{{constant}}}, float[1] ten = {{10}}> {{
            s = Sin(x)
            a = Mul(s, ten)
            [first] b = {first}(a, k)
            [second] c = {second}(b, k)
            y = Neg(c)
        }}
    """
    onnx.save(onnx.parser.parse_model(text), "limits.onnx")
    command = "verify limits.onnx --per-node --precision fp16 --tolerance 0.02"
    node = farm(f"{command} {ENGINES}:true_half", code=1)["first_bad_node"]
    assert (node["name"], node["blame"]) == (name, blame)


@pytest.mark.slow
def test_an_overflow_is_laid_to_the_node_that_makes_the_value(farm):
    weights = ", ".join(str(at * 37 % 601 - 300) for at in range(64))
    text = f"""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[64, 8] x) => (float[64, 8] y)
        <float[1] k = {{900}}, float[8, 8] w = {{{weights}}}> {{
            s = Sin(x)
            a = Mul(s, k)
            [first] b = MatMul(a, w)
            c = MatMul(b, w)
            y = Tanh(c)
        }}
    """
    onnx.save(onnx.parser.parse_model(text), "large.onnx")
    node = farm("verify large.onnx --per-node --target cpu --precision fp16", code=1)[
        "first_bad_node"
    ]
    assert (node["name"], node["blame"]) == ("first", "overflow")


@pytest.mark.slow
def test_a_model_that_passes_gets_each_nodes_error(farm):
    found = farm(f"verify chain.onnx --per-node {ENGINES}:sound")
    assert found["first_bad_node"] is None
    assert [node["passed"] for node in found["nodes"]] == [True] * 8
