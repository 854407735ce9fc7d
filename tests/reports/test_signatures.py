import pytest

from reports.patterns import LONGEST_PATTERN
from reports.signatures import causes, signature_key


def key(message, model="net", category="internal", stage="codegen"):
    return signature_key(model, "error", stage, category, message)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Conv node 'conv_1': 3 groups", "Conv node '/layer1.0/Conv': 128 groups"),
        ("Conv node 'a': no kernel", "Conv: no kernel"),
        ("bad axis at node Conv_12", "bad axis at node /enc/layer.3/MatMul"),
        ("cannot reshape [1, 3, 224] to (7,)", "cannot reshape [N, 2*S + 1] to (1, -1, 8)"),
        ("cannot broadcast 1x3x224 with 8x2", "cannot broadcast 1x1000 with 0x3x5"),
        ("mismatch {1, 3} vs {2}", "mismatch {64, 3, 7, 7} vs {1, 1}"),
        ("cannot open /tmp/x1/a.onnx: gone", r"cannot open C:\zoo\b.onnx: gone"),
        ("cannot open a.onnx", "cannot open models/deep/b.onnx"),
        ("fault at 0x7ffe12ab", "fault at 0x0"),
        ("relative error 0.31 (limit 1e-3)", "relative error 4.5e+02 (limit 0.02)"),
        ("relative error 0.31", "relative error nan"),
        ("needs 512 MB", "needs 1.5 GiB"),
        ("used 1,234,567 bytes", "used 12 bytes"),
        ("kernel k12_map failed", "kernel k7_conv failed"),
        ("tensor onnx::Add_5 is missing", "tensor 417 is missing"),
        ("killed by signal 11", "killed by SIGSEGV"),
        ("killed by SIGSEGV\nlast output: a", "killed by SIGSEGV\nsomething else"),
        ("outputs 'a', 'b' differ", "outputs 'logits' differ"),
        ("output 'Out' differs", 'output "y" differs'),
        ("sha256 is 3fa9c1d2e4b5a6f7", "sha256 is 00112233aabbccdd"),
        ("Traceback (most recent call last):\n a\nKeyError: 3", "Traceback:\n b\nKeyError: 17"),
        ("Traceback:\n a\nValueError: bad\n got 1", "Traceback:\n b\nValueError: bad\nSee above"),
        ("Input shape:{1,3,4}, requested shape:{2,-1}", "Input shape:{7}, requested shape:{2,5,6}"),
        (
            "m.mlir:1:9: error: tensor<1x?xf32> at %12",
            "/a/b.mlir:8:3: error: tensor<8xf32> at %arg0",
        ),
        ("bad axis in node stem: 3", "bad axis in node Add_7: 3"),
        ("no importer (node a)", "no importer (node Softmax)"),
        ("node=stem op=Conv", "node=Conv_2 op=Conv"),
        ("output logits differs by 0.3", "output prob_1 differs by 2"),
        ("NaN in output boxes", "NaN in output 17"),
        ("Reshape_12: bad count", "/enc/Reshape: bad count"),
        ("shape 1x3 vs 1000", "shape 8 x 3 x 2 vs 1x1000"),
        ("timed out after 10m30s", "timed out after 45 seconds"),
        ("2026-03-01 12:00:01.123 failure", "2026-11-21T02:10:01Z failure"),
        ("fault on address 0x7f12a000.", "fault on address (nil)."),
        ("exit code 139", "exit code -11"),
        ("Node (stem) Op (Add) bad rank", "Node (/a/Add_1) Op (Add) bad rank"),
        ("Node:stem Output:logits bad rank", "Node:Relu Output:y bad rank"),
        ("(op_type:Add, node name: stem): bad", "(op_type:Add, node name: head): bad"),
        ("input parameter (x) in node (stem)", "input parameter (ids) in node (Gather)"),
        (
            'In Node, ("stem", Foo, "", -1) : ("x": tensor(float),) -> ("y",) , No Op registered',
            'In Node, ("Foo", Foo, "", -1) : ("a","b") -> ("c": tensor(int64),) , No Op registered',
        ),
        ("Conv12: bad count", "MaxPool3: bad count"),
    ],
)
def test_what_is_particular_to_a_model_is_removed(one, other):
    assert key(one) == key(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("unsupported operator 'NonZero'", "unsupported operator 'Einsum'"),
        ("unsupported operator: LSTM", "unsupported operator: GRU"),
        ("no importer for 'LSTM'", "no importer for 'GRU'"),
        ("Col2Im node 'x': no importer", "Det node 'x': no importer"),
        ("MatMulBnb4 node 'x': no importer", "MatMulFpQ4 node 'x': no importer"),
        ("MatMulBnb4: no importer", "MatMulInteger16: no importer"),
        ("Atan2 node 'x': no importer", "my_op2 node 'x': no importer"),
        ("ms:Atan2(-1) is not a registered op", "ms:Log1p(-1) is not a registered op"),
        ("unsupported operator QGemm2", "unsupported operator QConv2"),
        ("type float16 has no kernel", "type int64 has no kernel"),
        ("attribute 'mode' is wrong", "attribute 'axes' is wrong"),
        ("in pass fuse: broken", "in pass layout: broken"),
        ("killed by signal 11", "killed by signal 6"),
        ("cc failed\nk.c:1:2: error: unknown type", "cc failed\nk.c:1:2: error: expected brace"),
        ("Compilation failed:\nunknown intrinsic", "Compilation failed:\nout of registers"),
        ("tool failed\ncode: 1\nerror: bad axis", "tool failed\ncode: 1\nerror: bad rank"),
        ("failed\nTraceback:\n a\nKeyError: 3", "failed\nTraceback:\n a\nIndexError: 3"),
        ("cannot legalize operation 'onnx.If'", "cannot legalize operation 'torch.aten.conv'"),
        ("error: 'linalg.generic' op is wrong", "error: 'tensor.reshape' op is wrong"),
        ("unsupported operator Atan2", "unsupported operator Log1p"),
        ("unsupported operators: ['Foo']", "unsupported operators: ['Bar']"),
        ("[Conv] bad rank", "[Gemm] bad rank"),
        ("no kernel for 'If'", "no kernel for 'Col2Im'"),
        ("no kernel for 'float16'", "no kernel for 'int64'"),
        ("unsupported 'dilations'", "unsupported 'auto_pad'"),
        ("Assertion 'a == b' failed", "Assertion 'rank < 4' failed"),
        ("kernel launch failed", "kernel compilation failed"),
        ("output shape differs", "output type differs"),
        ("exit code 139", "exit code 134"),
        ("preamble " * 30 + "size is zero", "preamble " * 30 + "two axes are open"),
    ],
)
def test_different_causes_stay_apart(one, other):
    assert key(one) != key(other)


