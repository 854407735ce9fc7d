"""A loopback stand-in for the Hugging Face hub, which serves folders as repositories.

By hand, `python -m tests.hub FOLDER [PORT]` serves FOLDER as the zoo and prints its HF_ENDPOINT.
"""

import hashlib
import json
import re
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from model_zoo import ZOO_REPO

COMMIT = "5" * 40
LFS_SUFFIXES = (".onnx", ".gz", ".bin", ".data", ".onnx_data")


@dataclass
class Fault:
    """What to do, `times` times, in place of answering a request whose path contains `path`."""

    path: str
    status: int | None = None
    headers: dict = field(default_factory=dict)
    cut_after: int | None = None
    corrupt: bool = False
    times: int = 1
    method: str = "GET"


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    range: str | None


class Hub(ThreadingHTTPServer):
    """`repos` maps a name to a folder or, for a listing with no files, to (path, size, sha256)s."""

    def __init__(self, repos, page_size=1000, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.repos = repos
        self.page_size = page_size
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.link_host = self.url
        self.faults = []
        self.requests = []
        self.honours_ranges = True

    def downloads(self, name):
        return [r for r in self.requests if r.method == "GET" and r.path.endswith(name)]

    def listing(self, repo):
        home = self.repos[repo]
        if not isinstance(home, Path):
            return home
        files = sorted(path for path in home.rglob("*") if path.is_file())
        return [(str(f.relative_to(home)), f.stat().st_size, sha256(f.read_bytes())) for f in files]

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path = unquote(url.path)
        self.server.requests.append(Request(self.command, path, self.headers["Range"]))
        fault = self.fault_for(unquote(self.path))
        tree = re.fullmatch(r"/api/models/(.+)/tree/[^/]+", path)
        file = re.fullmatch(r"/(.+?)/resolve/[^/]+/(.+)", path)
        if fault.status:
            self.answer(fault.status, b"", fault.headers)
        elif tree and tree[1] in self.server.repos:
            self.send_page(tree[1], int(parse_qs(url.query).get("cursor", ["0"])[0]))
        elif file and isinstance(home := self.server.repos.get(file[1]), Path):
            self.send_file(home, file[2], fault)
        else:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def fault_for(self, path):
        for fault in self.server.faults:
            if self.command == fault.method and fault.times and fault.path in path:
                fault.times -= 1
                return fault
        return Fault(path)

    def send_page(self, repo, start):
        files = self.server.listing(repo)
        end = start + self.server.page_size
        page = [
            {"type": "file", "path": path, "size": size, "oid": digest[:40]}
            | (
                {"lfs": {"oid": digest, "size": size, "pointerSize": 133}}
                if path.endswith(LFS_SUFFIXES)
                else {}
            )
            for path, size, digest in files[start:end]
        ]
        link = f'<{self.server.link_host}/api/models/{repo}/tree/main?cursor={end}>; rel="next"'
        self.answer(200, json.dumps(page).encode(), {"Link": link} if end < len(files) else {})

    def send_file(self, home, name, fault):
        if ".." in name or name.startswith("/") or not (home / name).is_file():
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        content = (home / name).read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{sha256(content)}"'}
        if fault.corrupt:
            content = content[:-1] + bytes([content[-1] ^ 1])
        wanted = re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        if not (wanted and self.server.honours_ranges):
            return self.answer(200, content, headers, fault.cut_after)
        start = int(wanted[1])
        headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        return self.answer(206, content[start:], headers, fault.cut_after)

    def answer(self, status, body, headers, cut_after=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut_after])

    def log_message(self, format, *args):
        pass


@contextmanager
def serve_hub(repos, page_size=1000):
    with Hub(repos, page_size) as hub:
        thread = threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()


if __name__ == "__main__":
    if len(sys.argv) not in {2, 3} or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    port = int(sys.argv[2]) if len(sys.argv) == 3 else 0
    with Hub({ZOO_REPO: Path(sys.argv[1])}, port=port) as server, suppress(KeyboardInterrupt):
        print(f"export HF_ENDPOINT={server.url}", flush=True)
        server.serve_forever()
