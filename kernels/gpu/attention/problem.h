// softmax(scale * score(Q K')) V without storing the scores, by FlashAttention's algorithm. This
// file says what is to be computed, and with which tiles. docs/attention.md explains the whole.
//
// A kernel includes one main loop, double_buffered.h or warp_specialized.h, and one mma_*.h.
#pragma once

#include "gpu/attention/mma.h"
#include "gpu/attention/softmax.h"

namespace attention {

// A block has GROUPS warps or warpgroups. Each takes GROUP_M queries, and they share the tiles of
// TILE_N keys. QK_SIZE and V_SIZE are the head sizes, which are multiples of 8. softmax.h explains
// SPECULATIVE.
template <class T, template <class> class Mma_, int GROUPS_, int GROUP_M_, int TILE_N_,
          bool Q_IN_REGISTERS_, bool SPECULATIVE_, int QK_SIZE_, int V_SIZE_>
struct AttentionConfig {
  static constexpr int GROUPS = GROUPS_, GROUP_M = GROUP_M_;
  static constexpr int TILE_M = GROUPS * GROUP_M, TILE_N = TILE_N_;
  static constexpr int QK_SIZE = QK_SIZE_, V_SIZE = V_SIZE_;
  static constexpr bool Q_IN_REGISTERS = Q_IN_REGISTERS_, SPECULATIVE = SPECULATIVE_;
  static_assert(GROUP_M % 8 == 0, "a group's rows of Q start where the swizzle does");
  typedef HeadTile<T, TILE_M, QK_SIZE> QueryTile;
  typedef HeadTile<T, TILE_N, QK_SIZE> KeyTile;
  typedef HeadTile<T, TILE_N, V_SIZE> ValueTile;
  typedef Mma_<AttentionConfig> Mma;
};

// The keys that a query can attend to lie in [first, end). All others have a weight of zero.
struct KeyRange {
  int first, end;
  bool needs_mask = true; // false if the model's mask changes no score in the range
};

// Stands in for the `key_range` hook where every query may attend to every key.
struct AllKeys {};
// Stands in for a `score` hook where the logits are the scaled products themselves.
struct PlainScores {
  DEVICE PlainScores operator()(int, int, int) const { return {}; }
};

template <class A, class B> constexpr bool IS_SAME_TYPE = false;
template <class A> constexpr bool IS_SAME_TYPE<A, A> = true;

DEVICE int larger(int a, int b) { return a > b ? a : b; }

// A batch is one head of K and V.
struct AttentionSettings {
  int batches, queries, keys;
  int heads_together; // See tile_scheduler.h.
  float scale;        // positive
  bool zero_if_masked;
};

// The settings and the generated hooks.
//
// `key_range(batch, query)` gives a KeyRange. `score(batch, query, run)` loads the mask and the
// bias of SCORE_RUN neighbouring keys, and returns a function that changes their products in place.
// SCORE_RUN divides `keys`. `unmasked_score` does the same without the mask, for the queries that
// do not need it.
template <int SCORE_RUN_, class Range, class Score, class Unmasked>
struct AttentionProblem : AttentionSettings {
  static constexpr int SCORE_RUN = SCORE_RUN_;
  static constexpr bool HAS_KEY_RANGES = !IS_SAME_TYPE<Range, AllKeys>;
  static constexpr bool MAY_SKIP_MASK = !IS_SAME_TYPE<Score, Unmasked>;
  // `quantised_softmax.h` replaces these two.
  static constexpr bool QUANTISES_WEIGHTS = false;
  template <class Mma, bool SPECULATIVE> using Softmax = OnlineSoftmax<Mma, SPECULATIVE>;
  Range key_range;
  Score score;
  Unmasked unmasked_score;

  DEVICE KeyRange keys_of(int batch, int query) const {
    if constexpr (HAS_KEY_RANGES) {
      KeyRange range = key_range(batch, smaller(query, queries - 1));
      auto clamped = [&](int key) { return smaller(larger(key, 0), keys); };
      return {clamped(range.first), clamped(range.end), range.needs_mask};
    } else {
      return {0, keys};
    }
  }
};

template <int SCORE_RUN, class... Hooks>
DEVICE auto make_problem(AttentionSettings settings, Hooks... hooks) {
  return AttentionProblem<SCORE_RUN, Hooks...>{settings, hooks...};
}

} // namespace attention
