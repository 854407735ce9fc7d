// The epilogue: hands a block's accumulators to the generated code that finishes and stores them.
//
// The accumulators pass through shared memory. So the generated code gets LANES neighbouring columns
// at a time, and its loads and stores are wide and coalesced whatever the MMA's fragment layout.
#pragma once

#include "gpu/gemm/tile_scheduler.h"

// Staged rows are this many elements longer than the tile, which spreads them over the banks.
constexpr int STAGING_PAD = 8;

// `staged` holds K_SLICES matrices of partial sums, which are added here. The result is m x n.
template <int TILE_M, int TILE_N, int K_SLICES, int THREADS, int LANES, class Accumulator,
          class Epilogue>
DEVICE void run_epilogue(const Accumulator* staged, TileCoordinate tile, int m, int n,
                         Epilogue epilogue) {
  constexpr int STRIDE = TILE_N + STAGING_PAD, VECTORS = TILE_N / LANES;
  auto visit = [&](u32 row, u32 column) {
    Pack<Accumulator, LANES> vector = load_pack<LANES>(staged + row * STRIDE + column);
    UNROLL for (int slice = 1; slice < K_SLICES; slice++) {
      auto more = load_pack<LANES>(staged + (slice * TILE_M + row) * STRIDE + column);
      UNROLL for (int l = 0; l < LANES; l++) vector.v[l] += more.v[l];
    }
    epilogue(tile.batch, tile.row + row, (tile.column + column) / LANES, vector);
  };
  // A thread keeps its columns, so what the epilogue loads for a column is loaded once.
  constexpr int ROWS_PER_PASS = THREADS / VECTORS;
  static_assert(ROWS_PER_PASS > 0, "a row must fit the block");
  u32 column = (u32)thread_index() % VECTORS * LANES, first = (u32)thread_index() / VECTORS;
  if (first >= ROWS_PER_PASS || tile.column + column >= n) return;
  int rows = smaller(TILE_M, m - tile.row);
  if constexpr (ROWS_PER_PASS >= TILE_M) {
    if (first < rows) visit(first, column);
  } else {
    _Pragma("unroll 4") for (int row = first; row < rows; row += ROWS_PER_PASS) visit(row, column);
  }
}
