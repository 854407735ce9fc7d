// The MMA layer for Hopper's wgmma, in which four warps multiply straight from shared memory.
// `mma.h` describes the members.
#pragma once

#include "gpu/gemm/mma.h"

template <class T, int M, int N> struct WarpgroupMma {
  typedef GroupCore<N> Atom;
  static constexpr int THREADS = 4 * WAVE, ATOMS_M = M / 64;
  static constexpr bool ASYNCHRONOUS = true;
  typename Atom::C accumulators[ATOMS_M] = {};

  static DEVICE void fence_tiles() { fence_async_shared(); }

  template <int K>
  DEVICE void multiply_add(SharedTile<T, 128> a_tile, SharedTile<T, 128> b_tile, int first, int) {
    UNROLL for (int i = 0; i < ATOMS_M; i++) Atom::pin(accumulators[i]);
    group_begin();
    UNROLL for (int k = 0; k < K; k += 16)
      UNROLL for (int i = 0; i < ATOMS_M; i++)
        Atom::multiply_add(accumulators[i], a_tile.from_row(i * 64).start + (first + k) * sizeof(T),
                           b_tile.start + (first + k) * sizeof(T));
    group_commit();
  }

  template <int PENDING> DEVICE void wait() {
    group_wait<PENDING>();
    UNROLL for (int i = 0; i < ATOMS_M; i++) Atom::pin(accumulators[i]);
  }

  DEVICE void store(float* to, int stride, int lane) const {
    UNROLL for (int i = 0; i < ATOMS_M; i++)
      UNROLL for (int e = 0; e < Atom::COUNT; e += 2)
        store_pack(to + (i * 64 + Atom::row(lane, e)) * stride + Atom::column(lane, e),
                   Pack<float, 2>{{accumulators[i].v[e], accumulators[i].v[e + 1]}});
  }
};
