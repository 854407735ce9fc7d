// Split-KV, for problems with too few queries to fill the card. Several blocks share the keys of
// the same queries, and a second kernel merges their partial results.
#pragma once

#include "gpu/attention/mma.h"
#include "gpu/attention/softmax.h"

namespace attention {

// For each batch, query and split: V_SIZE accumulators, and then the softmax's reference and sum.
template <int V_SIZE, class Float>
DEVICE Float* partial_result(Float* partials, int row, int split, int splits) {
  return partials + ((i64)row * splits + split) * (V_SIZE + OUTPUT_RUN);
}

// The weighted sum of some of a row's keys, for one run of channels.
struct PartialResult {
  float reference, total;
  OutputRun run;

  DEVICE void merge(const PartialResult& other, float scale_log2) {
    float maximum = fmaxf(reference, other.reference);
    float base = maximum == minus_infinity() ? 0 : maximum;
    float own = fast_exp2((reference - base) * scale_log2);
    float theirs = fast_exp2((other.reference - base) * scale_log2);
    reference = maximum;
    total = total * own + other.total * theirs;
    UNROLL for (int i = 0; i < OUTPUT_RUN; i++)
      run.v[i] = run.v[i] * own + other.run.v[i] * theirs;
  }
};

// LANES neighbouring lanes share the splits of one run, so that few loads follow one another.
template <int V_SIZE, int THREADS, int LANES, class Epilogue>
DEVICE void merge_partials(const float* partials, int splits, int batches, int queries, float scale,
                           bool zero_if_masked, Epilogue epilogue) {
  // This kernel is too short to hide the next one's first loads, which the attention itself can.
  allow_next_kernel();
  await_previous_kernel();
  constexpr int RUNS = V_SIZE / OUTPUT_RUN;
  u32 item = (u32)block_index() * (THREADS / LANES) + (u32)thread_index() / LANES;
  int rows = batches * queries, row = smaller(item / RUNS, rows - 1), run = item % RUNS;
  int lane = (u32)thread_index() % LANES;

  PartialResult result = {minus_infinity(), 0, {}};
  _Pragma("unroll 4") for (int split = lane; split < splits; split += LANES) {
    const float* from = partial_result<V_SIZE>(partials, row, split, splits);
    auto statistics = load_pack<2>(from + V_SIZE);
    OutputRun values = load_pack<OUTPUT_RUN>(from + run * OUTPUT_RUN);
    result.merge({statistics.v[0], statistics.v[1], values}, scale * LOG2_E);
  }
  UNROLL for (int by = 1; by < LANES; by *= 2) {
    PartialResult other = {shuffle_xor(result.reference, by), shuffle_xor(result.total, by), {}};
    UNROLL for (int i = 0; i < OUTPUT_RUN; i++)
      other.run.v[i] = shuffle_xor(result.run.v[i], by);
    result.merge(other, scale * LOG2_E);
  }
  float factor = normalizer(result.total, zero_if_masked);
  UNROLL for (float& each : result.run.v)
    each *= factor;
  if (lane == 0 && item / RUNS < (u32)rows)
    epilogue((u32)row / queries, (u32)row % queries, run, result.run);
}

} // namespace attention
