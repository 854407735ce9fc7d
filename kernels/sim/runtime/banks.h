// Counts bank conflicts in the LDS of CDNA 1 to 3, by the rules in Composable Kernel's
// "Understanding AMD GPU LDS and Bank Conflicts".
//
// There are 32 banks of 4 bytes. An instruction serves its lanes in phases of 128 bytes. A phase
// takes one cycle, and one more for each further word that its lanes want from the busiest bank.
#pragma once

#include <set>

#include "sim/runtime/memory.h"

namespace sim {

constexpr int BANKS = 32, MAX_LANES = 64;

struct LdsCycles {
  u64 needed, lost_to_conflicts;
};
static_assert(sizeof(LdsCycles) == 16 && offsetof(LdsCycles, lost_to_conflicts) == 8,
              "compiler/runtime/sim.py has this layout too");

struct LdsAccess {
  int offset, bytes;
  Access access;
};

static LdsCycles* lds_cycles; // null unless they are being counted
// What each lane has done since its warp last met. The n-th of each are taken for one instruction.
static std::vector<LdsAccess> lds_accesses[MAX_LANES];

static void start_counting(LdsCycles* into) {
  lds_cycles = into;
  for (auto& of_lane : lds_accesses)
    of_lane.clear();
}

// A phase is consecutive lanes, except that ds_read_b128 pairs lanes 0 to 3 with 20 to 23, lanes 4
// to 7 with 16 to 19, and likewise in each 32.
static int phase_of(int lane, const LdsAccess& access) {
  if (access.bytes < 16 || access.access == Access::write)
    return lane * std::max(access.bytes, 4) / (4 * BANKS);
  return lane / 32 * 4 + (lane % 16 / 4 ^ lane / 16 % 2);
}

static void count_bank_conflicts() {
  for (unsigned n = 0; lds_cycles; n++) {
    std::map<int, std::array<std::set<int>, BANKS>> words; // by phase and bank
    for (int lane = 0; lane < MAX_LANES; lane++) {
      if (n >= lds_accesses[lane].size()) continue;
      const LdsAccess& each = lds_accesses[lane][n];
      for (int word = each.offset / 4; word * 4 < each.offset + each.bytes; word++)
        words[phase_of(lane, each)][word % BANKS].insert(word);
    }
    if (words.empty()) return start_counting(lds_cycles);
    for (const auto& [phase, banks] : words) {
      std::size_t busiest = 0;
      for (const auto& bank : banks)
        busiest = std::max(busiest, bank.size());
      lds_cycles->needed++;
      lds_cycles->lost_to_conflicts += busiest - 1;
    }
  }
}

void note_lds_access(const void* address, int bytes, Access access) {
  if (!lds_cycles) return;
  int offset = static_cast<const char*>(address) - shared;
  lds_accesses[current->index % launch.entry->warp_size].push_back({offset, bytes, access});
}

} // namespace sim
