"""The HIP driver, through the real hip-python, and the hipRTC toolchain."""

import dataclasses
import inspect
import os
import shutil
import subprocess
import sys

import pytest

from compiler.errors import Category, Error
from compiler.hardware.architectures import GPUS, Vendor
from compiler.toolchains import hiprtc
from compiler.toolchains.hiprtc import Hiprtc, find_hiprtc, version_of
from compiler.toolchains.hsaco import Argument, read_kernels
from tests.compiler.gpus import hip_session, standin
from tests.compiler.gpus.kernels import kernels_of
from tests.compiler.gpus.machine_code import disassemble
from tests.compiler.gpus.test_headers import unit
from tests.compiler.gpus.toolchains import real_toolchain
from tests.marks import quick_then_slow

SESSIONS = [
    name
    for name, function in inspect.getmembers(hip_session, inspect.isfunction)
    if function.__module__ == hip_session.__name__ and not name.startswith("_")
]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return os.environ | standin.install(tmp_path_factory.mktemp("rocm"))


def test_each_check_passes_on_the_standin(environment):
    assert SESSIONS
    command = [sys.executable, "-m", hip_session.__name__, *SESSIONS]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def run_python(code, environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("variables", quick_then_slow([{}, {"GPU_ENABLE_WGP_MODE": "0"}], 1))
def test_an_rdna_card_is_described_in_compute_units(environment, variables):
    code = (
        "from compiler.runtime.hip import *; print(find_card().multiprocessors, find_card().name)"
    )
    printed = run_python(code, environment | variables | {"STANDIN_CARDS": "gfx1201"})
    assert printed == "8 Stand-in gfx1201 (simulated) (gfx1201, 8 CUs)"


@pytest.mark.parametrize(
    ("order", "file"),
    quick_then_slow(
        [
            ("import torch; find_card()", "torch/lib/libamdhip64.so"),
            ("find_card(); import torch", "torch/lib/libamdhip64.so"),
            ("import torch; find_card()", "torch/libamdhip64.so.7"),
        ],
        1,
    ),
)
def test_a_process_gets_only_the_hip_runtime_that_pytorch_brings(
    environment, tmp_path, order, file
):
    """This `torch` does what the ROCm wheel does: it loads a runtime from its own folder.

    ROCm is installed from pip as well, which hip-python would prefer.
    """
    installed = f"{environment['ROCM_PATH']}/lib/libamdhip64.so"
    (tmp_path / "rocm_sdk.py").write_text(f"def find_libraries(name): return [{installed!r}]")
    (tmp_path / "torch/lib").mkdir(parents=True)
    bundled = str(shutil.copy(installed, tmp_path / file))
    (tmp_path / "torch/__init__.py").write_text(f"import ctypes; ctypes.CDLL({bundled!r})")
    code = f"""import os; from compiler.runtime.hip import find_card; {order}
mapped = {{line.split()[-1] for line in open("/proc/self/maps")}}
print(*(path for path in mapped if "libamdhip64" in path or "libstandin" in path))
print(os.environ["ROCM_PATH"])"""
    path = {"PYTHONPATH": f"{tmp_path}:{environment['PYTHONPATH']}"}
    assert run_python(code, environment | path).split() == [bundled, environment["ROCM_PATH"]]


def test_builds_of_hiprtc_from_pip_have_different_versions(tmp_path):
    versions = []
    for library, compiler in ((b"a", b"1"), (b"a", b"1"), (b"b", b"1"), (b"b", b"22")):
        (tmp_path / "libhiprtc.so.7").write_bytes(library)
        (tmp_path / "libamd_comgr.so.3").write_bytes(compiler)
        versions.append(version_of(tmp_path / "libhiprtc.so.7"))
    assert versions[0] == versions[1] and len(set(versions)) == 3
    assert versions[0].startswith("7 (build ")
    assert version_of(tmp_path / "libhiprtc.so.6.3.42134") == "6.3.42134"


def build(architecture, source):
    return real_toolchain(architecture).build(kernels_of(architecture, source, ["f"]))


def test_an_architecture_that_hiprtc_does_not_know_is_refused_before_it_ends_the_process():
    real_toolchain("gfx942")
    with pytest.raises(Error, match=r"hipRTC .* does not know gfx9999: .* newer ROCm") as raised:
        Hiprtc(dataclasses.replace(GPUS["gfx942"], name="gfx9999"))
    assert raised.value.category is Category.TOOLCHAIN


def test_a_failed_build_quotes_the_first_complaint():
    with pytest.raises(Error, match=r"hipRTC .* failed: .*undeclared identifier 'absent'"):
        build("gfx942", "KERNEL(64) f(float* x) { *x = absent; }")


def test_a_build_beside_another_gets_a_process_and_the_same_result():
    source = "KERNEL(64) f(float* x) { *x = expf(*x); }"
    alone = build("gfx942", source)
    with hiprtc._IN_THIS_PROCESS:
        beside = build("gfx942", source)
        with pytest.raises(Error, match="undeclared identifier 'absent'"):
            build("gfx942", "KERNEL(64) f(float* x) { *x = absent; }")
    assert beside.kernels == alone.kernels
    assert disassemble("gfx942", beside.image) == disassemble("gfx942", alone.image)


def test_metadata_has_the_arguments_and_the_bounds():
    (kernel,) = read_kernels(
        build("gfx1100", "KERNEL(96) f(int* x, i64 n) { x[n] = block_count(); }").image
    )
    assert (kernel.name, kernel.warp_size, kernel.max_threads, kernel.spills) == ("f", 32, 96, 0)
    assert kernel.arguments == (Argument(0, 8, True), Argument(8, 8, False))


def test_spills_and_static_lds_are_reported():
    code = build(
        "gfx1100",
        """KERNEL(64) f(volatile float* x) {
          __attribute__((shared)) volatile float tile[100];
          float held[300];
          UNROLL for (int i = 0; i < 300; i++) held[i] = x[i];
          tile[thread_index()] = 1;
          UNROLL for (int i = 0; i < 300; i++) x[i] = held[299 - i];
        }""",
    )
    used = code.kernels["f"]
    assert (used.registers, used.shared_bytes) == (256, 400)
    assert used.spills >= 300 - 256


@pytest.mark.slow
@pytest.mark.parametrize("architecture", GPUS)
def test_every_listed_card_builds_or_is_refused_by_name(architecture):
    card = GPUS[architecture]
    real_toolchain("gfx942" if card.vendor is Vendor.AMD else "sm_80")
    if card.vendor is Vendor.AMD and architecture not in find_hiprtc().architectures:
        with pytest.raises(Error, match=f"does not know {architecture}"):
            Hiprtc(card)
    else:
        source, names = unit(architecture)
        code = real_toolchain(architecture).build(kernels_of(architecture, source, names))
        assert set(code.kernels) == set(names)
