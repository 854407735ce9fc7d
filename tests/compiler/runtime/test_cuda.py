import ctypes
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import compiler
from compiler.hardware.architectures import GPUS
from compiler.plan import Kernel
from compiler.toolchains import nvrtc, nvrtc_call
from compiler.toolchains.nvrtc import Nvrtc
from tests.compiler.runtime.plans import Writer
from tests.environment import ROOT, need

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def bindings(empty_cache):
    need(importlib.util.find_spec("cuda"), "the `cuda` extra")


def test_the_driver_works_through_the_real_bindings_and_releases_everything(tmp_path):
    library = tmp_path / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, HERE / "libcuda.c", "-o", library], check=True)
    done = subprocess.run(
        [sys.executable, "-m", "tests.compiler.runtime.cuda_session", tmp_path],
        cwd=ROOT,
        env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.stdout, done.stderr, done.returncode) == ("finished\n", "", 0)


def test_a_card_that_is_not_there_compiles_but_does_not_run():
    program = Writer("cuda:sm_90").doubling(8, 1, shared_bytes=1024)
    (kernel,) = program.kernels
    assert kernel.registers > 0
    assert (kernel.spills, kernel.shared_bytes) == (0, 1024)
    assert not program.target.runnable
    with pytest.raises(compiler.Error, match="cuda:sm_90 only compiles") as caught:
        program.run({"x0": np.zeros(8, np.float32)})
    assert (caught.value.stage, caught.value.category) == ("run", "device")


def test_spills_are_reported_for_the_kernel_that_has_them():
    greedy = """extern "C" __global__ __launch_bounds__(1024) void greedy(volatile float* x) {
      float kept[100];
      _Pragma("unroll") for (int i = 0; i < 100; i++) kept[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 100; i++) x[i] = kept[99 - i];
    }"""
    modest = """extern "C" __global__ void modest(float* x) {
      __shared__ float row[32];
      row[threadIdx.x] = x[0];
      __syncthreads();
      x[1] = row[3];
    }"""
    kernels = [Kernel("greedy", "map", greedy), Kernel("modest", "map", modest)]
    used = Nvrtc(GPUS["sm_90"]).build(kernels).kernels
    assert used["greedy"].registers <= 64
    assert used["greedy"].spills > 30
    assert (used["modest"].spills, used["modest"].shared_bytes) == (0, 128)


def test_a_build_beside_two_others_gets_a_process_and_the_same_result(monkeypatch):
    source = 'extern "C" __global__ void k(float* x) { *x *= 3; }'
    kernels, toolchain = [Kernel("k", "map", source)], Nvrtc(GPUS["sm_90"])
    alone = toolchain.build(kernels)
    monkeypatch.delattr(nvrtc_call.Library, "compile_source")
    with nvrtc._IN_THIS_PROCESS, nvrtc._IN_THIS_PROCESS:
        assert toolchain.build(kernels) == alone


def test_nvrtc_finds_the_builtins_that_lie_beside_it(tmp_path):
    sources = {
        "libnvrtc-builtins.so.1.2": "int present;",
        "libnvrtc.so": """void nvrtcGetErrorString(void) {}
          int nvrtcVersion(int* major, int* minor) { *major = 1, *minor = 2; return 0; }""",
    }
    for name, source in sources.items():
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", tmp_path / name]
        subprocess.run(["cc", *flags, "-xc", "-"], input=source, text=True, check=True)
    assert nvrtc_call.Library(str(tmp_path / "libnvrtc.so")).version() == (1, 2)
    assert hasattr(ctypes.CDLL("libnvrtc-builtins.so.1.2"), "present")


def test_no_header_comes_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "arch").mkdir()
    (tmp_path / "arch/types.h").write_text("#error the wrong header")
    monkeypatch.chdir(tmp_path)
    source = '#include "arch/types.h"\nextern "C" __global__ void k() {}'
    assert list(Nvrtc(GPUS["sm_90"]).build([Kernel("k", "map", source)]).kernels) == ["k"]


def test_hopper_is_built_with_its_warpgroup_instructions():
    source = 'extern "C" __global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }'
    assert Nvrtc(GPUS["sm_90"]).build([Kernel("k", "map", source)]).image.startswith(b"\x7fELF")
    with pytest.raises(compiler.Error, match="wgmma") as caught:
        Nvrtc(GPUS["sm_80"]).build([Kernel("k", "map", source)])
    assert caught.value.category == "toolchain"
