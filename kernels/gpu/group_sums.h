// The sums of four waves that multiply straight from shared memory, as Hopper's can.
#pragma once

#include "gpu/tiles.h"

template <class T, int ROWS, int COLUMNS>
struct GroupSums {
  typedef GroupCore<COLUMNS> Core;
  static constexpr int TEAM = 4 * WAVE, DOWN = ROWS / 64;
  static constexpr bool ASYNCHRONOUS = true;
  typename Core::C sums[DOWN] = {};

  static DEVICE void publish() { fence_async_shared(); }

  template <int DEPTH>
  DEVICE void add(Tile<T, 128> left, Tile<T, 128> right, int first, int) {
    UNROLL for (int i = 0; i < DOWN; i++) Core::pin(sums[i]);
    group_begin();
    UNROLL for (int k = 0; k < DEPTH; k += 16)
      UNROLL for (int i = 0; i < DOWN; i++)
        Core::multiply_add(sums[i], left.from_row(i * 64).start + (first + k) * sizeof(T),
                           right.start + (first + k) * sizeof(T));
    group_commit();
  }

  template <int PENDING>
  DEVICE void wait() {
    group_wait<PENDING>();
    UNROLL for (int i = 0; i < DOWN; i++) Core::pin(sums[i]);
  }

  DEVICE void write(float* to, int stride, int member) const {
    UNROLL for (int i = 0; i < DOWN; i++)
      UNROLL for (int e = 0; e < Core::COUNT; e += 2)
        store_pack(to + (i * 64 + Core::row(member, e)) * stride + Core::column(member, e),
                   Pack<float, 2>{{sums[i].v[e], sums[i].v[e + 1]}});
  }
};
