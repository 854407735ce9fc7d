// Vector clocks, which tell whether a TMA copy is ordered with the other uses of its destination.
//
// The simulator does a copy at once, and then holds the kernel to the order that mbarriers promise.
// So a missing wait is a fault even where the order in which waves happen to run would hide it.
#pragma once

#include <algorithm>
#include <array>

#include "sim/runtime/block.h"

namespace sim {

constexpr int MAX_WAVES = MAX_THREADS / 32, MAX_MBARRIERS = 96;

// What is known to have happened. The first entries count the signals that each wave has given,
// and the others the phases that each mbarrier has completed.
struct Clock : std::array<u32, MAX_WAVES + MAX_MBARRIERS> {
  void merge(const Clock& other) {
    for (unsigned i = 0; i < size(); i++) (*this)[i] = std::max((*this)[i], other[i]);
  }
};

// The history of 128 bytes of shared memory.
struct Line {
  int filler;             // the clock entry of the mbarrier that the last copy here completes
  u32 filled_at;          // the value of that entry from which on the bytes may be used
  u32 used_at[MAX_WAVES]; // each wave's own entry, when it last used them
};
constexpr u32 STILL_IN_USE = ~0u;
constexpr int LINE_BYTES = 128;

static Clock clocks[MAX_WAVES];
static Line lines[MAX_CLUSTER][MAX_SHARED_BYTES / LINE_BYTES];
static bool clocks_run; // from a cluster's first mbarrier on

static int wave_number(const Thread& thread) { return (&thread - threads) / 32; }
static Clock& own_clock() { return clocks[wave_number(*current)]; }

static void start_clocks() {
  clocks_run = true;
  memset(lines, 0, launch.cluster * sizeof *lines);
  for (int wave = 0; wave < MAX_WAVES; wave++) clocks[wave] = {}, clocks[wave][wave] = 1;
}

// Passes on all that the current wave has done and seen so far.
static void publish_to(Clock& other) {
  other.merge(own_clock());
  own_clock()[wave_number(*current)]++;
}

// After a barrier, each of these threads knows what any of them knew.
static void join_clocks(const Thread* first, int count) {
  if (!clocks_run) return;
  int begin = wave_number(*first), end = wave_number(first[count - 1]) + 1;
  Clock all = {};
  for (int wave = begin; wave < end; wave++) all.merge(clocks[wave]);
  for (int wave = begin; wave < end; wave++) clocks[wave] = all, clocks[wave][wave]++;
}

// The current wave reads or writes this byte, or with `is_finished` off starts a wgmma that does.
static void note_use(u64 offset, bool is_finished = true) {
  Line& line = lines[current->rank][offset / LINE_BYTES];
  if (own_clock()[line.filler] < line.filled_at)
    trap("races: it uses byte %llu of shared memory without having waited for the TMA copy to it",
         offset);
  int wave = wave_number(*current);
  line.used_at[wave] = is_finished ? own_clock()[wave] : STILL_IN_USE;
}

// The current wave starts a copy to this line of a block.
static void note_copy(int rank, u64 offset, int filler, u32 filled_at) {
  Line& line = lines[rank][offset / LINE_BYTES];
  if (own_clock()[line.filler] < line.filled_at)
    trap("races: its TMA copy to byte %llu of shared memory may overtake an earlier one", offset);
  for (int wave = 0; wave < MAX_WAVES; wave++)
    if (line.used_at[wave] > own_clock()[wave])
      trap("races: its TMA copy overwrites byte %llu of shared memory, which the wave of thread %d "
           "may still be using",
           offset, threads[wave * 32].index);
  line.filler = filler;
  line.filled_at = filled_at;
}

} // namespace sim
