import os
import shutil

import numpy as np
import pytest

import compiler
from compiler.hardware import processors
from compiler.plan import Kernel
from compiler.toolchains import cache, sources
from compiler.toolchains.build import build
from compiler.toolchains.c import CCompiler
from compiler.toolchains.toolchain import CodeObject, Resources, Toolchain
from tests.compiler.runtime.plans import Writer
from tests.environment import need


class Recorder(Toolchain):
    description, flags = "recorder 1", ()
    architecture = processors.LEVELS["avx2"].architecture

    def __init__(self):
        self.batches = []

    def build(self, kernels):
        self.batches.append([kernel.name for kernel in kernels])
        resources = {kernel.name: Resources(8, 0, 16) for kernel in kernels}
        return CodeObject(self.source(kernels).encode(), resources)


def kernels(count):
    return [Kernel(f"k{at}", "map", f'#include "a/outer.h"\n{at}') for at in range(count)]


@pytest.mark.parametrize(("count", "cores", "sizes"), [(20, 4, [5] * 4), (2, 4, [2]), (0, 4, [])])
def test_kernels_are_built_in_one_batch_per_core(count, cores, sizes, empty_cache):
    toolchain = Recorder()
    build(toolchain, kernels(count), cores, use_cache=False)
    assert [len(batch) for batch in toolchain.batches] == sizes
    assert len({name for batch in toolchain.batches for name in batch}) == count
    assert not empty_cache.exists()


def test_batches_take_about_equally_long():
    efforts = {"a": 1, "b": 11, "c": 1, "d": 5, "e": 1, "f": 7, "g": 4, "h": 3}
    listed = [Kernel(name, "conv", "", effort=effort) for name, effort in efforts.items()]
    toolchain = Recorder()
    build(toolchain, listed, 3, use_cache=False)
    assert [sum(efforts[name] for name in batch) for batch in toolchain.batches] == [11] * 3


def test_the_cache_hits_until_a_cause_of_the_code_changes(empty_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "KERNELS", tmp_path)
    (tmp_path / "a").mkdir()
    (tmp_path / "a/outer.h").write_text('#include "inner.h"\n#include "a/outer.h"')
    toolchain, listed = Recorder(), kernels(1)
    changes = [
        lambda: (tmp_path / "a/inner.h").write_text("one"),
        lambda: (tmp_path / "a/inner.h").write_text("two"),
        lambda: setattr(toolchain, "flags", ("-O3",)),
        lambda: setattr(toolchain, "description", "recorder 2"),
        lambda: setattr(toolchain, "architecture", processors.LEVELS["avx512"].architecture),
        lambda: listed.append(kernels(2)[1]),
    ]
    for builds, change in enumerate(changes, 1):
        change()
        built = build(toolchain, listed, 1, use_cache=True)
        assert build(toolchain, listed[::-1], 8, use_cache=True) == built
        assert len(toolchain.batches) == builds


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:10], lambda b: b[:70] + b"?" + b[71:]]
)
def test_a_damaged_entry_is_built_again(empty_cache, damage):
    toolchain = Recorder()
    built = build(toolchain, kernels(1), 1, use_cache=True)
    (entry,) = empty_cache.glob("*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert build(toolchain, kernels(1), 1, use_cache=True) == built
    assert len(toolchain.batches) == 2


def test_a_cache_that_cannot_be_written_is_done_without(empty_cache):
    empty_cache.parent.write_text("a file where the folder should be")
    assert len(build(Recorder(), kernels(1), 1, use_cache=True)) == 1


def test_a_full_cache_drops_what_went_unused_the_longest(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 16 * 2500)
    code = [CodeObject(bytes(1000), {})]
    for age, key in enumerate(("a1", "a2")):
        cache.store(key, code)
        os.utime(empty_cache / "a" / key, (age, age))
    cache.fetch("a1")
    cache.store("a3", code)
    assert sorted(path.name for path in empty_cache.glob("*/*")) == ["a1", "a3"]


def test_a_failed_build_quotes_the_compiler():
    with pytest.raises(compiler.Error, match=r"error.*nonsense") as caught:
        CCompiler(processors.available_levels()[0]).build([Kernel("k", "map", "nonsense k;")])
    assert caught.value.category == "toolchain"


@pytest.mark.parametrize("name", ["gcc", "clang"])
def test_both_compilers_build_the_pool_and_kernels(name, monkeypatch):
    need(shutil.which(name), name)
    monkeypatch.setenv("CC", name)
    program = Writer("cpu:baseline").doubling(3, 2)
    assert name in program.target.toolchain
    assert program.run({"x0": np.ones(3, np.float32)})[0].tolist() == [4, 4, 4]
