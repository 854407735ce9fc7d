// Hopper's instructions for warp-specialised pipelines: mbarriers, the tensor memory accelerator
// (TMA), clusters and register reallocation. The simulator has sim/tma.h in its place.
#pragma once

#include "arch/ptx.h"

// A kernel whose blocks are launched in clusters, with one block on each multiprocessor.
#define CLUSTER_KERNEL(threads, blocks, name)                                                      \
  extern "C" __global__ void __launch_bounds__(threads, 1) __cluster_dims__(blocks, 1, 1) name

// An opaque description of a tensor in global memory and of the box that one copy takes from it.
// The host encodes it, and a kernel takes it as a parameter of the type TENSOR_MAP.
struct alignas(64) TensorMap {
  u64 words[16];
};
#define TENSOR_MAP const __grid_constant__ TensorMap

namespace isa {

// True in exactly one lane of the warp, all of whose lanes must call it.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Sets the registers of each thread of a warpgroup. An increase waits for another's decrease.
template <int REGISTERS> DEVICE void setmaxnreg_decrease() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> DEVICE void setmaxnreg_increase() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// A barrier for every thread of the cluster, after which all may use each other's new mbarriers.
DEVICE void cluster_barrier() {
  asm volatile("fence.mbarrier_init.release.cluster;"
               "barrier.cluster.arrive.relaxed.aligned;"
               "barrier.cluster.wait.aligned;" ::
                   : "memory");
}

DEVICE void mbarrier_init(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
               :
               : "r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

DEVICE void mbarrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Arrives at the mbarrier that has the same address in the block of the cluster with this rank.
DEVICE void mbarrier_arrive_at(u64* barrier, int rank) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
               "mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
               :
               : "r"(shared_address(barrier)), "r"(rank)
               : "memory");
}

// Arrives, and keeps the phase open until TMA copies of this many bytes have completed too.
DEVICE void mbarrier_arrive_expect_tx(u64* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase with this parity. On a new mbarrier, parity 1 has ended.
DEVICE void mbarrier_wait(u64* barrier, int parity) {
  asm volatile("{ .reg .pred done; retry:"
               "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               "@!done bra retry; }"
               :
               : "r"(shared_address(barrier)), "r"(parity)
               : "memory");
}

DEVICE void prefetch_tensor_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Each copy below goes to the first BLOCKS blocks of the cluster if BLOCKS is over 1 (multicast),
// and otherwise to this block. Coordinates and offsets start with the innermost axis.
// clang-format off
#define FARM_TMA(shape, mode, coordinates, offsets, ...)                                           \
  if constexpr (BLOCKS == 1)                                                                       \
    FARM_TMA_ASM(shape, mode, "", coordinates, offsets, __VA_ARGS__);                              \
  else                                                                                             \
    FARM_TMA_ASM(shape, mode, ".multicast::cluster", coordinates, offsets ", %3", __VA_ARGS__)
#define FARM_TMA_ASM(shape, mode, multicast, coordinates, rest, ...)                               \
  asm volatile("cp.async.bulk.tensor." shape ".shared::cluster.global" mode                        \
               ".mbarrier::complete_tx::bytes" multicast                                           \
               " [%0], [%1, {" coordinates "}], [%2]" rest ";"                                     \
               : : "r"(shared_address(to)), "l"(map), "r"(shared_address(barrier)),                \
                   "h"(u16((1 << BLOCKS) - 1)), "r"(at[0]), "r"(at[1]), "r"(at[2]), __VA_ARGS__    \
               : "memory")

// Copies the box whose first element is `at`. Elements outside the tensor are zero.
template <int BLOCKS, int RANK>
DEVICE void tma_load(void* to, const TensorMap* map, u64* barrier, const int (&at)[RANK]) {
  static_assert(RANK == 3 || RANK == 5, "no wrapper for this rank");
  if constexpr (RANK == 3) {
    FARM_TMA("3d", "", "%4, %5, %6", "", "n"(0));
  } else {
    FARM_TMA("5d", "", "%4, %5, %6, %7, %8", "", "r"(at[3]), "r"(at[4]));
  }
}

// Copies one filter tap's pixel from each of a run of convolution windows. `at` is the first
// channel, the first window's corner and its image. `tap` is the pixel's offset in a window.
template <int BLOCKS, int RANK>
DEVICE void tma_load_im2col(void* to, const TensorMap* map, u64* barrier, const int (&at)[RANK],
                            const u16 (&tap)[RANK - 2]) {
  if constexpr (RANK == 3) {
    FARM_TMA("3d", ".im2col", "%4, %5, %6", ", {%7}", "h"(tap[0]));
  } else if constexpr (RANK == 4) {
    FARM_TMA("4d", ".im2col", "%4, %5, %6, %7", ", {%8, %9}", "r"(at[3]), "h"(tap[0]), "h"(tap[1]));
  } else {
    FARM_TMA("5d", ".im2col", "%4, %5, %6, %7, %8", ", {%9, %10, %11}", "r"(at[3]), "r"(at[4]),
             "h"(tap[0]), "h"(tap[1]), "h"(tap[2]));
  }
}
#undef FARM_TMA
#undef FARM_TMA_ASM
// clang-format on

} // namespace isa
