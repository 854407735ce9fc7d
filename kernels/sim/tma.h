// Takes the place of arch/tma.h.
#pragma once

#include "sim/ptx.h"

#define CLUSTER_KERNEL(threads, blocks, name)                                                      \
  template <> constexpr int sim::CLUSTER_BLOCKS<struct name##_tag> = blocks;                       \
  extern "C" void name

using sim::TensorMap;
#define TENSOR_MAP const TensorMap

namespace isa {

using sim::cluster_barrier;
using sim::mbarrier_arrive_at;
using sim::mbarrier_init;
using sim::mbarrier_wait;

// The hardware may elect any lane.
inline bool elect_one() {
  ballot(true);
  return thread_index() % 32 == 7;
}

template <int REGISTERS> void setmaxnreg_decrease() { sim::setmaxnreg(REGISTERS); }
template <int REGISTERS> void setmaxnreg_increase() { sim::setmaxnreg(REGISTERS); }

inline void mbarrier_arrive(u64* barrier) { sim::mbarrier_arrive_expect_tx(barrier, 0); }
using sim::mbarrier_arrive_expect_tx;

inline void prefetch_tensor_map(const TensorMap*) {}

template <int BLOCKS, int RANK>
void tma_load(void* to, const TensorMap* map, u64* barrier, const int (&at)[RANK]) {
  sim::tma_load(to, *map, barrier, BLOCKS, RANK, at, nullptr);
}

template <int BLOCKS, int RANK>
void tma_load_im2col(void* to, const TensorMap* map, u64* barrier, const int (&at)[RANK],
                     const u16 (&tap)[RANK - 2]) {
  sim::tma_load(to, *map, barrier, BLOCKS, RANK, at, tap);
}

} // namespace isa
