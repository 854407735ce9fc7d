// What a warp or warpgroup holds in registers while it takes its queries through the tiles of keys,
// and all that it does with them apart from the two products.
#pragma once

#include "gpu/attention/split_kv.h"
#include "gpu/attention/tile_scheduler.h"
#include "gpu/gemm/epilogue_hook.h"

namespace attention {

template <class Config, class Problem> class QueryRows {
  typedef typename Config::Mma Mma;
  typedef decltype(Problem::score) ScoreHook;
  static constexpr bool HAS_SCORE_HOOK = !IS_SAME_TYPE<ScoreHook, PlainScores>;
  static constexpr int RUN = Problem::SCORE_RUN;
  static_assert(Mma::KEY_RUN % RUN == 0, "a run of scores lies in one lane");

public:
  static constexpr bool NEEDS_SURVEY = Problem::QUANTISES_WEIGHTS;
  Mma mma;

  DEVICE QueryRows(const Problem& problem, const Work& work)
      : problem_(problem), work_(work), softmax_(problem) {}

  // The number of this warp or warpgroup in the block.
  static DEVICE int group() { return (u32)thread_index() / Mma::THREADS; }

  // Comes before the first tile. It may read global memory, so it is best called after the first
  // copies have started.
  DEVICE void find_key_ranges() {
    UNROLL for (int r = 0; r < Mma::ROWS_PER_LANE; r++) {
      ranges_[r] = problem_.keys_of(work_.batch, query_of(r));
      if (Problem::MAY_SKIP_MASK) needs_mask_ |= ballot(ranges_[r].needs_mask) != 0;
    }
  }

  // Turns the products of the block's tile number `tile` into the second product's weights.
  template <bool IS_PREFETCHED = false> DEVICE void compute_weights(int tile) {
    compute_scores<IS_PREFETCHED>(tile);
    softmax_.add_tile(mma);
  }

  // With NEEDS_SURVEY, the products of every tile come here before any weights are computed.
  template <bool IS_PREFETCHED = false> DEVICE void survey(int tile) {
    compute_scores<IS_PREFETCHED>(tile);
    softmax_.survey_tile(mma);
  }
  DEVICE void end_survey() { softmax_.end_survey(); }

  // Starts to load a tile's mask and bias, for a later call of one of those with IS_PREFETCHED.
  DEVICE void fetch_score_operands(int tile) {
    if constexpr (HAS_SCORE_HOOK) {
      if (!needs_mask_) return;
      // With known sizes and whole tiles, the limit folds away.
      int last_run = problem_.keys % Config::TILE_N ? problem_.keys / RUN - 1 : 0x7fffffff;
      for_each_run([&](int r, int k) DEVICE_LAMBDA {
        int number = smaller(run_number(start_of(tile), k), last_run);
        fetched_[r][k / RUN].set(problem_.score(work_.batch, clamped_query(r), number));
      });
    }
  }

  // `epilogue(batch, query, run, values)` receives the result in runs of OUTPUT_RUN channels.
  template <class Epilogue> DEVICE void store_result(Epilogue epilogue) {
    UNROLL for (int r = 0; r < Mma::ROWS_PER_LANE; r++) {
      float factor = softmax_.output_factor(r, problem_.zero_if_masked || problem_.keys == 0);
      for_each_output_run(r, [&](int channel, OutputRun run) DEVICE_LAMBDA {
        UNROLL for (float& each : run.v)
          each *= factor;
        epilogue(work_.batch, query_of(r), (u32)channel / OUTPUT_RUN, run);
      });
    }
  }

  // For one of several blocks that share the keys. See split_kv.h.
  DEVICE void store_partial_result(float* partials, int splits) {
    UNROLL for (int r = 0; r < Mma::ROWS_PER_LANE; r++) {
      Pack<float, 2> statistics = {{softmax_.reference[r], softmax_.total(r)}};
      for_each_output_run(r, [&](int channel, OutputRun run) DEVICE_LAMBDA {
        int row = work_.batch * problem_.queries + query_of(r);
        float* to = partial_result<Config::V_SIZE>(partials, row, work_.split, splits);
        store_pack(to + channel, run);
        if (channel == 0) store_pack(to + Config::V_SIZE, statistics);
      });
    }
  }

private:
  const Problem& problem_;
  const Work& work_;
  typename Problem::template Softmax<Mma, Config::SPECULATIVE> softmax_;
  KeyRange ranges_[Mma::ROWS_PER_LANE];
  bool needs_mask_ = !Problem::MAY_SKIP_MASK;
  LoadedHook<ScoreHook> fetched_[Mma::ROWS_PER_LANE][Mma::KEYS_PER_LANE / RUN];

  DEVICE int start_of(int tile) const { return (work_.first_tile + tile) * Config::TILE_N; }

  template <bool IS_PREFETCHED> DEVICE void compute_scores(int tile) {
    if (!needs_mask_) modify_scores(problem_.unmasked_score, start_of(tile));
    else if constexpr (IS_PREFETCHED && HAS_SCORE_HOOK)
      for_each_run([&](int r, int k) DEVICE_LAMBDA { apply(fetched_[r][k / RUN].finish, r, k); });
    else modify_scores(problem_.score, start_of(tile));
    mask_scores(start_of(tile));
  }

  DEVICE int query_of(int r) const {
    return work_.first_query + group() * Config::GROUP_M + Mma::row_of(r);
  }

  // Calls `visit(channel, run)` for the lane's accumulators of row r, unless that row is past the
  // last query. The whole warp takes part.
  template <class Visit> DEVICE void for_each_output_run(int r, Visit visit) {
    constexpr int RUNS = Mma::CHANNELS_PER_LANE / OUTPUT_RUN;
    constexpr bool IS_PADDED = Config::V_SIZE % 64 != 0;
    OutputRun runs[RUNS];
    UNROLL for (int i = 0; i < RUNS; i++)
      runs[i] = mma.output_run(r, i);
    if (query_of(r) >= problem_.queries) return;
    UNROLL for (int i = 0; i < RUNS; i++)
      if (int channel = Mma::channel_of_run(i); !IS_PADDED || channel < Config::V_SIZE)
        visit(channel, runs[i]);
  }

  // Applies the model's own arithmetic. In a whole tile, a lane's keys are at constant distances
  // from its first, so the loads of a mask share one address for each row.
  template <class Score> DEVICE void modify_scores(const Score& score, int tile_start) {
    if (problem_.keys % Config::TILE_N == 0 || tile_start + Config::TILE_N <= problem_.keys)
      modify_runs<true>(score, tile_start);
    else modify_runs<false>(score, tile_start);
  }
  DEVICE void modify_scores(PlainScores, int) {}

  // Past the last query or key, it reads the last one's operands.
  template <bool IS_WHOLE, class Score>
  DEVICE void modify_runs(const Score& score, int tile_start) {
    for_each_run([&](int r, int k) DEVICE_LAMBDA {
      int number = run_number(tile_start, k);
      if (!IS_WHOLE) number = smaller(number, problem_.keys / RUN - 1);
      apply(score(work_.batch, clamped_query(r), number), r, k);
    });
  }

  // Calls `visit(r, k)` for the first score of each of the lane's runs.
  template <class Visit> static DEVICE void for_each_run(Visit visit) {
    UNROLL for (int k = 0; k < Mma::KEYS_PER_LANE; k += RUN) {
      UNROLL for (int r = 0; r < Mma::ROWS_PER_LANE; r++)
        visit(r, k);
    }
  }

  static DEVICE int run_number(int tile_start, int k) {
    return int(u32(tile_start + Mma::first_key()) / RUN) + Mma::key_offset(k) / RUN;
  }

  DEVICE int clamped_query(int r) const { return smaller(query_of(r), problem_.queries - 1); }

  template <class Change> DEVICE void apply(const Change& change, int r, int k) {
    Pack<float, RUN> run;
    UNROLL for (int i = 0; i < RUN; i++)
      run.v[i] = mma.score(r, k + i);
    change(run);
    UNROLL for (int i = 0; i < RUN; i++)
      mma.score(r, k + i) = run.v[i];
  }

  // This is a selection, so whatever a hidden key holds has no effect. Tiles that lie inside the
  // range of each of the warp's rows skip it.
  DEVICE void mask_scores(int tile_start) {
    bool crosses_edge = false;
    UNROLL for (KeyRange range : ranges_)
      crosses_edge |= (u32)tile_start < (u32)range.first || tile_start + Config::TILE_N > range.end;
    if (Problem::HAS_KEY_RANGES ? !ballot(crosses_edge) : !crosses_edge) return;
    int first_key = tile_start + Mma::first_key();
    UNROLL for (int r = 0; r < Mma::ROWS_PER_LANE; r++) {
      int first = ranges_[r].first - first_key, end = ranges_[r].end - first_key;
      UNROLL for (int k = 0; k < Mma::KEYS_PER_LANE; k++) {
        bool is_visible = Mma::key_offset(k) < end;
        if (Problem::HAS_KEY_RANGES) is_visible &= Mma::key_offset(k) >= first;
        mma.score(r, k) = is_visible ? mma.score(r, k) : minus_infinity();
      }
    }
  }
};

} // namespace attention
