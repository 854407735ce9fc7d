import pickle
import shutil

import pytest

import model_zoo
from model_zoo import Filter, ModelRef, Settings, SourceError
from tests.environment import zoo_data
from tests.hub import serve_hub
from tests.model_zoo.samples import NEGATE, X, fetched, names, relu_tarball, save, save_data


def test_a_folder_names_models_by_folder_or_stem(tmp_path):
    save(tmp_path / "m/alpha/model.onnx")
    save(tmp_path / "m/deep/er/beta.v2.ONNX")
    save(tmp_path / "m/.venv/hidden.onnx")
    save(tmp_path / "m/._beta.onnx")
    relu_tarball(tmp_path / "m/gamma-1.tar.gz")
    (tmp_path / "m/deep/loop").symlink_to(tmp_path / "m")
    assert names(tmp_path / "m") == ["alpha", "beta.v2", "gamma-1"]


def test_a_glob_stands_for_the_models_and_folders_that_it_matches(tmp_path):
    for name in ("a.onnx", "b/model.onnx", "c/d/e.onnx", "notes.txt"):
        save(tmp_path / "set [1]" / name)
    assert names("set [1]/*.onnx") == ["a"]
    assert names("set [1]/*") == names("set [1]/**/*.onnx") == ["a", "b", "e"]


def test_a_relative_model_onnx_is_named_by_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(save(tmp_path / "alpha/model.onnx").parent)
    assert names("model.onnx", ".") == ["alpha"]


def test_equal_models_of_one_name_are_one_and_keep_the_test_data(tmp_path):
    bare, cased = save(tmp_path / "a/net.onnx"), save(tmp_path / "b/net/model.onnx")
    save_data(cased.parent / "test_data_set_0", [X], [X])
    assert [ref.path for ref in model_zoo.resolve([str(bare), str(cased)])] == [str(cased)]
    tarball = relu_tarball(tmp_path / "a/net.tar.gz")
    assert [ref.path for ref in model_zoo.resolve([str(bare.parent)])] == [str(tarball)]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("a/net.onnx", "b/net.onnx", ["a/net", "b/net"]),
        ("a/net/model.onnx", "b/net/model.onnx", ["a/net", "b/net"]),
        ("a/onnx/net.onnx", "b/onnx/net.onnx", ["a/onnx/net", "b/onnx/net"]),
        ("a/net.onnx", "a/net/model.onnx", ["a/net.onnx", "a/net/model.onnx"]),
    ],
)
def test_different_models_of_one_name_are_told_apart_by_folder(tmp_path, first, second, expected):
    assert names(save(tmp_path / first), save(tmp_path / second, NEGATE)) == expected


def test_a_file_name_that_is_not_utf8_gives_a_storable_name(tmp_path):
    shutil.copy(save(tmp_path / "a.onnx"), tmp_path / "caf\udce9.onnx")
    assert names(tmp_path / "caf\udce9.onnx") == [r"caf\xe9"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "not a source"),
        ("s3://bucket/model.onnx", "unknown source"),
        ("hf:acme/encoder", "hf:OWNER/REPO/PATH.onnx"),
        ("hf:acme/encoder/../x.onnx", "names no model"),
        ("zoo:relu", "did you mean relu-12"),
        ("starter:resnet5", "did you mean resnet50-seeded"),
        ("empty/*.onnx", "holds no .onnx"),
        ("empty", "holds no .onnx"),
        ("@absent.txt", "cannot read the model list"),
    ],
)
def test_a_wrong_source_is_refused_with_its_cause(hub, tmp_path, source, cause):
    (tmp_path / "empty").mkdir()
    with pytest.raises(SourceError, match=cause):
        model_zoo.resolve([source])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("zoo:validated", ["negate-7-int8", "relu-12"]),
        ("zoo:RELU*", ["relu-12"]),
        ("zoo:relu-12.onnx", ["relu-12"]),
        ("zoo:net_Opset16", ["net_Opset16_timm", "net_Opset16_torch_hub"]),
        ("zoo:validated/text/*", ["negate-7-int8"]),
        ("zoo:Computer_Vision/skip/*", ["net_Opset16_torch_hub"]),
    ],
)
def test_zoo_sources_choose_alike_on_the_hub_and_in_a_mirror(hub, tmp_path, source, expected):
    assert names(source) == names(source, settings=Settings(mirror=tmp_path / "zoo")) == expected


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        (Filter(names=["net*"], exclude=["*hub"]), ["net_Opset16_timm"]),
        (Filter(tags=["Computer_Vision", "torch-hub"]), ["net_Opset16_torch_hub"]),
        (Filter(tags=["int8"]), ["negate-7-int8"]),
        (Filter(min_opset=8, max_opset=12), ["relu-12"]),
        (Filter(min_size=1000), []),
    ],
)
def test_filters(hub, bounds, expected):
    assert [ref.name for ref in bounds.apply(model_zoo.resolve(["zoo:all"]))] == expected


def test_references_survive_json_and_pickle_and_their_source_finds_them(hub, tmp_path):
    sources = [
        "starter:vgg19",
        "zoo:all",
        "hf:acme/encoder/onnx/model.onnx",
        str(save(tmp_path / "a.onnx")),
    ]
    for ref in model_zoo.resolve(sources):
        assert ModelRef.from_json(ref.to_json()) == pickle.loads(pickle.dumps(ref)) == ref
        assert model_zoo.resolve([ref.source]) == [ref]


@pytest.mark.parametrize(("suffixes", "with_data"), [((".onnx", ".tar.gz"), 184), (".onnx", 0)])
def test_every_model_of_the_real_listing_has_a_name_of_its_own(monkeypatch, suffixes, with_data):
    rows = [line.split("\t") for line in zoo_data("files.tsv").read_text().splitlines()[1:]]
    rows = [row for row in rows if row[0].endswith(suffixes)]
    with serve_hub({model_zoo.ZOO_REPO: [(p, int(size), sha) for p, size, sha in rows]}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        every, validated = names("zoo:all"), model_zoo.resolve(["zoo:validated"])
    assert sum(map(model_zoo.has_test_data, validated)) == with_data
    assert len(set(every)) == len(every) == 2325
    assert len(validated) == 190
    assert not any("/" in name for name in every)


def test_the_real_mirror_has_the_manifests_digests_and_the_exporters_shapes():
    settings = Settings(mirror=zoo_data("mirror"))
    ref = model_zoo.resolve_one("zoo:mnist-8", settings)
    assert (ref.opset, ref.sha256) == (8, fetched("zoo:mnist-8", settings).sha256)
    assert fetched("zoo:feastconv*", settings).shapes["edge_index"] == (2, 2708)


@pytest.mark.parametrize(("text", "size"), [("12", 12), ("2k", 2048), ("1.5 GiB", 3 << 29)])
def test_sizes(text, size):
    assert model_zoo.parse_size(text) == size
