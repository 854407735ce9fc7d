import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

import model_zoo
from model_zoo import FetchError, Settings
from model_zoo.hub import DOWNLOAD_ATTEMPTS as ATTEMPTS
from tests.hub import Fault, serve_hub
from tests.model_zoo.samples import fetched, names, refusal

SOURCE, FILE = "zoo:negate-7-int8", "negate-7-int8.onnx"
ENCODER = "hf:acme/encoder/onnx/model.onnx"
OFFLINE = Settings(offline=True)


@pytest.fixture
def content(hub, tmp_path):
    return next((tmp_path / "zoo").rglob(FILE)).read_bytes()


def test_a_model_is_downloaded_once_for_all_workers(hub, content):
    ref = model_zoo.resolve_one(SOURCE)
    assert model_zoo.download_size([ref], Settings()) == len(content)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model_zoo.pull, [ref] * 4))
    assert fetched(SOURCE).sha256 == hashlib.sha256(content).hexdigest()
    assert len(hub.downloads(FILE)) == 1
    assert model_zoo.download_size([ref], Settings()) == 0


def test_a_tarball_is_preferred_for_its_test_data(hub):
    assert len(model_zoo.data_sets(fetched("zoo:relu-12"))) == 1
    assert not hub.downloads("relu-12.onnx")


def test_a_repositorys_model_comes_with_its_external_data(hub, tmp_path):
    model = fetched(ENCODER)
    assert (model.name, model.sha256) == ("encoder", fetched(tmp_path / "repo").sha256)
    assert not model.path.with_name("weights.bin").is_symlink()


def test_what_the_hub_lacks_is_a_lasting_error_and_not_retried(hub, tmp_path):
    error = refusal("hf:acme/encoder/absent.onnx")
    assert (error.category, error.transient, "404" in str(error)) == ("download", False, True)
    (tmp_path / "repo/onnx/weights.bin").unlink()
    assert "external data file weights.bin is missing" in str(refusal(ENCODER))


@pytest.mark.parametrize("path", ["/tree/main?recursive", "cursor=4", FILE])
@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_passing_refusal_is_retried(hub, content, path, status):
    hub.faults.append(fault := Fault(path, status, times=ATTEMPTS - 1))
    assert fetched(SOURCE).path.read_bytes() == content
    assert fault.times == 0


@pytest.mark.parametrize(
    ("source", "method", "path"),
    [
        (SOURCE, "GET", "/tree/main?recursive"),
        (SOURCE, "GET", "cursor=4"),
        (SOURCE, "GET", FILE),
        (ENCODER, "HEAD", "weights.bin"),
    ],
)
@pytest.mark.parametrize("header", [{"RateLimit": '"api";r=0;t=280'}, {"Retry-After": "280"}])
def test_a_rate_limit_is_waited_out(hub, pauses, source, method, path, header):
    hub.faults.append(Fault(path, 429, header, method=method))
    fetched(source)
    assert pauses == [281]


def test_pauses_grow_while_a_server_fails(hub, pauses):
    hub.faults.append(Fault(FILE, 502, times=3))
    fetched(SOURCE)
    assert pauses == [1, 2, 4]


def test_page_links_that_lead_past_a_proxy_are_followed_through_it(hub):
    with serve_hub({}) as behind:
        hub.link_host = behind.url
        assert len(names("zoo:all")) == 4
    assert not behind.requests


def test_the_password_of_an_endpoint_is_never_shown(hub, monkeypatch, caplog):
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("://", "://user:secret@"))
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    hub.faults.append(Fault(FILE, 429, {"Retry-After": "1"}, times=99))
    assert "secret" not in str(refusal(SOURCE)) + caplog.text
    assert "Rate limited" in caplog.text


def test_a_hub_that_stays_down_is_transient(hub):
    hub.faults.append(Fault(FILE, 503, times=99))
    error = refusal(SOURCE)
    assert (error.category, error.transient, "503" in str(error)) == ("download", True, True)


def test_a_download_goes_on_for_as_long_as_it_gains(hub, content):
    hub.faults.append(Fault(FILE, cut_after=5, times=2 * ATTEMPTS))
    assert fetched(SOURCE).path.read_bytes() == content
    assert hub.downloads(FILE)[-1].range == f"bytes={10 * ATTEMPTS}-"


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_download_resumes_in_a_later_attempt(hub, content, honours_ranges):
    hub.honours_ranges = honours_ranges
    hub.faults += [Fault(FILE, cut_after=40), Fault(FILE, 503, times=ATTEMPTS)]
    assert refusal(SOURCE).transient
    assert fetched(SOURCE).path.read_bytes() == content
    assert hub.downloads(FILE)[-1].range == "bytes=40-"


def test_a_corrupt_download_is_never_kept(hub, content):
    hub.faults.append(Fault(FILE, corrupt=True, times=ATTEMPTS + 1))
    assert "sha256" in str(refusal(SOURCE))
    assert fetched(SOURCE).path.read_bytes() == content


def test_a_damaged_cache_heals(hub, content):
    fetched(SOURCE).path.write_bytes(b"scribbled")
    assert fetched(SOURCE).path.read_bytes() == content


def test_offline_uses_the_cache_alone(hub, content):
    with pytest.raises(FetchError, match="listing is not in the cache"):
        names("zoo:all", settings=OFFLINE)
    online = [fetched(SOURCE).sha256, fetched(ENCODER).sha256]
    hub.requests.clear()
    assert [fetched(source, OFFLINE).sha256 for source in (SOURCE, ENCODER)] == online
    assert "offline" in str(refusal("zoo:relu-12", OFFLINE))
    assert not hub.requests


def test_the_last_listing_serves_while_the_hub_is_down(hub, caplog):
    before = names("zoo:all")
    hub.faults.append(Fault("/tree/", 500, times=99))
    assert names("zoo:all") == before
    assert "listing from the last time" in caplog.text
