"""The simulator holds TMA, mbarriers and clusters to the PTX manual."""

import dataclasses

import numpy as np
import pytest

from compiler.errors import Error
from compiler.plan import Im2col, TensorMap
from tests.compiler.gpus.kernels import simulate

PRELUDE = """
#include "gpu/gemm/pipeline.h"
#define T thread_index()
#define TILE shared_memory()
#define FULL reinterpret_cast<u64*>(shared_memory() + 1024)
#define EMPTY (FULL + 1)
DEVICE void init(int readers = 1) {
  if (T == 0) isa::mbarrier_init(FULL, 1), isa::mbarrier_init(EMPTY, readers);
}
template <int BLOCKS = 1> DEVICE void load(const TensorMap& map, int row, int bytes = 1024) {
  if (T != 0) return;
  isa::mbarrier_arrive_expect_tx(FULL, bytes);
  if (block_index() == 0) isa::tma_load<BLOCKS>(TILE, &map, FULL, {0, row, 0});
}
// The second warp writes out the tile, with the swizzle undone.
DEVICE void read(u16* y) {
  for (int i = T - 32; i >= 0 && i < 512; i += 32)
    y[block_index() * 512 + i] = reinterpret_cast<u16*>(TILE)[i ^ i / 64 * 8];
}
DEVICE void release(int rank = 0) {
  ballot(true);
  if (T == 32) isa::mbarrier_arrive_at(EMPTY, rank);
}
using isa::cluster_barrier;
using isa::mbarrier_wait;
"""
START = "init(); barrier(); load(map, 0);"
FIRST_LAP = f"{START} mbarrier_wait(FULL, 0); read(y);"
MULTICAST = "init(2); cluster_barrier(); load<2>(map, 0); mbarrier_wait(FULL, 0); read(y);"

FAULTS = {
    "no_wait_for_full": (f"{START} read(y);", "without having waited for the TMA copy"),
    "barrier_in_place_of_wait": (f"{START} barrier(); read(y);", "without having waited"),
    "wrong_parity": (f"{START} mbarrier_wait(FULL, 1); read(y);", "deadlocked"),
    "no_wait_for_empty": (f"{FIRST_LAP} load(map, 8);", "thread 32 .* deadlocked"),
    "release_before_read": (
        f"{START} mbarrier_wait(FULL, 0); release(); read(y);"
        "if (T < 32) mbarrier_wait(EMPTY, 0); load(map, 8);",
        "overwrites byte 0 .* thread 32 may still be using",
    ),
    "release_before_wgmma_ends": (
        f"{START} mbarrier_wait(FULL, 0); float d[4]; u64 tile = 1ull << 62;"
        "isa::wgmma_fence(); isa::wgmma_m64k16<half>(d, tile, tile);"
        "isa::wgmma_commit_group();"
        "barrier(); load(map, 8);",
        "may still be using",
    ),
    "two_copies_at_once": (f"{START} load(map, 8);", "may overtake an earlier one"),
    "too_many_bytes_expected": (
        "init(); barrier(); load(map, 0, 2048); mbarrier_wait(FULL, 0);",
        "deadlocked: it waits at mbarrier.try_wait",
    ),
    "no_barrier_after_init": ("init(); mbarrier_wait(FULL, 1);", "thread 32 .* mbarrier.init"),
    "registers_that_nobody_gave_up": ("isa::setmaxnreg_increase<520>();", "waits at setmaxnreg"),
    "cluster_without_its_barrier": ("init(); barrier(); load<2>(map, 0);", "block 1 without"),
    "cluster_block_ends_early": (f"{MULTICAST} release();", "block 0 ends while another block"),
}
SOUND = {
    "two_laps": f"{FIRST_LAP} release(); if (T < 32) mbarrier_wait(EMPTY, 0); load(map, 8);"
    "mbarrier_wait(FULL, 1); read(y);",
    "cluster_multicast": f"{MULTICAST} release(); if (!block_index()) mbarrier_wait(EMPTY, 0);",
    "windows": "init(); barrier(); if (T == 0) { isa::mbarrier_arrive_expect_tx(FULL, 1024);"
    "isa::tma_load_im2col<1>(TILE, &map, FULL, {0, 1, 0}, {1}); }"
    "mbarrier_wait(FULL, 0); read(y);",
}

X = np.arange(1, 12 * 40 + 1, dtype=np.uint16).reshape(12, 40)
MATRIX = TensorMap(0, 0, (40, 12, 1), (80, 0), (64, 8, 1))


@pytest.fixture(scope="module")
def run():
    bodies = {name: body for name, (body, _) in FAULTS.items()} | SOUND
    blocks = {name: 2 if name.startswith("cluster") else 1 for name in bodies}
    source = "".join(
        f"CLUSTER_KERNEL(128, {blocks[name]}, {name})(TENSOR_MAP map, u16* x, u16* y) {{{body}}}\n"
        for name, body in bodies.items()
    )
    module = simulate("sm_90", PRELUDE + source, list(bodies))

    def run(name, tensor_map=MATRIX):
        y = np.zeros((blocks[name], 8, 64), np.uint16)
        threads = 128 if "wgmma" in name or "registers" in name else 64
        launch = {"threads": threads, "blocks": blocks[name], "shared_bytes": 1040}
        module.run(name, X.copy(), y, tensor_maps=[tensor_map], **launch)
        return y

    return run


def as_tile(rows):
    return np.pad(rows, [(0, 8 - len(rows)), (0, 24)])


@pytest.mark.parametrize("name", FAULTS)
def test_a_missing_or_misplaced_wait_is_a_fault(run, name):
    with pytest.raises(Error, match=FAULTS[name][1]):
        run(name)


def test_a_stage_is_filled_again_with_zeros_outside_the_tensor(run):
    np.testing.assert_array_equal(run("two_laps")[0], as_tile(X[8:]))


def test_a_multicast_reaches_both_blocks(run):
    np.testing.assert_array_equal(run("cluster_multicast"), [as_tile(X[:8])] * 2)


def test_im2col_steps_through_windows_and_on_into_the_next_image(run):
    """Three images of four pixels. Windows of three with a padding of one start at -1 and 1."""
    images = TensorMap(0, 0, (40, 4, 3), (80, 320), (64, 8), Im2col((-1,), (-1,), (2,)))
    np.testing.assert_array_equal(run("windows", images)[0], as_tile(X[2::2]))


def test_a_tensor_map_is_held_to_its_buffer_and_to_the_limits_of_the_driver(run):
    with pytest.raises(Error, match="out of bounds"):
        run("two_laps", dataclasses.replace(MATRIX, sizes=(40, 16, 1)))
    with pytest.raises(Error, match="not aligned to 16 bytes"):
        run("two_laps", dataclasses.replace(MATRIX, strides=(72, 0)))
