// Split-K, for a GEMM with too few tiles to fill the card. Several blocks share the K of each tile
// and store their partial sums. A second kernel adds them, always in the same order, and runs the
// epilogue.
#pragma once

#include "gpu/gpu.h"

// The partial sums: for each batch, SPLITS matrices of m x n.
template <int SPLITS, int LANES, class Accumulator> struct PartialSums {
  Accumulator* data;
  int batches, m, n;

  // The first kernel's epilogue hook. `matrix` is the batch times SPLITS, plus the split.
  DEVICE auto operator()(int matrix, int row, int vector) const {
    return [to = at(matrix, row, vector)](Pack<Accumulator, LANES>& sums) { store_pack(to, sums); };
  }

  // The second kernel, which has a thread for each LANES results.
  template <int THREADS, class Hook> DEVICE void reduce(Hook hook) const {
    u32 index = block_index() * THREADS + thread_index(), vectors = n / LANES;
    int vector = index % vectors, row = index / vectors % m, batch = index / vectors / m;
    if (batch >= batches) return;
    auto finish = hook(batch, row, vector);
    Pack<Accumulator, LANES> total = {};
    _Pragma("unroll 8") for (int split = 0; split < SPLITS; split++) {
      auto sums = load_pack<LANES>(at(batch * SPLITS + split, row, vector));
      UNROLL for (int l = 0; l < LANES; l++)
        total.v[l] += sums.v[l];
    }
    finish(total);
  }

private:
  DEVICE Accumulator* at(int matrix, int row, int vector) const {
    return data + ((matrix * m + row) * n + vector * LANES);
  }
};
