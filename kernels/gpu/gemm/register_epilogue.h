// An epilogue that goes from a warpgroup's accumulator registers straight to global memory.
// It relies on `PermutedLoader`, which gives each thread runs of RUN_N consecutive columns.
#pragma once

#include "gpu/gemm/epilogue_hook.h"

// It starts the hook's loads one pass of PASS_N columns early, and those of the first pass while
// the last MMAs still run.
//
// With UNROLL_PASSES off the passes are a loop, which makes a long hook much quicker to build.
template <int ROWS, int COLUMNS, int RUN_N, int PASS_N, bool UNROLL_PASSES, int LANES,
          class WorkTile, class Hook>
class RegisterEpilogue {
  static_assert(COLUMNS % PASS_N == 0 && PASS_N % (4 * RUN_N) == 0, "a pass is whole boxes");
  static constexpr int PASSES = COLUMNS / PASS_N;
  // In a pass a thread has two rows of each 64, and a quarter of the columns.
  static constexpr int THREAD_ROWS = ROWS / 32, RUNS = THREAD_ROWS * PASS_N / 4 / LANES;

public:
  // The warpgroup has the tile's rows from `first_row` on. `thread` counts within the warpgroup.
  DEVICE RegisterEpilogue(WorkTile tile, int first_row, int thread, Hook hook)
      : tile_(tile), hook_(hook),
        row_(tile.rows.start + first_row + thread / 32 * 16 + thread % 32 / 4),
        column_(tile.columns.start + thread % 4 * RUN_N) {
    UNROLL for (int run = 0; run < RUNS; run++)
      load(0, run);
  }

  template <class Mma> DEVICE void finish(const Mma& mma) {
    typedef typename Mma::Accumulator Accumulator;
    constexpr int TOGETHER = UNROLL_PASSES ? PASSES : 1, PER_PASS = PASS_N / 2;
    _Pragma("unroll TOGETHER") for (int pass = 0; pass < PASSES; pass++) {
      // Registers cannot be indexed, so a pass copies its accumulators. Pinning the copies makes
      // the choice of them one branch, and not a chain of selects for each.
      Accumulator values[ROWS / 64][PER_PASS];
      UNROLL for (int each = 0; each < PASSES; each++)
        if (each == pass) {
          UNROLL for (int i = 0; i < ROWS / 64; i++) {
            UNROLL for (int e = 0; e < PER_PASS; e++) {
              values[i][e] = mma.accumulators[i].v[each * PER_PASS + e];
              if (TOGETHER < PASSES) Mma::Atom::pin(values[i][e]);
            }
          }
        }

      UNROLL for (int run = 0; run < RUNS; run++) {
        int down = run % THREAD_ROWS, first = run / THREAD_ROWS * LANES;
        Pack<Accumulator, LANES> accumulators;
        UNROLL for (int l = 0; l < LANES; l++)
          accumulators.v[l] = values[down / 2][(first + l) / 2 * 4 + down % 2 * 2 + l % 2];
        if (tile_.rows.contains(row(run)) && tile_.columns.contains(column(pass, run)))
          loaded_[run].finish(accumulators);
        load(smaller(pass + 1, PASSES - 1), run);
      }
    }
  }

private:
  DEVICE int row(int run) const { return row_ + run % THREAD_ROWS / 2 * 64 + run % 2 * 8; }
  DEVICE int column(int pass, int run) const {
    int first = run / THREAD_ROWS * LANES;
    return column_ + pass * PASS_N + first / RUN_N * 4 * RUN_N + first % RUN_N;
  }
  DEVICE void load(int pass, int run) {
    loaded_[run].set(hook_(tile_.batch, tile_.rows.clamp(row(run)),
                           (u32)tile_.columns.clamp(column(pass, run)) / LANES));
  }

  WorkTile tile_;
  Hook hook_;
  int row_, column_;
  LoadedHook<Hook> loaded_[RUNS];
};
