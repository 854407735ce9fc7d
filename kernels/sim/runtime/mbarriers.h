// mbarriers and setmaxnreg, from the PTX ISA: the instructions at which a warp waits for others.
#pragma once

#include "sim/runtime/instructions.h"

namespace sim {

// A phase completes when `arrivals` threads have arrived and every expected byte has been copied.
struct Mbarrier {
  const u64* address;
  int rank;
  int arrivals, pending_arrivals, pending_bytes;
  int creator;      // a warp
  u32 created_at;   // in that warp's clock entry
  u32 phases;       // completed
  u32 remote_until; // the number of phases that holds every arrival and copy from other blocks
  Clock gathered, completed;
};

static std::vector<Mbarrier> mbarriers;

static int clock_entry(const Mbarrier& barrier) { return MAX_WARPS + (&barrier - &mbarriers[0]); }

// The mbarrier of a block of the cluster, from the address that it has in the current block.
static Mbarrier& mbarrier_at(const u64* address, int rank) {
  for (Mbarrier& barrier : mbarriers) {
    if (barrier.address != address + (rank - current->rank) * (MAX_SHARED_BYTES / 8)) continue;
    if (own_clock()[barrier.creator] < barrier.created_at) break;
    if (rank != current->rank) barrier.remote_until = barrier.phases + 1;
    return barrier;
  }
  trap("uses an mbarrier of the cluster's block %d without a barrier after its mbarrier.init",
       rank);
}

static void complete_if_done(Mbarrier& barrier) {
  if (barrier.pending_arrivals || barrier.pending_bytes) return;
  barrier.pending_arrivals = barrier.arrivals;
  barrier.gathered[clock_entry(barrier)] = ++barrier.phases;
  barrier.completed = barrier.gathered;
}

static void arrive(Mbarrier& barrier, int expected_bytes) {
  if (!barrier.pending_arrivals) trap("arrives at an mbarrier whose phase has all its arrivals");
  barrier.pending_bytes += expected_bytes;
  barrier.pending_arrivals--;
  publish_to(barrier.gathered);
  complete_if_done(barrier);
}

// A block's shared memory is gone when it ends, so it must wait for all that others send to it.
static void require_remote_accesses_awaited() {
  for (const Mbarrier& barrier : mbarriers) {
    current = block_threads(barrier.rank);
    u32 seen = 0;
    for (int first = 0; first < launch.threads; first += 32)
      seen = std::max(seen, clocks[warp_number(current[first])][clock_entry(barrier)]);
    if (seen < barrier.remote_until)
      trap("ends while another block of its cluster may still use one of its mbarriers");
  }
}

struct AwaitPhase {
  static constexpr const char* NAME = "mbarrier.try_wait";
  const u64* address;
  u32 parity;

  static bool is_ready(Thread* lanes) {
    const AwaitPhase& first = operands_of<AwaitPhase>(*lanes);
    return mbarrier_at(first.address, lanes->rank).phases % 2 != first.parity;
  }

  static void execute(Thread* lanes) {
    const AwaitPhase& first = operands_of<AwaitPhase>(*lanes);
    for (int lane = 1; lane < 32; lane++) {
      const AwaitPhase& own = operands_of<AwaitPhase>(lanes[lane]);
      if (own.address != first.address || own.parity != first.parity)
        trap("is at mbarrier.try_wait, whose lanes name other phases");
    }
    own_clock().merge(mbarrier_at(first.address, lanes->rank).completed);
  }
};

// Each warp starts with an equal share of the registers, and takes only what others have given up.
static int registers_gained[MAX_WARPS];

struct SetRegisters {
  static constexpr const char* NAME = "setmaxnreg";
  int registers;

  static int gain(Thread* lanes) {
    return operands_of<SetRegisters>(*lanes).registers - 65536 / launch.threads / 8 * 8;
  }

  static bool is_ready(Thread* lanes) {
    int total = gain(lanes) - registers_gained[warp_number(*lanes)];
    for (int first = 0; first < launch.threads; first += 32)
      total += registers_gained[warp_number(block_threads(lanes->rank)[first])];
    return total <= 0;
  }

  static void execute(Thread* lanes) { registers_gained[warp_number(*lanes)] = gain(lanes); }
};

static void forget_mbarriers() {
  mbarriers.clear();
  clocks_run = false;
  memset(registers_gained, 0, sizeof registers_gained);
}

void mbarrier_init(u64* address, int arrivals) {
  if (!is_shared(address, 8)) trap("gives mbarrier.init an address outside shared memory");
  check<8, Access::write>(address);
  if (mbarriers.size() == MAX_MBARRIERS) trap("makes more mbarriers than the simulator holds");
  if (!clocks_run) start_clocks();
  int warp = warp_number(*current);
  mbarriers.push_back({address, current->rank, arrivals, arrivals, 0, warp, own_clock()[warp]});
}

void mbarrier_arrive_expect_tx(u64* address, int bytes) {
  arrive(mbarrier_at(address, current->rank), bytes);
}

void mbarrier_arrive_at(u64* address, int rank) { arrive(mbarrier_at(address, rank), 0); }

void mbarrier_wait(u64* address, int parity) {
  issue<AwaitPhase, AwaitPhase::is_ready>({address, static_cast<u32>(parity)});
}

void setmaxnreg(int registers) { issue<SetRegisters, SetRegisters::is_ready>({registers}); }

} // namespace sim
