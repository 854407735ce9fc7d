"""An NVIDIA driver that cannot load what our NVRTC builds. The card is a mock; NVRTC is real."""

import pytest

import compiler
from compiler.runtime import cuda
from compiler.runtime.driver import Card
from farm.doctor import checks
from farm.doctor.findings import State
from farm.engines import load_engine
from farm.engines.interface import Refusal
from tests.compiler.gpus.toolchains import real_toolchain


@pytest.fixture
def install_driver(monkeypatch):
    """Installs a driver for NVRTC's major version of CUDA, plus an offset."""
    major = int(real_toolchain("sm_90").description.split()[1].split(".")[0])

    def install(offset):
        card = Card("Mock H100", "sm_90", 132, f"CUDA {major + offset}.0")
        monkeypatch.setattr(cuda, "find_card", lambda: card)

    return install


@pytest.mark.parametrize("target", ["cuda", "auto"])
def test_a_driver_of_an_older_major_version_is_refused_before_any_job(install_driver, target):
    install_driver(-1)
    with pytest.raises(Refusal, match=r"supports only CUDA \d+\.0, which is too old for NVRTC"):
        load_engine("compiler").describe(target)
    state, detail = checks._gpu("cuda")
    assert (state, "install a driver for CUDA" in detail) == (State.PROBLEM, True)
    assert not compiler.describe_target("cuda:sm_90").runnable  # Compiling needs no driver.


@pytest.mark.parametrize("offset", [0, 1])
def test_a_driver_of_the_same_or_a_later_major_version_is_used(install_driver, offset):
    install_driver(offset)
    assert checks._gpu("cuda")[0] is State.OK
