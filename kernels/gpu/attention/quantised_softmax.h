// A softmax whose weights the model rounds to whole steps, as a QDQ model does.
//
// The rounding needs each weight's final value, so the online softmax cannot do it. The main loop
// goes over the keys twice instead. Its first pass only surveys the scores for their maximum and
// the sum of their exponentials.
#pragma once

#include "gpu/attention/softmax.h"
#include "gpu/bytes.h"

namespace attention {

// The weights are the nearest whole numbers to `softmax * steps_in_one`, and at most `most_steps`.
template <class Problem> struct WithQuantisedWeights : Problem {
  static constexpr bool QUANTISES_WEIGHTS = true;
  template <class Mma, bool SPECULATIVE> class Softmax;
  float steps_in_one, most_steps;
};

template <class Problem>
DEVICE auto with_quantised_weights(Problem problem, float steps_in_one, float most_steps) {
  return WithQuantisedWeights<Problem>{problem, steps_in_one, most_steps};
}

// The whole warp takes part in each of the functions.
template <class Problem>
template <class Mma, bool SPECULATIVE>
class WithQuantisedWeights<Problem>::Softmax {
  static constexpr int ROWS = Mma::ROWS_PER_LANE, KEYS = Mma::KEYS_PER_LANE;
  // Beyond this, rounding `maximum * scale` would move too many weights to another step.
  static constexpr float LARGEST_OFFSET = 64;

public:
  DEVICE explicit Softmax(const WithQuantisedWeights& problem)
      : problem_(problem), scale_log2_(problem.scale * LOG2_E) {
    UNROLL for (int r = 0; r < ROWS; r++)
      maximum_[r] = minus_infinity(), sum_[r] = 0;
  }

  // In the first pass, each lane keeps the maximum and the sum of its own scores.
  DEVICE void survey_tile(Mma& mma) {
    UNROLL for (int r = 0; r < ROWS; r++) {
      raise_maximum(r, fmaxf(maximum_[r], largest_score(mma, r)));
      float offset = offset_of(mma, r);
      UNROLL for (int k = 0; k < KEYS; k++)
        sum_[r] += fast_exp2(fmaf(mma.score(r, k), scale_log2_, offset));
    }
  }

  DEVICE void end_survey() {
    UNROLL for (int r = 0; r < ROWS; r++) {
      raise_maximum(r, Mma::reduce_row(maximum_[r], [](float a, float b) { return fmaxf(a, b); }));
      float total = Mma::reduce_row(sum_[r], [](float a, float b) { return a + b; });
      to_steps_[r] = normalizer(total, problem_.zero_if_masked) * problem_.steps_in_one;
    }
  }

  DEVICE void add_tile(Mma& mma) {
    float offset[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++)
      offset[r] = offset_of(mma, r);
    mma.set_weights([&](int r, int k) DEVICE_LAMBDA {
      float power = fast_exp2(fmaf(mma.score(r, k), scale_log2_, offset[r]));
      float rounded = fmaf(power, to_steps_[r], ROUNDING_BIAS);
      return min_f32(rounded, ROUNDING_BIAS + problem_.most_steps) - ROUNDING_BIAS;
    });
  }

  DEVICE float output_factor(int, bool) const { return 1; }

private:
  const WithQuantisedWeights& problem_;
  float scale_log2_;
  float maximum_[ROWS], sum_[ROWS], to_steps_[ROWS];

  // While every key is masked, the exponentials must be zeros and not NaNs.
  static DEVICE float base_of(float maximum) { return maximum == minus_infinity() ? 0 : maximum; }

  DEVICE void raise_maximum(int r, float maximum) {
    sum_[r] *= fast_exp2((maximum_[r] - base_of(maximum)) * scale_log2_);
    maximum_[r] = maximum;
  }

  // What to add to the row's scaled scores. A large maximum is subtracted from them here instead.
  DEVICE float offset_of(Mma& mma, int r) const {
    float base = base_of(maximum_[r]), offset = -base * scale_log2_;
    if (!ballot(fabsf(offset) > LARGEST_OFFSET)) return offset;
    UNROLL for (int k = 0; k < KEYS; k++)
      mma.score(r, k) -= base;
    return 0;
  }
};

} // namespace attention
