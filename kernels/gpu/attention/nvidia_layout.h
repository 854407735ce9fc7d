// The accumulator layout that mma.sync and wgmma share. In each block of 16 x 8, four neighbouring
// lanes hold a row and the one eight below it, and each has two neighbouring columns of both.
#pragma once

#include "gpu/attention/mma.h"

namespace attention {

struct NvidiaLayout {
  static constexpr int KEY_RUN = 2;

  // The register of a lane's row (0 or 1) and column, in a strip of 16 rows.
  static constexpr int item(int r, int column) { return column / 2 * 4 + r * 2 + column % 2; }

  static DEVICE int first_key() { return lane_index() % 4 * 2; }
  static constexpr int key_offset(int k) { return k / 2 * 8 + k % 2; }

  template <class Combine> static DEVICE float reduce_row(float x, Combine combine) {
    x = combine(x, shuffle_xor(x, 1));
    return combine(x, shuffle_xor(x, 2));
  }

  // Sixteen columns of an accumulator are, pair by pair, the A operand of the next product.
  template <class T, int BLOCKS, class Weight>
  static DEVICE void pack_strip(isa::Words<4> (&operands)[BLOCKS], int first_row, Weight weight) {
    UNROLL for (int k = 0; k < 4 * BLOCKS; k += 2) {
      UNROLL for (int r = 0; r < 2; r++) {
        float low = weight(first_row + r, k), high = weight(first_row + r, k + 1);
        operands[k / 4].v[k % 4 + r] = pack_weights<T>(low, high);
      }
    }
  }

  // Two neighbouring lanes swap halves of each 16 columns, which leaves each with a run of four.
  template <class Mma> static DEVICE OutputRun exchange_run(Mma& mma, int r, int block) {
    bool is_odd = lane_index() & 1;
    OutputRun run;
    UNROLL for (int i = 0; i < 2; i++) {
      float left = mma.output(r, block * 4 + i), right = mma.output(r, block * 4 + 2 + i);
      float received = shuffle_xor(is_odd ? left : right, 1);
      run.v[i] = is_odd ? received : left;
      run.v[2 + i] = is_odd ? right : received;
    }
    return run;
  }
  static DEVICE int channel_of_run(int block) {
    return block * 16 + (lane_index() & 1) * 8 + (lane_index() & 2) * 2;
  }
};

} // namespace attention
