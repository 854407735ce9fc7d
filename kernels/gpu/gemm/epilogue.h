// The epilogue: hands a block's accumulators to the generated code that finishes and stores them.
//
// The accumulators pass through shared memory. So the generated code gets LANES neighbouring
// columns at a time, and its loads and stores are wide and coalesced whatever the MMA's fragment
// layout. They pass in EPILOGUE_SLICES turns, so that a large tile needs no more memory than its
// main loop. In each turn, every warp stages the same share of its rows.
#pragma once

#include "gpu/gemm/epilogue_hook.h"
#include "gpu/gemm/main_loop.h"

// Staged rows are this many elements longer than the tile, which spreads them over the banks.
constexpr int STAGING_PAD = 8;

template <class Config, class Accumulator, int THREADS, int LANES, class Hook>
class StagedEpilogue {
  static constexpr int SLICES = Config::EPILOGUE_SLICES, STRIDE = Config::TILE_N + STAGING_PAD;
  static constexpr int ROWS = Config::TILE_M / SLICES, WARP_ROWS = ROWS / Config::WARPS_M;
  // In a pass each thread finishes LANES results. It keeps its columns from pass to pass.
  static constexpr int VECTORS = Config::TILE_N / LANES, ROWS_PER_PASS = THREADS / VECTORS;
  static_assert(ROWS_PER_PASS > 0, "a row must fit the block");
  static constexpr int PASSES = (ROWS + ROWS_PER_PASS - 1) / ROWS_PER_PASS;
  static constexpr int PASSES_IN_FLIGHT = PASSES < 4 ? PASSES : 4;
  static constexpr bool IS_ONE_PASS = SLICES * PASSES == 1;

public:
  // Each set of warps along K stages a matrix of partial sums.
  static constexpr int BYTES = Config::WARPS_K * ROWS * STRIDE * sizeof(Accumulator);

  // The result is m x n.
  DEVICE StagedEpilogue(TileCoordinate tile, int m, int n, Hook hook)
      : tile_(tile), m_(m), n_(n), hook_(hook), first_row_((u32)thread_index() / VECTORS),
        column_((u32)thread_index() % VECTORS * LANES) {}

  // Comes after the grid dependency sync. A small tile has the registers to load all that its
  // epilogue needs before the main loop, which takes one wait for memory off the end of the kernel.
  DEVICE void load_early() {
    if constexpr (IS_ONE_PASS) load(0, 0);
  }

  template <class Warp, class Mma> DEVICE void run(const Warp& warp, const Mma& mma) {
    Accumulator* own = staged() + (warp.k_slice * ROWS + warp.row / SLICES) * STRIDE + warp.column;
    ROLLED for (int slice = 0; slice < SLICES; slice++) {
      shared_barrier();
      if (Config::MainLoop::PRODUCER_THREADS == 0 || warp.warp < Config::WARPS)
        mma.template store<SLICES>(own, STRIDE, warp.lane, slice);
      shared_barrier();
      ROLLED for (int pass = 0; pass < PASSES; pass += PASSES_IN_FLIGHT) {
        if constexpr (!IS_ONE_PASS) load(slice, pass);
        finish(slice, pass);
      }
    }
  }

private:
  static DEVICE Accumulator* staged() { return reinterpret_cast<Accumulator*>(shared_memory()); }

  DEVICE u32 staged_row(int pass) const { return first_row_ + pass * ROWS_PER_PASS; }

  DEVICE int result_row(int slice, u32 row) const {
    if (SLICES == 1) return tile_.row + row;
    return tile_.row + (row / WARP_ROWS * SLICES + slice) * WARP_ROWS + row % WARP_ROWS;
  }

  // A thread that is past the edge loads for the last row or column, and stores nothing.
  DEVICE void load(int slice, int first_pass) {
    u32 vector = smaller(tile_.column + column_, n_ - LANES) / u32(LANES);
    UNROLL for (int i = 0; i < PASSES_IN_FLIGHT; i++) {
      int row = smaller(result_row(slice, staged_row(first_pass + i)), m_ - 1);
      loaded_[i].set(hook_(tile_.batch, row, vector));
    }
  }

  DEVICE void finish(int slice, int first_pass) {
    if (first_row_ >= ROWS_PER_PASS || tile_.column + column_ >= n_) return;
    UNROLL for (int i = 0; i < PASSES_IN_FLIGHT; i++) {
      u32 row = staged_row(first_pass + i);
      if (row >= ROWS || result_row(slice, row) >= m_) return;
      Pack<Accumulator, LANES> sums = load_pack<LANES>(staged() + row * STRIDE + column_);
      UNROLL for (int k_slice = 1; k_slice < Config::WARPS_K; k_slice++) {
        auto more = load_pack<LANES>(staged() + (k_slice * ROWS + row) * STRIDE + column_);
        UNROLL for (int l = 0; l < LANES; l++)
          sums.v[l] += more.v[l];
      }
      loaded_[i].finish(sums);
    }
  }

  TileCoordinate tile_;
  int m_, n_;
  Hook hook_;
  int first_row_, column_;
  LoadedHook<Hook> loaded_[PASSES_IN_FLIGHT];
};
