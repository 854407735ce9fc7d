import pytest

import model_zoo
from model_zoo import SourceError
from model_zoo.text import decode
from tests.model_zoo.samples import names, save


@pytest.mark.parametrize(
    "content",
    [
        b"a.onnx\nb c.onnx",
        b"\xef\xbb\xbfa.onnx\r\n\r\n  b c.onnx  \r\n",
        b"# tonight\ra.onnx  # flaky\rb c.onnx\r",
        "a.onnx\r\nb c.onnx\r\n".encode("utf-16"),
        "a.onnx\r\nb c.onnx\r\n".encode("utf-16-le"),
        b"a.onnx #flaky\nb c.onnx\t#slow, large\n",
        b'a.onnx, "b c.onnx",',
        b"Nightly models;\n;\nOwner;Model\nRen\xe9e, GPU;a.onnx\n;\nKim;b c.onnx\n",
        b"sep=|\nname|source\nx|a.onnx\ny|.\\b c.onnx\n",
        b"model\tnote\na.onnx\tone, two, three, four\nb c.onnx\n",
    ],
)
def test_model_lists_load_as_people_save_them(tmp_path, content):
    expected = [str(save(tmp_path / "lists" / name)) for name in ("a.onnx", "b c.onnx")]
    (tmp_path / "lists/models.csv").write_bytes(content)
    assert [ref.path for ref in model_zoo.resolve(["@lists/models.csv"])] == expected


def test_bare_names_in_a_list_are_the_zoos_and_a_wrong_one_is_named_by_line(hub, tmp_path):
    (tmp_path / "list").write_text("relu-12\nvgg19-seeded\n")
    assert names("@list") == ["relu-12", "vgg19-seeded"]
    (tmp_path / "list").write_text("relu-12\n\nrelu-13\n")
    with pytest.raises(SourceError, match="line 3: zoo:relu-13 matches no model"):
        names("@list")


@pytest.mark.parametrize("content", ["", "\n# none\n", "source,note\n,\n"])
def test_a_list_without_models_is_refused(tmp_path, content):
    (tmp_path / "list").write_text(content)
    with pytest.raises(SourceError, match="is empty"):
        names("@list")


@pytest.fixture
def listed(hub, tmp_path):
    """The names that a list gives, beside a.onnx, b.onnx and a folder `models` with m.onnx."""
    for name in ("a.onnx", "b.onnx", "models/m.onnx"):
        save(tmp_path / name)

    def read(content):
        (tmp_path / "list").write_text(content)
        return names("@list")

    return read


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a.onnx\nmodels\nb.onnx", ["a", "m", "b"]),
        ("relu-12\nmodels\nb.onnx", ["relu-12", "m", "b"]),
        ("a.onnx, models\nb.onnx", ["a", "m", "b"]),
        ("models", ["m"]),
        ("./models\na.onnx", ["m", "a"]),
        ("model\nmodels\na.onnx", ["m", "a"]),
        ("models,owner\na.onnx,Kim", ["a"]),
        ("model,path\nrelu-12,a.onnx", ["a"]),
        ("Name;File\nrelu-12;a.onnx", ["a"]),
        ("model,source\nx,a.onnx\nrelu-12,\n", ["a", "relu-12"]),
        ('#1 tonight\nid,model\n"#1",a.onnx\n# 2,b.onnx\n#x,b.onnx', ["a"]),
        ("model,baseline\na.onnx,b.onnx", ["a"]),
        ("model\tnote\na.onnx\tby size, name, age, owner\nb.onnx", ["a", "b"]),
        ('model,note\na.onnx,"two\nlines"\nmodel,note\nb.onnx,', ["a", "b"]),
    ],
)
def test_headings_and_sources_are_told_apart(listed, caplog, content, expected):
    assert listed(content) == expected
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("models\na.onnx", "line 1: 'models' may be a heading or the folder"),
        ("relu-12, models\na.onnx", "line 1: 'models' may be a heading or the folder"),
        ("a.onnx\nname\nb.onnx", "line 1: 'a.onnx' is above the heading row on line 2"),
        ("relu-12\nmodel\nb.onnx", "line 1: 'relu-12' is above the heading row"),
        ("model,Model\na.onnx,b.onnx", "line 1: two columns are headed"),
        ("model,export\nrelu-12,a.onnx", "line 2: both 'relu-12' and 'a.onnx'"),
        ("model,path\na.onnx,models", "line 2: both 'models' and 'a.onnx'"),
        ("model\na.onnx, relu-12", "line 2: both 'a.onnx' and 'relu-12'"),
        ('model,note\na.onnx,"slow\nb.onnx,fast', "line 2: a quotation mark"),
    ],
)
def test_a_line_that_can_be_read_in_two_ways_is_an_error(listed, content, cause):
    with pytest.raises(SourceError, match=cause):
        listed(content)


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("owner,model\nKim,a.onnx\nLee,", 3),
        ("alexnet\nmodel\na.onnx", 1),
        ("id,model\n#1,b.onnx\n2,a.onnx", 2),
    ],
)
def test_a_skipped_line_is_named(listed, caplog, content, line):
    assert listed(content) == ["a"]
    assert f"line {line} is skipped" in caplog.text


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
@pytest.mark.parametrize(
    "text",
    ["mnist-8\n", "café.onnx\n", "# 5 € für Größe\na\n", "a.onnx\n" * 40_000 + "é\n"],
    ids=len,
)
def test_text_is_the_same_in_every_encoding(text, encoding):
    assert decode(text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize(
    "text", ["", "模型.onnx", "\x1b[31mé\x1b[0m", '<meta charset="windows-1252"> é']
)
def test_utf8_is_never_taken_for_another_encoding(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
def test_control_characters_do_not_hide_the_encoding(encoding):
    assert decode("\x1b[31mcafé\r\n\x1a".encode(encoding)) == "\x1b[31mcafé\n"
