"""Each architecture's header, run on the simulator and built by the card's real compiler."""

import math
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from compiler.hardware.architectures import GPUS, MmaKind, Vendor
from tests.compiler.gpus.kernels import AMD, kernels_of, simulate
from tests.compiler.gpus.machine_code import disassemble, uses_matrix_cores
from tests.compiler.gpus.matrix import has_matrix_cores
from tests.compiler.gpus.toolchains import real_toolchain

ARCHITECTURES = (*AMD, "sm_80", "sm_90")
GROUP_WIDTHS = (32, 64, 96, 128, 192, 256)
SOURCE = Path(__file__).with_name("header_kernels.h").read_text()


def unit(architecture):
    card = GPUS[architecture]
    has_warpgroups = any(each.kind is MmaKind.WARPGROUP for each in card.matrix_instructions)
    names, macros = ["exchange", "count", "convert", "functions"], ""
    for macro, present, kernels in (
        ("HALF_CORES", card.matrix_cores, ["half"]),
        ("TRANSPOSING_LOADS", card.vendor is Vendor.NVIDIA, ["transposed"]),
        ("FLOAT_CORES", has_matrix_cores(card, "float32"), ["float"]),
        ("GROUP_CORES", has_warpgroups, ["early", *(f"n{n}" for n in GROUP_WIDTHS)]),
    ):
        macros += f"#define {macro} {present:d}\n"
        names += [f"{each}_product" for each in kernels if present]
    return macros + SOURCE, names


@cache
def module(architecture):
    return simulate(architecture, *unit(architecture))


def product(architecture, a, b):
    c = np.full((16, 16), np.nan, np.float32)
    name = "half_product" if a.dtype == np.float16 else "float_product"
    threads = GPUS[architecture].warp_size
    module(architecture).run(name, a, b, c, threads=threads, shared_bytes=2 * a.nbytes)
    return c


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [(each, np.float16) for each in ARCHITECTURES if GPUS[each].matrix_cores]
    + [(each, np.float32) for each in ARCHITECTURES if has_matrix_cores(GPUS[each], "float32")],
)
def test_matrix_cores_multiply(architecture, dtype):
    a, b = np.random.default_rng(0).integers(-9, 10, (2, 16, 32)).astype(dtype)
    expected = a.astype(np.float32) @ b.T.astype(np.float32)
    expected[:, 15] = 0  # The kernel marks the copies of b's last row as not valid.
    np.testing.assert_array_equal(product(architecture, a, b), expected)


@pytest.mark.parametrize(
    "architecture", [a for a in ARCHITECTURES if GPUS[a].vendor is Vendor.NVIDIA]
)
def test_the_right_operand_may_be_stored_transposed(architecture):
    a, b = np.random.default_rng(0).integers(-9, 10, (2, 16, 16)).astype(np.float16)
    c, warp = np.empty((16, 16), np.float32), GPUS[architecture].warp_size
    module(architecture).run("transposed_product", a, b, c, threads=warp, shared_bytes=1024)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b)


@pytest.mark.parametrize(
    ("name", "n", "depth"), [*((f"n{n}", n, 64) for n in GROUP_WIDTHS), ("early", 32, 48)]
)
def test_warpgroups_multiply_what_has_been_waited_for(name, n, depth):
    both = np.random.default_rng(0).integers(-9, 10, (64 + n, 64)).astype(np.float16)
    a, b, c = both[:64], both[64:], np.empty((64, n), np.float32)
    module("sm_90").run(f"{name}_product", a, b, c, threads=128, shared_bytes=both.nbytes)
    np.testing.assert_array_equal(c, a[:, :depth].astype(np.float32) @ b[:, :depth].T)


@pytest.mark.parametrize(("architecture", "expected"), [("gfx90a", 0), ("gfx942", 2**-15)])
def test_only_cdna2_flushes_subnormal_halves(architecture, expected):
    tiny, ones = np.full((16, 32), 2**-20, np.float16), np.ones((16, 32), np.float16)
    assert product(architecture, tiny, ones)[0, 0] == expected


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_shuffles_and_ballots_stay_within_a_warp(architecture):
    warp, threads = GPUS[architecture].warp_size, np.arange(128)
    wide, narrow = threads * (2**40 + 1), threads.astype(np.uint8)
    votes = np.zeros((128, 2), np.uint64)
    module(architecture).run("exchange", wide, narrow, votes, threads=128)
    np.testing.assert_array_equal(wide, (threads ^ (warp // 2 + 1)) * (2**40 + 1))
    np.testing.assert_array_equal(narrow, threads // warp * warp + 5)
    for thread, (mask, count) in enumerate(votes.tolist()):
        lanes = [lane for lane in range(warp) if (thread // warp * warp + lane) % 3 == 0]
        assert (mask, count) == (sum(1 << lane for lane in lanes), len(lanes))


@pytest.mark.parametrize("architecture", ["gfx942", "sm_80"])
def test_atomics_count_every_thread(architecture):
    sums, total, winner = np.zeros(1, np.float32), np.zeros(1, np.uint64), np.zeros(2, np.uint32)
    module(architecture).run("count", sums, total, winner, threads=64, blocks=3, shared_bytes=4)
    assert (sums[0], total[0], winner.tolist()) == (96, 3 * 64 * 3 + 3, [7, 1])


def test_halves_convert_as_ieee_says():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    ordered = halves[:0x7C00].astype(np.float32)
    ties = np.append((ordered[:-1] + ordered[1:]) / 2, np.float32(65520))
    special = np.float32([np.nan, np.inf, 1e30, 1e-30])
    floats = np.concatenate(
        [ordered, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), special]
    )
    floats = np.concatenate([floats, -floats])
    halves = np.resize(halves, floats.size)
    rounded, widened = np.empty_like(halves), np.empty_like(floats)
    blocks = -(-floats.size // 256)
    module("gfx942").run(
        "convert", floats, rounded, halves, widened, floats.size, threads=256, blocks=blocks
    )
    with np.errstate(over="ignore", invalid="ignore"):
        np.testing.assert_array_equal(rounded.view(np.uint16), floats.astype("f2").view(np.uint16))
        np.testing.assert_array_equal(widened, halves.astype(np.float32))


def test_math_functions_have_their_c_meaning():
    x, y, v = np.float32([1.75, 0]), np.float64([1.75]), 1.75
    module("gfx1100").run("functions", x, y, threads=1)
    expected = math.exp(v) * v**0.5 + v**1.5 + math.erf(v) + math.tanh(v) + 2 + math.fmod(v, 0.3)
    np.testing.assert_allclose(x, [expected, 2**v + 1 / v], rtol=1e-6)
    np.testing.assert_allclose(y, [expected], rtol=1e-14)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_real_compiler_takes_the_header(architecture):
    source, names = unit(architecture)
    code = real_toolchain(architecture).build(kernels_of(architecture, source, names))
    assert set(code.kernels) == set(names)
    assert all(used.registers > 0 and used.spills == 0 for used in code.kernels.values())
    listings = disassemble(architecture, code.image)
    with_cores = {name for name in names if uses_matrix_cores(listings[name])}
    assert with_cores == {name for name in names if name.endswith("product")}
