// The online softmax, on scores that stay in the accumulator registers of the first product.
#pragma once

#include "gpu/gpu.h"

namespace attention {

constexpr float LOG2_E = 1.44269504f;

DEVICE float minus_infinity() { return bits_f32(0xff800000u); }

// What a row's accumulators are multiplied by. The weights sum to zero only if every key is
// masked. The row is then NaNs, as a softmax gives them, unless the model asks for zeros.
DEVICE float normalizer(float total, bool zero_if_masked) {
  return total == 0 && zero_if_masked ? 0 : fast_reciprocal(total);
}

// Of this lane's scores in row r. Two chains of maxima hide each other's latency.
template <class Mma> DEVICE float largest_score(Mma& mma, int r) {
  float chains[2] = {mma.score(r, 0), mma.score(r, Mma::KEYS_PER_LANE - 1)};
  UNROLL for (int k = 1; k < Mma::KEYS_PER_LANE - 1; k++)
    chains[k % 2] = fmaxf(chains[k % 2], mma.score(r, k));
  return fmaxf(chains[0], chains[1]);
}

// For each of a lane's rows, the weights so far are exp(scale * (score - reference)).
//
// The reference need not be the row's maximum, because any value near it gives the same quotient.
// It is raised only when a weight would come near the end of fp16's range. Most tiles therefore
// need no exchange between lanes, and no rescaling of the output accumulator.
//
// A SPECULATIVE softmax does not even look for a tile's maximum. It computes the weights, and does
// so again if they turn out too large. That saves a fifth of its instructions, but it needs
// registers for the scores and the weights at once.
template <class Mma, bool SPECULATIVE> struct OnlineSoftmax {
  static constexpr int ROWS = Mma::ROWS_PER_LANE, KEYS = Mma::KEYS_PER_LANE;
  static constexpr int HEADROOM_LOG2 = 12;
  // Beyond this, rounding `reference * scale` could by itself move a weight out of range.
  static constexpr float LARGEST_OFFSET = 1 << 20;

  float scale_log2;
  float reference[ROWS];
  float sum[ROWS]; // of this lane's weights only

  template <class Problem>
  DEVICE explicit OnlineSoftmax(const Problem& problem) : scale_log2(problem.scale * LOG2_E) {
    UNROLL for (int r = 0; r < ROWS; r++)
      reference[r] = minus_infinity(), sum[r] = 0;
  }

  // Computes the weights of a tile from its scores. The whole warp takes part.
  DEVICE void add_tile(Mma& mma) {
    float offset[ROWS], tile_sum[ROWS];
    bool is_unsafe = false;
    UNROLL for (int r = 0; r < ROWS; r++) {
      offset[r] = -reference[r] * scale_log2;
      is_unsafe |= fabsf(offset[r]) > LARGEST_OFFSET;
      if (!SPECULATIVE)
        is_unsafe |= fmaf(largest_score(mma, r), scale_log2, offset[r]) > HEADROOM_LOG2;
    }
    // This runs twice at most: once the maximum is subtracted, no weight is above 1.
    ROLLED for (bool needs_maximum = ballot(is_unsafe);; needs_maximum = true) {
      if (needs_maximum) {
        UNROLL for (int r = 0; r < ROWS; r++)
          subtract_maximum(mma, r), offset[r] = 0;
      }
      mma.set_weights([&](int r, int k) DEVICE_LAMBDA {
        float weight = fast_exp2(fmaf(mma.score(r, k), scale_log2, offset[r]));
        tile_sum[r] = k == 0 ? weight : tile_sum[r] + weight;
        return weight;
      });
      bool is_too_large = false;
      UNROLL for (float each : tile_sum)
        is_too_large |= each > (1 << HEADROOM_LOG2);
      if (!SPECULATIVE || !ballot(is_too_large)) break;
    }
    UNROLL for (int r = 0; r < ROWS; r++)
      sum[r] += tile_sum[r];
  }

  // The sum of all of a row's weights. The whole warp takes part.
  DEVICE float total(int r) const {
    return Mma::reduce_row(sum[r], [](float a, float b) { return a + b; });
  }

  // What the row's results are multiplied by at the end. The whole warp takes part.
  DEVICE float output_factor(int r, bool zero_if_masked) const {
    return normalizer(total(r), zero_if_masked);
  }

private:
  // Raises the reference to the row's maximum so far, and subtracts it from the tile's scores.
  DEVICE void subtract_maximum(Mma& mma, int r) {
    auto larger = [](float a, float b) { return fmaxf(a, b); };
    float maximum = fmaxf(reference[r], Mma::reduce_row(largest_score(mma, r), larger));
    // While every key of a row is masked, its weights must be zeros and not NaNs.
    float base = maximum == minus_infinity() ? 0 : maximum;
    float correction = fast_exp2((reference[r] - base) * scale_log2);
    reference[r] = maximum;
    sum[r] *= correction;
    UNROLL for (int c = 0; c < Mma::CHANNELS_PER_LANE; c++)
      mma.output(r, c) *= correction;
    UNROLL for (int k = 0; k < KEYS; k++)
      mma.score(r, k) -= base;
  }
};

} // namespace attention
