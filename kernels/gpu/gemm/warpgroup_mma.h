// The MMA layer for Hopper's wgmma, in which four warps multiply straight from shared memory.
// `mma.h` describes the members.
#pragma once

#include "gpu/gemm/mma.h"

template <class T, int M, int N> struct WarpgroupMma {
  typedef WarpgroupAtom<T, N> Atom;
  typedef typename AccumulatorOf<T>::Type Accumulator;
  static constexpr int THREADS = 4 * WARP_SIZE, ATOMS_M = M / 64;
  static constexpr bool ASYNCHRONOUS = true;
  typename Atom::C accumulators[ATOMS_M] = {};

  static DEVICE void fence_tiles() { fence_async_shared(); }

  template <int K>
  DEVICE void multiply_add(SharedTile<T, 128> a_tile, SharedTile<T, 128> b_tile, int first, int) {
    int start = first * sizeof(T);
    multiply_add<K * sizeof(T), 128>([=](int k) { return a_tile.start + start + k; },
                                     [=](int k) { return b_tile.start + start + k; });
  }

  // For operands that are not one tile each. `a_at(k)` and `b_at(k)` give the place of byte k
  // of the first row, as the atom takes it. One instruction takes 32 bytes of any type.
  template <int K_BYTES, int A_ROW_BYTES, class A, class B>
  DEVICE void multiply_add(A a_at, B b_at) {
    pin();
    group_begin();
    UNROLL for (int k = 0; k < K_BYTES; k += 32) {
      UNROLL for (int i = 0; i < ATOMS_M; i++)
        Atom::template multiply_add<A_ROW_BYTES>(accumulators[i], a_at(k) + i * 64 * A_ROW_BYTES,
                                                 b_at(k));
    }
    group_commit();
  }

  template <int PENDING> DEVICE void wait() {
    group_wait<PENDING>();
    pin();
  }

  template <int SLICES> DEVICE void store(Accumulator* to, int stride, int lane, int) const {
    static_assert(SLICES == 1, "a card with wgmma has room for the whole tile");
    UNROLL for (int i = 0; i < ATOMS_M; i++) {
      UNROLL for (int e = 0; e < Atom::COUNT; e += 2)
        store_pack(to + (i * 64 + Atom::row(lane, e)) * stride + Atom::column(lane, e),
                   Pack<Accumulator, 2>{{accumulators[i].v[e], accumulators[i].v[e + 1]}});
    }
  }

private:
  DEVICE void pin() {
    UNROLL for (int i = 0; i < ATOMS_M; i++) {
      UNROLL for (int e = 0; e < Atom::COUNT; e++)
        Atom::pin(accumulators[i].v[e]);
    }
  }
};
