"""The only place that starts or joins Ray.

Left to its defaults Ray contacts cloud metadata addresses, a public DNS address and a usage server,
even with usage statistics off. `_disable_api_server` and `_NO_TPU` prevent the first, and the
variables that `environment` sets prevent the other two.
"""

import ipaddress
import logging
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.exceptions import AuthenticationError
from ray.job_config import JobConfig

from farm.cluster.gpus import choose as choose_gpus
from farm.cluster.scaling import FIXED_SIZE_LABEL
from farm.errors import FarmError, UsageError

DEFAULT_PORT = 6379
LOOPBACK = "127.0.0.1"

_NO_TPU = {"TPU": 0}  # Without a count of TPUs, Ray asks Google's metadata server for one.
_OBJECT_STORE_BYTES = 100 << 20  # Only jobs and results pass through Ray, never models.
_LONGEST_TEMP_DIR = 42  # A socket's path must fit 107 bytes.
_TOKEN_HELP = (
    "every node and driver needs the cluster's token in RAY_AUTH_TOKEN or ~/.ray/auth_token; "
    "`ray get-auth-token --generate` makes one"
)


@contextmanager
def embedded(*, at_least_one_gpu: bool = False) -> Iterator[None]:
    """Starts a private Ray on loopback, which ends with this process even if that is killed."""
    _disable_api_server()
    _disable_monitors()
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with temp_dir() as folder:
        try:
            gpus = max(_gpu_count(), int(at_least_one_gpu))
            with _start_errors():
                _init(
                    search_path=list(map(os.path.abspath, sys.path)),
                    address="local",
                    include_dashboard=False,
                    num_gpus=gpus,
                    resources=dict(_NO_TPU),
                    object_store_memory=_OBJECT_STORE_BYTES,
                    _temp_dir=folder,
                )
            with _killed_with_this_process(folder):
                yield
        finally:
            ray.shutdown()


@contextmanager
def joined(address: str, modules: Sequence[Path]) -> Iterator[None]:
    """Connects this process to a running cluster as a driver, and ships `modules` to workers."""
    _disable_api_server()
    address = _reachable(address)
    try:
        with _connection_errors(address):
            _init(address=address, runtime_env={"py_modules": list(map(str, modules))})
        yield
    finally:
        ray.shutdown()


@contextmanager
def node(
    *, join: str | None, host: str | None, port: int, cores: int | None, gpus: int | None
) -> Iterator[Node]:
    """Starts a node that ends with this process: the head, unless there is a cluster to `join`."""
    _disable_api_server()
    if join is not None:
        join = _reachable(join)
    host = _own_address(host, join)
    if join is None:
        _check_free(host, port)
    found = _gpu_count()
    with temp_dir() as folder:
        parameters = RayParams(
            node_ip_address=host,
            gcs_address=join,
            gcs_server_port=port if join is None else None,
            num_cpus=cores,
            num_gpus=found if gpus is None else gpus,
            resources=dict(_NO_TPU),
            object_store_memory=_OBJECT_STORE_BYTES,
            labels={FIXED_SIZE_LABEL: "true"} if join is None else {},
            temp_dir=folder,
            include_dashboard=False,
            include_log_monitor=False,  # type: ignore[arg-type]
            no_monitor=True,
            dashboard_agent_listen_port=0,
        )
        with _connection_errors(join or f"{host}:{port}"):
            ensure_token_if_auth_enabled(create_token_if_missing=False)
            started = Node(parameters, head=join is None, shutdown_at_exit=False)
        try:
            with _killed_with_this_process(folder):
                yield started
        finally:
            started.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)


def cluster_size() -> tuple[int, int]:
    """The cores and the GPUs of the Ray that this process has started or joined."""
    resources = ray.cluster_resources()
    return int(resources.get("CPU", 0)), int(resources.get("GPU", 0))


