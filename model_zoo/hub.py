"""Listings and downloads from a Hugging Face hub.

huggingface_hub makes every request. It backs off, waits as long as the hub's `RateLimit` header
asks, and resumes a transfer whose connection breaks. We call `http_get`, which `hf_hub_download` is
built on, because `hf_hub_download` discards a partial file when its process ends, and checks no
digest.
"""

import hashlib
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, urlsplit

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    disable_progress_bars,
    http_backoff,
    httpx,
)

from model_zoo.errors import FetchError
from model_zoo.refs import RemoteFile, Repository

DOWNLOAD_ATTEMPTS = 5
_TIMEOUT_SECONDS = 60
_SHA256 = re.compile(r"[0-9a-f]{64}")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")
_RANGE_NOT_SATISFIABLE = 416


def _worth_showing(record: logging.LogRecord) -> bool:
    """Keeps the notice of a long wait. The other retry warnings quote URLs with their passwords."""
    return record.getMessage().startswith("Rate limited")


# With telemetry on, building a request's headers may itself contact the default hub.
constants.HF_HUB_DISABLE_TELEMETRY = True
for _function in (http_backoff, http_get):
    logging.getLogger(_function.__module__).addFilter(_worth_showing)
if constants.HF_HUB_DISABLE_PROGRESS_BARS is None:
    disable_progress_bars("huggingface_hub.http_get")


class _Corrupt(Exception):
    """What arrived is not what the hub promised."""


def list_files(repository: Repository) -> list[RemoteFile]:
    """Every file of a repository.

    `HfApi.list_repo_tree` would follow a page link to any host, with the token. A proxy passes on
    links to the hub behind it, so each link is rewritten to point at the endpoint.
    """
    url: str | None = f"{_tree_url(repository)}?recursive=true"
    files: list[RemoteFile] = []
    with _fetch_errors(f"list {repository.name}", repository):
        while url:
            response = _get(url)
            files += _files_of_page(response)
            link = response.links.get("next", {}).get("url")
            url = link and f"{repository.endpoint}/api/{link.partition('/api/')[2]}"
    return files


def ping(repository: Repository, seconds: float) -> None:
    """Ask once, with no retry, for the top of a repository's listing."""
    with _fetch_errors(f"list {repository.name}", repository):
        _get(_tree_url(repository), timeout=seconds, retries=0)


def describe(repository: Repository, path: str) -> tuple[Repository, RemoteFile]:
    """A file's size and digest, and the repository pinned to the commit that they belong to."""
    with _fetch_errors(f"find {repository.name}/{path}", repository):
        found = get_hf_file_metadata(
            _file_url(repository, path),
            timeout=_TIMEOUT_SECONDS,
            endpoint=repository.endpoint,
            retry_on_errors=True,
        )
    sha256 = found.etag if _SHA256.fullmatch(found.etag or "") else None
    pinned = replace(repository, revision=found.commit_hash or repository.revision)
    return pinned, RemoteFile(path, found.size, sha256)


def read(repository: Repository, path: str) -> bytes:
    """A small file's content."""
    with _fetch_errors(f"download {repository.name}/{path}", repository):
        return _get(_file_url(repository, path)).content


def download(repository: Repository, file: RemoteFile, destination: Path) -> None:
    """Write a verified file, resuming from what an earlier process left beside `destination`."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    part = destination.with_name(destination.name + ".part")
    if destination.exists():
        destination.replace(part)
    # `http_get` itself tries again after neither a server error nor damaged content.
    for attempt in range(1, DOWNLOAD_ATTEMPTS + 1):
        try:
            with _fetch_errors(f"download {repository.name}/{file.path}", repository):
                _transfer(_file_url(repository, file.path), part, file.size)
                _verify(part, file)
            break
        except FetchError as error:
            cause = error.__cause__
            worth_repeating = isinstance(cause, _Corrupt) or (_status(cause) or 0) >= 500
            if not worth_repeating or attempt == DOWNLOAD_ATTEMPTS:
                raise
        time.sleep(2 ** (attempt - 1))
    part.replace(destination)


def _get(url: str, timeout: float = _TIMEOUT_SECONDS, retries: int = 4) -> httpx.Response:
    headers = build_hf_headers()
    response = http_backoff("GET", url, headers=headers, timeout=timeout, max_retries=retries)
    return response.raise_for_status()


def _files_of_page(response: httpx.Response) -> list[RemoteFile]:
    try:
        return [
            RemoteFile(item["path"], item.get("size"), (item.get("lfs") or {}).get("oid"))
            for item in response.json()
            if item["type"] == "file"
        ]
    except (ValueError, KeyError, TypeError):
        raise _Corrupt("the answer is not a listing") from None


def _transfer(url: str, part: Path, size: int | None) -> None:
    """Append the rest of the file to `part`. Without a known size, start from the beginning."""
    with part.open("wb" if size is None else "ab") as stream:
        if size is not None and stream.tell() >= size:
            return
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        try:
            http_get(url, stream, resume_size=stream.tell(), headers=headers)
        except httpx.HTTPError as error:
            # A file that is shorter than its listing says is left for `_verify` to refuse.
            if _status(error) != _RANGE_NOT_SATISFIABLE:
                raise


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


def _tree_url(repository: Repository) -> str:
    revision = quote(repository.revision, safe="")
    return f"{repository.endpoint}/api/models/{repository.name}/tree/{revision}"


def _file_url(repository: Repository, path: str) -> str:
    return hf_hub_url(
        repository.name, path, revision=repository.revision, endpoint=repository.endpoint
    )


def _status(error: BaseException | None) -> int | None:
    response: httpx.Response | None = getattr(error, "response", None)
    return None if response is None else response.status_code


@contextmanager
def _fetch_errors(action: str, repository: Repository) -> Iterator[None]:
    """Turns a failed request into a `FetchError`, which is transient unless the hub refuses."""
    try:
        yield
    except OfflineModeIsEnabled:
        message = f"cannot {action}: HF_HUB_OFFLINE is set on this node"
        raise FetchError(message, "download", transient=True) from None
    except (httpx.HTTPError, httpx.InvalidURL, _Corrupt) as error:
        status = _status(error)
        cause = f"HTTP {status}" if status else str(error) or type(error).__name__
        if status in {401, 403}:
            cause += "; check the name, and set HF_TOKEN if the repository is private or gated"
        host = urlsplit(repository.endpoint).netloc.rpartition("@")[2] or repository.endpoint
        message = _CREDENTIALS.sub("", f"cannot {action} on {host}: {cause}")
        transient = status is None or status in {408, 425, 429} or status >= 500
        raise FetchError(message, "download", transient=transient) from error
