"""Listings and downloads from a Hugging Face hub.

huggingface_hub supplies the session, the token and the URLs. The transfers are ours because they
need more than `hf_hub_download` gives: a sha256 check, resuming after the process was killed, a
time-out on every request, and plain files (ONNX refuses external data behind its cache's links).
"""

import hashlib
import os
import random
import re
import time
from collections.abc import Callable
from dataclasses import replace
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlsplit

from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, httpx  # type: ignore[attr-defined]

from model_zoo.errors import FetchError
from model_zoo.refs import RemoteFile, Repository

T = TypeVar("T")

ATTEMPTS = 5
FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 300.0
_LISTING_TIMEOUT_SECONDS = 60
_SHA256 = re.compile(r"[0-9a-f]{64}")

# With telemetry on, building a request's headers may itself contact the default hub.
constants.HF_HUB_DISABLE_TELEMETRY = True


class _Corrupt(Exception):
    """What arrived is not what was promised."""


def list_files(repository: Repository) -> list[RemoteFile]:
    revision = quote(repository.revision, safe="")
    url: str | None = (
        f"{repository.endpoint}/api/models/{repository.name}/tree/{revision}?recursive=true"
    )
    files: list[RemoteFile] = []
    while url:
        page, url = _retried(partial(_list_page, url), f"list {repository.name}", repository)
        if url and urlsplit(url).netloc != urlsplit(repository.endpoint).netloc:
            # Proxies pass on links to the hub behind them. The token goes to the endpoint only.
            url = f"{repository.endpoint}/api/{url.partition('/api/')[2]}"
        files += page
    return files


def ping(repository: Repository, seconds: float) -> None:
    """Ask once, with no retry, for the top of a repository's listing."""
    url = f"{repository.endpoint}/api/models/{repository.name}/tree/main"
    try:
        get_session().get(url, headers=build_hf_headers(), timeout=seconds).raise_for_status()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        response = getattr(error, "response", None)
        cause = str(error) if response is None else f"HTTP {response.status_code}"
        host = urlsplit(repository.endpoint).netloc.rpartition("@")[2] or repository.endpoint
        raise FetchError(f"cannot list {repository.name} on {host}: {cause}", "download") from error


def _list_page(url: str) -> tuple[list[RemoteFile], str | None]:
    response = get_session().get(url, headers=build_hf_headers(), timeout=_LISTING_TIMEOUT_SECONDS)
    response.raise_for_status()
    try:
        files = [
            RemoteFile(item["path"], item.get("size"), (item.get("lfs") or {}).get("oid"))
            for item in response.json()
            if item["type"] == "file"
        ]
    except (ValueError, KeyError, TypeError):
        raise _Corrupt("the answer is not a listing") from None
    return files, response.links.get("next", {}).get("url")


def describe(repository: Repository, path: str) -> tuple[Repository, RemoteFile]:
    """A file's size and digest, and the repository pinned to the commit that they are of."""
    ask = partial(
        get_hf_file_metadata,
        _url(repository, path),
        timeout=_LISTING_TIMEOUT_SECONDS,
        endpoint=repository.endpoint,
    )
    found = _retried(ask, f"find {repository.name}/{path}", repository)
    sha256 = found.etag if _SHA256.fullmatch(found.etag or "") else None
    pinned = replace(repository, revision=found.commit_hash or repository.revision)
    return pinned, RemoteFile(path, found.size, sha256)


def read(repository: Repository, path: str) -> bytes:
    """A small file's content."""

    def get() -> bytes:
        response = get_session().get(
            _url(repository, path), headers=build_hf_headers(), timeout=_LISTING_TIMEOUT_SECONDS
        )
        response.raise_for_status()
        return response.content

    return _retried(get, f"download {repository.name}/{path}", repository)


def download(repository: Repository, file: RemoteFile, destination: Path) -> None:
    """Write a verified file, going on from what an earlier attempt left beside `destination`."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    part = destination.with_name(destination.name + ".part")
    if destination.exists():
        destination.replace(part)
    part.touch()

    def attempt() -> None:
        _transfer(_url(repository, file.path), part, file.size)
        _verify(part, file)

    what = f"download {repository.name}/{file.path}"
    _retried(attempt, what, repository, progress=lambda: part.stat().st_size)
    part.replace(destination)


def _transfer(url: str, part: Path, size: int | None) -> None:
    start = part.stat().st_size if size is not None else 0
    if size is not None and start >= size:
        return
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
        if response.status_code == 416:  # The file is shorter than promised.
            return
        response.raise_for_status()
        with part.open("ab" if response.status_code == 206 else "wb") as out:
            for chunk in response.iter_bytes():
                out.write(chunk)
                if size is not None and out.tell() > size:
                    return


def _verify(part: Path, file: RemoteFile) -> None:
    with part.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    size = part.stat().st_size
    if file.sha256 not in {None, digest}:
        problem = f"its sha256 is {digest}, not the listed {file.sha256}"
    elif file.size not in {None, size}:
        problem = f"it has {size} bytes, not the listed {file.size}"
    else:
        return
    os.truncate(part, 0)
    raise _Corrupt(problem)


def _url(repository: Repository, path: str) -> str:
    return hf_hub_url(
        repository.name, path, revision=repository.revision, endpoint=repository.endpoint
    )


def _retried(
    action: Callable[[], T],
    what: str,
    repository: Repository,
    progress: Callable[[], int] = lambda: 0,
) -> T:
    """Call `action` with back-off. An attempt that got further than all before it is free."""
    failures, furthest = 0, progress()
    while True:
        asked: float | None = None
        try:
            return action()
        except OfflineModeIsEnabled:
            message = f"cannot {what}: HF_HUB_OFFLINE is set on this node"
            raise FetchError(message, "download", transient=True) from None
        except (httpx.HTTPError, httpx.InvalidURL, _Corrupt) as error:
            cause = str(error) or type(error).__name__
            if (response := getattr(error, "response", None)) is not None:
                cause = _refusal(response.status_code, response.reason_phrase, what)
                asked = _retry_after(response.headers.get("Retry-After"))
            failures += 1
            if progress() > furthest:
                failures, furthest = 0, progress()
            if failures == ATTEMPTS or (asked or 0) > LONGEST_PAUSE_SECONDS:
                host = urlsplit(repository.endpoint).netloc.rpartition("@")[2]
                message = f"cannot {what} from {host or repository.endpoint}: {cause}"
                raise FetchError(message, "download", transient=True) from error
        # Jitter keeps a cluster's workers from coming back all at once.
        time.sleep(max(asked or 0, FIRST_PAUSE_SECONDS * 2**failures * random.uniform(0.4, 0.6)))


def _refusal(status: int, reason: str, what: str) -> str:
    """Describe an HTTP error that may pass; raise for one that will not."""
    cause = f"HTTP {status} {reason}"
    if status in {408, 425, 429} or status >= 500:
        return cause
    if status in {401, 403}:
        cause += "; check the name, and set HF_TOKEN if the repository is private or gated"
    raise FetchError(f"cannot {what}: {cause}", "download")


def _retry_after(header: str | None) -> float | None:
    if header is None:
        return None
    if header.strip().isdecimal():
        return float(header)
    try:
        return parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return None