@contextmanager
def _killed_with_this_process(folder: str) -> Iterator[None]:
    """Ends Ray's processes at once if this one is killed. Its agents would linger for a minute."""
    pids = [str(process.pid) for process in psutil.Process().children(recursive=True)]
    script = 'read _; kill -KILL "$@"; rm -rf -- "$0"'
    with subprocess.Popen(
        ["/bin/sh", "-c", script, folder, *pids],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _disable_api_server() -> None:
    """The API server holds the metadata probe, and the farm has no use for the rest of it."""
    if not hasattr(Node, "start_api_server"):
        raise FarmError(f"cannot start Ray {ray.__version__} quietly: install a supported release")
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def _disable_monitors() -> None:
    """One serves an autoscaler and the other forwards logs. `ray.init` has no switch for them."""
    Node.start_monitor = Node.start_log_monitor = lambda *_: None  # type: ignore[method-assign]


class _WithoutCurrentFolder(JobConfig):
    """Ray puts the driver's current folder first on every worker's module path, unless told this.

    An `onnx/` there would hide the library, and a node's stale checkout the code that is shipped.
    """

    def _runtime_env_has_working_dir(self) -> bool:
        return True


def _init(search_path: Sequence[str] = (), **settings: Any) -> None:
    # A worker puts each of these, in turn, at the front of its path.
    job = _WithoutCurrentFolder(_py_driver_sys_path=list(reversed(search_path)))
    ray.init(job_config=job, log_to_driver=False, logging_level=logging.CRITICAL, **settings)


def _gpu_count() -> int:
    return len(choose_gpus(NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()))


@contextmanager
def _start_errors() -> Iterator[None]:
    """Ray reports a start that timed out as a bare `Exception`, so nothing narrower will do."""
    try:
        yield
    except Exception as error:
        raise FarmError(f"Ray did not start on this machine: {error}") from None


@contextmanager
def _connection_errors(address: str) -> Iterator[None]:
    try:
        yield
    except AuthenticationError:
        raise UsageError(f"no valid token for the cluster at {address}: {_TOKEN_HELP}") from None
    except ConnectionError:
        raise FarmError(
            f"cannot join the cluster at {address}: a driver must run on one of its nodes "
            "(`farm node start --cores 0` makes one that takes no jobs)"
        ) from None
    except Exception as error:  # As in `_start_errors`.
        raise FarmError(f"cannot use the cluster at {address}: {error}") from None


def _reachable(address: str) -> str:
    """The address as IP:PORT, checked here because Ray retries a dead address for minutes."""
    if address == "auto":
        return address
    match = re.fullmatch(r"([\w.-]+)(?::(\d{1,5}))?", address)
    if not match or int(match[2] or 0) > 65535:
        raise UsageError(f"the cluster's address {address!r} is not HOST:PORT of its head node")
    host, port = match[1], int(match[2] or DEFAULT_PORT)
    try:
        host = socket.gethostbyname(host)
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise UsageError(f"no cluster answers at {address}: {error.strerror or error}") from None
    return f"{host}:{port}"


def _own_address(host: str | None, join: str | None) -> str:
    """By default, loopback for a head, and for another node the address that faces the head."""
    if host is None and join in (None, "auto"):
        return LOOPBACK
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            if host is not None:
                probe.bind((host, 0))
            elif join is not None:
                probe.connect((join.rpartition(":")[0], DEFAULT_PORT))  # Routes; sends nothing.
            address: str = probe.getsockname()[0]
    except OSError as error:
        raise UsageError(f"{host} is not an address of this machine: {error.strerror}") from None
    if ipaddress.ip_address(address).is_unspecified:
        raise UsageError("--host must be the one address by which other nodes reach this machine")
    return address


def _check_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise UsageError(
            f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}"
        ) from None


@contextmanager
def temp_dir() -> Iterator[str]:
    """A folder for Ray's sockets, logs or shipped code. Removes those left by killed processes."""
    parent = Path(tempfile.gettempdir())
    prefix = f"farm-ray-{os.getpid()}-"
    if len(os.fsencode(parent / prefix)) + 8 > _LONGEST_TEMP_DIR:
        parent = Path("/tmp")
    for old in parent.glob("farm-ray-*-*"):
        if _abandoned(old):
            shutil.rmtree(old, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as made:
        yield made


def _abandoned(folder: Path) -> bool:
    owner = folder.name.split("-")[2]
    return owner.isdigit() and not psutil.pid_exists(int(owner))
