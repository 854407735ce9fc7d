// Vector clocks, which tell whether a TMA copy is ordered with the other uses of its destination.
//
// The simulator does a copy at once, and then holds the kernel to the order that mbarriers promise.
// So a missing wait is a fault even where the order in which warps happen to run would hide it.
#pragma once

#include <algorithm>
#include <array>

#include "sim/runtime/block.h"

namespace sim {

constexpr int MAX_WARPS = MAX_THREADS / 32, MAX_MBARRIERS = 96;

// What is known to have happened. The first entries count the signals that each warp has given,
// and the others the phases that each mbarrier has completed.
struct Clock : std::array<u32, MAX_WARPS + MAX_MBARRIERS> {
  void merge(const Clock& other) {
    for (unsigned i = 0; i < size(); i++)
      (*this)[i] = std::max((*this)[i], other[i]);
  }
};

// The history of 128 bytes of shared memory.
struct Line {
  int filler;             // the clock entry of the mbarrier that the last copy here completes
  u32 filled_at;          // the value of that entry from which on the bytes may be used
  u32 used_at[MAX_WARPS]; // each warp's own entry, when it last used them
};
constexpr u32 STILL_IN_USE = ~0u;
constexpr int LINE_BYTES = 128;

static Clock clocks[MAX_WARPS];
static Line lines[MAX_CLUSTER][MAX_SHARED_BYTES / LINE_BYTES];
static bool clocks_run; // from a cluster's first mbarrier on

static int warp_number(const Thread& thread) { return (&thread - threads) / 32; }
static Clock& own_clock() { return clocks[warp_number(*current)]; }

static void start_clocks() {
  clocks_run = true;
  memset(lines, 0, launch.cluster * sizeof *lines);
  for (int warp = 0; warp < MAX_WARPS; warp++)
    clocks[warp] = {}, clocks[warp][warp] = 1;
}

// Passes on all that the current warp has done and seen so far.
static void publish_to(Clock& other) {
  other.merge(own_clock());
  own_clock()[warp_number(*current)]++;
}

// After a barrier, each of these threads knows what any of them knew.
static void join_clocks(const Thread* first, int count) {
  if (!clocks_run) return;
  int begin = warp_number(*first), end = warp_number(first[count - 1]) + 1;
  Clock all = {};
  for (int warp = begin; warp < end; warp++)
    all.merge(clocks[warp]);
  for (int warp = begin; warp < end; warp++)
    clocks[warp] = all, clocks[warp][warp]++;
}

// The current warp reads or writes this byte, or with `is_finished` off starts a wgmma that does.
static void note_use(u64 offset, bool is_finished = true) {
  Line& line = lines[current->rank][offset / LINE_BYTES];
  if (own_clock()[line.filler] < line.filled_at)
    trap("races: it uses byte %llu of shared memory without having waited for the TMA copy to it",
         offset);
  int warp = warp_number(*current);
  line.used_at[warp] = is_finished ? own_clock()[warp] : STILL_IN_USE;
}

// The current warp starts a copy to this line of a block.
static void note_copy(int rank, u64 offset, int filler, u32 filled_at) {
  Line& line = lines[rank][offset / LINE_BYTES];
  if (own_clock()[line.filler] < line.filled_at)
    trap("races: its TMA copy to byte %llu of shared memory may overtake an earlier one", offset);
  for (int warp = 0; warp < MAX_WARPS; warp++)
    if (line.used_at[warp] > own_clock()[warp])
      trap("races: its TMA copy overwrites byte %llu of shared memory, which the warp of thread %d "
           "may still be using",
           offset, threads[warp * 32].index);
  line.filler = filler;
  line.filled_at = filled_at;
}

} // namespace sim
