import pytest

import compiler
from compiler import targets
from compiler.hardware import processors
from compiler.runtime import cuda
from compiler.runtime.driver import Card


@pytest.mark.parametrize(
    "name", ["", "gpu", "CPU", "cpu:", "ref:x", "sim", "hip:sm_90", "cuda:gfx942", "hip:gfx1"]
)
def test_a_wrong_target_is_one_clear_line(name):
    with pytest.raises(ValueError, match=f"^unknown target {name!r}: [^\n]*$"):
        compiler.check_target(name)


def test_the_cpu_can_be_restricted_by_name_or_by_the_environment(monkeypatch):
    lowest = processors.available_levels()[-1].name
    assert compiler.describe_target("cpu:baseline").arch == lowest
    monkeypatch.setenv("FARM_CPU", "baseline")
    assert compiler.describe_target("cpu").arch == lowest


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    absent = next(name for name, level in processors.LEVELS.items() if not level.is_available)
    with pytest.raises(compiler.Error, match=f"this processor has no '{absent}'"):
        compiler.describe_target(f"cpu:{absent}")


def test_auto_falls_back_from_a_gpu_to_the_cpu_to_ref(monkeypatch):
    def no_card():
        raise compiler.Error(compiler.Category.DEVICE, "none")

    monkeypatch.setattr(targets, "_card_finder", lambda family: no_card)
    assert compiler.describe_target("auto").name == "cpu"
    monkeypatch.setenv("CC", "no-such-compiler")
    assert compiler.describe_target("auto").name == "ref"
    with pytest.raises(compiler.Error, match="CC names 'no-such-compiler'") as caught:
        compiler.describe_target("cpu")
    assert caught.value.category == "toolchain"


def test_an_unlisted_nvidia_card_is_taken_for_the_one_before_it(monkeypatch):
    monkeypatch.setattr(cuda, "find_card", lambda: Card("GB10", "sm_121", 48, "CUDA 13.0"))
    found = targets.resolve("cuda").architecture
    assert (found.name, found.multiprocessors, found.shared_bytes) == ("sm_121", 48, 99 << 10)
    monkeypatch.setattr(cuda, "find_card", lambda: Card("T4", "sm_75", 40, "CUDA 13.0"))
    with pytest.raises(compiler.Error, match="the T4 is sm_75; supported are sm_80"):
        targets.resolve("cuda")
