from types import SimpleNamespace

import pytest

from model_zoo import ZOO_REPO
from tests.hub import serve_hub
from tests.model_zoo.samples import NEGATE, own_environment, relu_tarball, save, save_external

__all__ = ["hub", "own_environment", "pauses"]


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the hub's client would have slept between attempts."""
    slept = []
    for module in ("model_zoo.hub", "huggingface_hub.utils._http", "huggingface_hub.file_download"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(sleep=slept.append))
    return slept


@pytest.fixture
def hub(tmp_path, monkeypatch, pauses):
    """A zoo of four models, two to a page, and a repository with external data."""
    zoo = tmp_path / "zoo"
    save(zoo / "validated/vision/relu/model/relu-12.onnx")
    relu_tarball(zoo / "validated/vision/relu/model/relu-12.tar.gz")
    save(zoo / "validated/text/negate/model/negate-7-int8.onnx", NEGATE)
    save(zoo / "Computer_Vision/net_Opset16_timm/net_Opset16.onnx")
    save(zoo / "Computer_Vision/skip/net_Opset16_torch_hub/net_Opset16.onnx", NEGATE)
    save_external(tmp_path / "repo/onnx/model.onnx")
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 5)
    with serve_hub({ZOO_REPO: zoo, "acme/encoder": tmp_path / "repo"}, page_size=2) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server
