// Running reductions: over a block's threads, along rows, and to find where a mask is true.
#pragma once

#include "gpu/gpu.h"

template <class T> struct Scanned {
  T before; // of the threads before this one
  T total;
};

template <class T, class Combine> DEVICE T warp_scan(T x, Combine combine) {
  int lane = thread_index() % WARP_SIZE;
  UNROLL for (int step = 1; step < WARP_SIZE; step *= 2) {
    T earlier = shuffle(x, (lane - step) & (WARP_SIZE - 1));
    if (lane >= step) x = combine(earlier, x);
  }
  return x;
}

// The whole block calls it. It uses the first SCAN_BYTES of shared memory, and ends with a barrier.
constexpr int SCAN_BYTES = 256;

template <int THREADS, class T, class Combine>
DEVICE Scanned<T> block_scan(T x, T nothing, Combine combine) {
  constexpr int WAVES = THREADS / WARP_SIZE;
  T* totals = reinterpret_cast<T*>(shared_memory());
  int lane = thread_index() % WARP_SIZE, warp = thread_index() / WARP_SIZE;
  T through = warp_scan(x, combine);
  if (lane == WARP_SIZE - 1) totals[warp] = through;
  barrier();
  T warps = warp_scan(lane < WAVES ? totals[lane] : nothing, combine);
  barrier();
  T outside = shuffle(warps, (warp - 1) & (WARP_SIZE - 1));
  T inside = shuffle(through, (lane - 1) & (WARP_SIZE - 1));
  return {combine(warp ? outside : nothing, lane ? inside : nothing), shuffle(warps, WAVES - 1)};
}

template <int THREADS> DEVICE Scanned<int> block_sum(int x) {
  return block_scan<THREADS>(x, 0, [](int a, int b) { return a + b; });
}

// A block's part of rows that are each cut into segments.
struct Segment {
  ix row, number, first, count;

  DEVICE Segment(ix length, ix each) {
    ix segments = (length - 1) / each + 1;
    row = block_index() / segments, number = block_index() % segments;
    first = number * each, count = smaller(each, length - first);
  }
};

template <int THREADS, class T, class Load, class Combine>
DEVICE void total_segments(Load load, Combine combine, T nothing, ix length, ix each, T* totals) {
  Segment part(length, each);
  T total = nothing;
  _Pragma("unroll 4") for (ix i = thread_index(); i < part.count; i += THREADS) total =
      combine(total, load(part.row, part.first + i));
  total = all_reduce<THREADS>(total, combine);
  if (thread_index() == 0) totals[block_index()] = total;
}

// `totals` is from `total_segments`, and is not read where a row is one segment.
template <int THREADS, class T, class Load, class Combine, class Store>
DEVICE void scan_segments(Load load, Combine combine, T nothing, ix length, ix each,
                          const T* totals, Store store) {
  constexpr int RUN = 4;
  Segment part(length, each);
  T carry = nothing;
  if (part.number > 0) {
    for (ix i = thread_index(); i < part.number; i += THREADS)
      carry = combine(carry, totals[block_index() - part.number + i]);
    carry = all_reduce<THREADS>(carry, combine);
  }
  for (ix start = 0; start < part.count; start += THREADS * RUN) {
    ix at = start + thread_index() * RUN;
    T through[RUN], sum = nothing;
    UNROLL for (int i = 0; i < RUN; i++) {
      if (at + i < part.count) sum = combine(sum, load(part.row, part.first + at + i));
      through[i] = sum;
    }
    Scanned<T> scanned = block_scan<THREADS>(sum, nothing, combine);
    T before = combine(carry, scanned.before);
    UNROLL for (int i = 0; i < RUN; i++)
      if (at + i < part.count) store(part.row, part.first + at + i, combine(before, through[i]));
    carry = combine(carry, scanned.total);
  }
}

// Writes the positions at which a mask is true. A block has a tile of 32 elements a thread.
// `bits(run)` gives LANES neighbouring elements, and `count(tile)` how many of a tile's are true.
template <int THREADS, int LANES, class Bits, class Count>
DEVICE void compact(Bits bits, Count count, ix runs, i64* positions) {
  constexpr int RUNS = 32 / LANES;
  if (count(block_index()) == 0) return;
  int earlier = 0;
  for (ix tile = thread_index(); tile < block_index(); tile += THREADS)
    earlier += count(tile);

  ix first = (block_index() * THREADS + thread_index()) * RUNS;
  u32 word = 0;
  _Pragma("unroll 8") for (int i = 0; i < RUNS; i++) if (first + i < runs) word |= bits(first + i)
                                                                                   << i * LANES;
  ix place = block_sum<THREADS>(earlier).total;
  place += block_sum<THREADS>(popcount(word)).before;

  // The warp writes each lane's word together, so that its stores are neighbours.
  int lane = thread_index() % WARP_SIZE;
  for (u64 left = ballot(word != 0); left; left &= left - 1) {
    int owner = popcount(~left & (left - 1));
    u64 theirs = shuffle(word, owner);
    ix at = shuffle(place, owner) + popcount(theirs & ((1ull << lane) - 1));
    if (theirs >> lane & 1) positions[at] = (i64)first * LANES + (owner - lane) * 32 + lane;
  }
}
