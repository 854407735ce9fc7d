"""One check for each thing that a sweep depends on."""

import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

import psutil

import compiler
import model_zoo
from farm.config import Config
from farm.doctor.cases import elementwise
from farm.doctor.findings import Finding, State, examine
from farm.errors import FarmError
from farm.jobs import machine
from farm.provenance import package_version
from farm.store import Store
from farm.store.database import Missing
from model_zoo.refs import Repository

_SECONDS = 60.0
_HUB_SECONDS = 5.0
_AMD, _NVIDIA = "AMD GPU", "NVIDIA GPU"
_PCI_VENDORS = {"hip": "0x1002", "cuda": "0x10de"}
_PCI_GPU_CLASSES = ("0x03", "0x12")  # Display controllers and processing accelerators.

Outcome = tuple[State, str]


def findings(config: Config, db: str, zoo: model_zoo.Settings) -> Iterator[Finding]:
    yield Finding("Machine", State.OK, _machine())
    gpus = []
    for subject, check in (
        ("C compiler", partial(_toolchain, "cpu", State.PROBLEM)),
        ("Simulator", partial(_toolchain, "sim:gfx942", State.ABSENT)),
        ("ROCm", partial(_toolchain, "hip:gfx90a", State.ABSENT)),
        (_AMD, partial(_gpu, "hip")),
        ("CUDA", partial(_toolchain, "cuda:sm_80", State.ABSENT)),
        (_NVIDIA, partial(_gpu, "cuda")),
    ):
        found = examine(subject, check, _SECONDS)
        if subject in (_AMD, _NVIDIA) and found.state is State.OK:
            gpus.append(subject)
        yield found
    for subject, check in (
        ("Ray", partial(_ray, config.address, gpus)),
        ("Database", partial(_database, db)),
        ("Cache", partial(_cache, zoo)),
        ("Hub", partial(_hub, zoo)),
    ):
        yield examine(subject, check, _SECONDS)


def _machine() -> str:
    memory = model_zoo.format_size(psutil.virtual_memory().total)
    return (
        f"farm {package_version()}, Python {platform.python_version()}, {platform.system()} "
        f"{platform.machine()}, {len(machine.usable_cores())} cores, {memory}"
    )


def _toolchain(target: str, if_missing: State) -> Outcome:
    try:
        description = compiler.describe_target(target).toolchain
    except compiler.Error as error:
        return if_missing, str(error)
    try:
        compiler.compile(elementwise().model, target, options=compiler.Options(cache=False))
    except compiler.Error as error:
        return State.PROBLEM, str(error)
    return State.OK, description


def _gpu(target: str) -> Outcome:
    try:
        found = compiler.describe_target(target)
    except compiler.Error as error:
        if error.category is compiler.Category.TOOLCHAIN:
            return State.PROBLEM, f"there is one, but {error}"
        if has_card_on_bus(_PCI_VENDORS[target]):
            return State.PROBLEM, f"there is one on the PCI bus, but {error}"
        return State.ABSENT, str(error)
    card = found.hardware if found.arch in found.hardware else f"{found.hardware} ({found.arch})"
    return State.OK, f"{card}, {found.driver}"


def has_card_on_bus(vendor: str, devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    for device in devices.glob("*"):
        with suppress(OSError):
            is_gpu = (device / "class").read_text().startswith(_PCI_GPU_CLASSES)
            if is_gpu and (device / "vendor").read_text().strip() == vendor:
                return True
    return False


def _ray(address: str | None, gpus_found: list[str]) -> Outcome:
    from farm.cluster import quiet

    with quiet.joined(address, []) if address else quiet.embedded():
        cores, gpus = quiet.cluster_size()
    where = f"the cluster at {address}" if address else "this machine"
    detail = f"Ray {version('ray')} sees {cores} cores and {gpus} GPUs on {where}"
    if gpus_found and not gpus and not address:
        return State.PROBLEM, (
            f"{detail}, so a sweep uses only the first {gpus_found[0]}: check access to "
            "/dev/dri/renderD* or to NVML, or count them by hand with `farm node start --gpus N`"
        )
    return State.OK, detail


def _database(location: str) -> Outcome:
    try:
        with Store.open(location, create=False) as store:
            return State.OK, f"{store.name} has {len(store.runs())} runs"
    except Missing as error:
        return State.ABSENT, str(error)
    except FarmError as error:
        return State.PROBLEM, str(error)


def _cache(zoo: model_zoo.Settings) -> Outcome:
    folder = zoo.cache_folder
    try:
        model_zoo.Cache(zoo).check_writable()
    except model_zoo.FetchError as error:
        return State.PROBLEM, f"{error}; set FARM_CACHE"
    free = shutil.disk_usage(folder).free
    return State.OK if free else State.PROBLEM, f"{folder}, {model_zoo.format_size(free)} free"


def _hub(zoo: model_zoo.Settings) -> Outcome:
    if zoo.mirror is not None:
        if zoo.mirror.is_dir() and os.access(zoo.mirror, os.R_OK):
            return State.OK, f"not needed: the zoo is mirrored in {zoo.mirror}"
        return State.PROBLEM, f"the zoo mirror {zoo.mirror} is not a folder that can be read"
    if zoo.offline:
        return State.ABSENT, "offline: only `starter`, local files and the cache can be swept"

    from model_zoo import catalog, hub

    host = urlsplit(catalog.endpoint()).netloc.rpartition("@")[2]
    try:
        hub.ping(Repository(catalog.endpoint(), model_zoo.ZOO_REPO), _HUB_SECONDS)
    except model_zoo.FetchError as error:
        return State.PROBLEM, f"{error}: set HF_ENDPOINT or FARM_ZOO_MIRROR, or sweep `starter`"
    return State.OK, f"{host} lists {model_zoo.ZOO_REPO}"
