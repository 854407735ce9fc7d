// Greedy non-maximum suppression. A problem is one class of one image; `order` has its boxes by
// falling score, and they are decided a word of 64 at a time.
#pragma once

#include "gpu/scan.h"
#include "ordering.h"

constexpr int WORD = 64;

// The table of overlaps: for each box, a bit for each better box that would suppress it. A block of
// WORD threads fills one word for WORD boxes. Shared memory holds WORD boxes.
template <class BoxAt, class Passes>
DEVICE void tabulate_overlaps(BoxAt box, Passes passes, float threshold, const i64* orders,
                              ix length, u64* table) {
  ix words = (length - 1) / WORD + 1, problem = block_index() / (words * words);
  ix down = block_index() / words % words, across = block_index() % words;
  const i64* order = orders + problem * length;
  if (across > down || !passes(problem, order[down * WORD])) return;
  Box* rivals = reinterpret_cast<Box*>(shared_memory());
  ix rank = down * WORD + thread_index(), rival = across * WORD + thread_index();
  if (rival < length) rivals[thread_index()] = box(problem, order[rival]);
  barrier();
  if (rank >= length) return;
  Box own = box(problem, order[rank]);
  u64 bits = 0;
  for (int i = 0; i < smaller(WORD, rank - across * WORD); i++)
    bits |= (u64)(overlap_of(rivals[i], own) > threshold) << i;
  table[(problem * length + rank) * words + across] = bits;
}

struct SweepMemory {
  char scan[SCAN_BYTES];
  Box boxes[WORD];
  // For each box of the word: the better ones in the word that would suppress it, and its own bit
  // if a box of an earlier word has.
  u64 rivals[WORD];
  u64 chosen[1]; // With a table, one for each word.
};

DEVICE u64 choose_in_word(const u64* rivals) {
  u64 chosen = 0;
  UNROLL for (int i = 0; i < WORD; i++)
    if (!(rivals[i] & (chosen | 1ull << i))) chosen |= 1ull << i;
  return chosen;
}

// A block writes the indices of the first `limit` boxes that one problem keeps, then -1. Without a
// `table` it tests each box against those kept, which it collects in `kept_boxes`.
template <int THREADS, class BoxAt, class Passes>
DEVICE void sweep(BoxAt box, Passes passes, float threshold, const i64* orders, ix length,
                  const u64* table, Box* kept_boxes, ix limit, i32* kept) {
  constexpr int THREADS_PER_BOX = THREADS / WORD;
  SweepMemory& shared = *reinterpret_cast<SweepMemory*>(shared_memory());
  u64* chosen = shared.chosen;
  ix problem = block_index(), words = (length - 1) / WORD + 1, passing = 0, count = 0;
  int own = thread_index() / THREADS_PER_BOX, lane = thread_index() % THREADS_PER_BOX;
  kept += problem * limit;
  if (!table) kept_boxes += problem * limit;
  for (ix i = thread_index(); i < length; i += THREADS)
    passing += passes(problem, i);
  passing = block_sum<THREADS>(passing).total;

  for (ix word = 0; word * WORD < passing && count < limit; word++) {
    ix rank = word * WORD + own;
    bool out = rank >= passing;
    ix index = out ? 0 : orders[problem * length + rank];
    u64 rivals = 0;
    Box mine = {};
    if (!table) {
      if (lane == 0) shared.boxes[own] = box(problem, index);
      barrier();
      mine = shared.boxes[own];
      for (ix i = lane; i < count && !out; i += THREADS_PER_BOX)
        out = overlap_of(kept_boxes[i], mine) > threshold;
      for (int i = lane; i < own; i += THREADS_PER_BOX)
        rivals |= (u64)(overlap_of(shared.boxes[i], mine) > threshold) << i;
    } else if (!out) {
      const u64* row = table + (problem * length + rank) * words;
      rivals = row[word];
      _Pragma("unroll 4") for (ix i = lane; i < word; i += THREADS_PER_BOX) out |=
          (row[i] & chosen[i]) != 0;
    }
    rivals =
        all_reduce<THREADS_PER_BOX>(rivals | (u64)out << own, [](u64 a, u64 b) { return a | b; });
    if (lane == 0) shared.rivals[own] = rivals;
    barrier();
    u64& bits = chosen[table ? word : 0];
    if (thread_index() == 0) bits = choose_in_word(shared.rivals);
    barrier();
    ix place = count + popcount(bits & ((1ull << own) - 1));
    if (lane == 0 && (bits >> own & 1) && place < limit) {
      kept[place] = index;
      if (!table) kept_boxes[place] = mine;
    }
    count += popcount(bits);
  }
  for (ix i = count + thread_index(); i < limit; i += THREADS)
    kept[i] = -1;
}