def test_stage_and_category_are_part_of_the_signature():
    assert len({key("x"), key("x", category="shape"), key("x", stage="run")}) == 3


def test_the_models_own_name_is_removed_but_not_a_word_that_it_shares():
    assert key("alexnet: bad shape", model="alexnet") == key("vgg-19: bad shape", model="vgg-19")
    assert key("bad shape", model="shape") == key("bad shape")


def test_an_invalid_model_is_grouped_by_the_rule_that_it_breaks():
    def invalid(message, model="net"):
        return key(message, model, "invalid_model")

    short = invalid("Relu node 't': a cycle: Relu 't' -> Neg 'y' -> Relu 't'")
    assert short == invalid("Abs node 'a': a cycle: Abs 'a' -> Exp 'b' -> Sin 'c' -> Abs 'a'")
    assert invalid("my net.onnx is empty", "my net") == invalid("net.onnx is empty")


def test_stored_signatures_keep_their_value():
    assert key("Conv node 'c1': no kernel for 3 groups") == "18deadd115"


def test_each_distinct_blocker_is_a_cause():
    messages = ["Foo node 'a': unknown", "Foo node 'b': unknown", "Bar node 'c': unknown"]
    blockers = [{"category": "unsupported_operator", "message": text} for text in messages]
    found = causes("net", "error", "parse", "unsupported_operator", "3 reasons", blockers)
    assert [cause.pattern for cause in found] == ["Foo: unknown", "Bar: unknown"]


@pytest.mark.parametrize(
    "message",
    [
        "unsupported operators: Foo, Bar",
        "unsupported operator: Foo; unsupported operator: Bar",
        "2 blockers: unsupported operator: Bar; unsupported operator: Foo",
        "unsupported operator(s): Foo (3 nodes), Bar (1 node)",
        "unsupported operators: 'Foo' and 'Bar'.",
        "unsupported operator: Foo (node a)\nunsupported operator: Bar (node b)",
    ],
)
def test_blockers_are_found_in_an_imported_message(message):
    def refusal(text):
        return key(text, category="unsupported_operator")

    alone = {refusal("unsupported operator: Foo"), refusal("unsupported operator: Bar")}
    assert set(refusal(message).split()) == alone


@pytest.mark.parametrize(
    ("one", "several"),
    [
        ("unsupported ops: [{}]", "unsupported ops: [{}]"),
        ("operator {} is not supported", "operators {} are not supported"),
        ("no importer for {} in node n1", "no importer for {} in node n2"),
    ],
)
def test_an_operator_is_one_cause_alone_and_in_a_list(one, several):
    alone = {key(one.format(name), category="unsupported_operator") for name in ("Foo", "Bar")}
    assert set(key(several.format("Foo, Bar"), category="unsupported_operator").split()) == alone


def test_only_failures_have_one_even_without_a_message():
    assert signature_key("net", "pass", None, None, None) is None
    assert signature_key("net", "infra", None, None, "node lost") is None
    assert causes("net", "timeout", None, None, None)[0].pattern == "timeout"


@pytest.mark.parametrize(
    "piece", ["a", "1", "a1.", "[1,", "'", "Ab", "a/", "Ab, ", "1x", " ", "a-"]
)
def test_a_huge_repetitive_message_gives_a_short_pattern(piece):
    message = "unsupported operators: " + piece * 100_000 + "!"
    found = causes("net", "error", "parse", "unsupported_operator", message)
    assert max(len(cause.pattern) for cause in found) <= LONGEST_PATTERN
