// A ring of shared-memory stages that a producer warp fills by TMA and consumer warps empty.
#pragma once

#ifdef FARM_SIMULATOR
#include "sim/tma.h"
#else
#include "arch/tma.h"
#endif
#include "gpu/gpu.h"

// A place in the ring. `phase` flips on each lap, and tells the laps of an mbarrier apart.
template <int STAGES> struct PipelineState {
  u32 stage = 0, phase = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
  DEVICE void advance(u32 stages) {
    phase ^= (stage + stages) / STAGES & 1;
    stage = (stage + stages) % STAGES;
  }
};

// The ring's mbarriers, in shared memory. The producer of each of the CLUSTER blocks writes part
// of the others' stages, so a stage is empty only once the consumers of every block have read it.
template <int STAGES, int CLUSTER> struct Pipeline {
  typedef PipelineState<STAGES> State;
  u64 full[STAGES], empty[STAGES];

  // One thread calls this before a barrier. `warps` consumer warps of a block read each stage,
  // and `producers` threads say that it is full.
  DEVICE void initialize(int warps, int producers = 1) {
    UNROLL for (int stage = 0; stage < STAGES; stage++) {
      isa::mbarrier_init(full + stage, producers);
      isa::mbarrier_init(empty + stage, warps * CLUSTER);
    }
  }

  DEVICE void producer_acquire(State at) { isa::mbarrier_wait(empty + at.stage, at.phase ^ 1); }

  // One thread announces how many bytes will fill the stage. Its copies name the returned mbarrier.
  DEVICE u64* producer_expect(State at, int bytes) {
    isa::mbarrier_arrive_expect_tx(full + at.stage, bytes);
    return full + at.stage;
  }

  // Keeps the block alive until the other blocks have made their last arrivals at its mbarriers.
  DEVICE void producer_tail(State at) {
    if constexpr (CLUSTER > 1) {
      ROLLED for (int i = 0; i < STAGES; i++, at.advance())
        producer_acquire(at);
    }
  }

  DEVICE void consumer_wait(State at) { isa::mbarrier_wait(full + at.stage, at.phase); }

  DEVICE void consumer_release(State at, int lane) {
    if constexpr (CLUSTER > 1) {
      if (lane < CLUSTER) isa::mbarrier_arrive_at(empty + at.stage, lane);
    } else {
      if (lane == 0) isa::mbarrier_arrive(empty + at.stage);
    }
  }
};

// Makes GROUPS warpgroups take turns, in the order of their numbers.
template <int GROUPS> struct OrderBarrier {
  u64 turn[GROUPS];

  DEVICE void initialize() {
    UNROLL for (int group = 0; group < GROUPS; group++)
      isa::mbarrier_init(turn + group, 4);
  }

  // `round` counts the turns that this warpgroup has already had.
  DEVICE void wait(int group, int round) {
    isa::mbarrier_wait(turn + group, (round ^ (group == 0)) & 1);
  }

  DEVICE void pass_on(int group, int lane) {
    if (lane == 0) isa::mbarrier_arrive(turn + (group + 1) % GROUPS);
  }
};
