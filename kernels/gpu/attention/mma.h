// What the main loop asks of the matrix instructions. There are four implementations:
//
//   mma_warpgroup.h   wgmma, on Hopper
//   mma_warp.h        mma.sync, on NVIDIA's other cards
//   mma_transposed.h  MFMA and WMMA, on AMD's
//   mma_simt.h        ordinary multiply-adds, for fp32 and for cards without matrix cores
//
// Each is a class template over the configuration. An instance holds the registers of one lane of a
// group of THREADS threads, which takes Config::GROUP_M queries through all of the keys. In every
// one, the first product's accumulator becomes the second's operand without touching memory.
//
//   score(r, k)        the lane's score for its row r < ROWS_PER_LANE and key k < KEYS_PER_LANE
//   output(r, c)       its accumulator for row r and channel c < CHANNELS_PER_LANE
//   row_of(r)          that row among the group's
//   first_key() + key_offset(k)   that key in the tile; KEY_RUN consecutive k are neighbours
//   reduce_row(x, f)   combines x over the lanes that share a row
//   load_queries(q)    reads Q into registers, if the configuration keeps it there
//   multiply_keys(q, k), multiply_values(v)   start the two products, and wait() ends one
//   set_weights(f)     makes f(r, k) the operand of multiply_values, in the order of k for each r
//   output_run(r, i)   the results for OUTPUT_RUN neighbouring channels, from channel_of_run(i) on
#pragma once

#include "arch/registers.h"
#include "gpu/attention/tile_loader.h"

namespace attention {

constexpr int OUTPUT_RUN = 4;
typedef Pack<float, OUTPUT_RUN> OutputRun;

DEVICE int lane_index() { return (u32)thread_index() % WARP_SIZE; }

// The part of that interface for instructions whose results are there when they return.
struct SynchronousMma {
  static constexpr int THREADS = WARP_SIZE;
  static constexpr bool IS_ASYNCHRONOUS = false;
  static DEVICE void publish_tiles() {}
  DEVICE void wait() {}
};

// `output_run` for a layout in which a lane's consecutive accumulators are neighbouring channels.
template <class Mma> DEVICE OutputRun consecutive_outputs(Mma& mma, int r, int index) {
  OutputRun run;
  UNROLL for (int i = 0; i < OUTPUT_RUN; i++)
    run.v[i] = mma.output(r, index * OUTPUT_RUN + i);
  return run;
}

} // namespace attention
