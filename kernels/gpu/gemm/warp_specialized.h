// Hopper's persistent, warp-specialised GEMM. A producer warp loads K tiles by TMA, and runs ahead
// into the block's next output tile. Consumer warpgroups multiply by wgmma and run the epilogue.
#pragma once

#include "gpu/gemm/halo.h"
#include "gpu/gemm/persistent_scheduler.h"
#include "gpu/gemm/register_epilogue.h"
#include "gpu/gemm/tma_loader.h"
#include "gpu/gemm/warpgroup_mma.h"

// A block has CONSUMERS warpgroups that multiply. They are either cooperative, and split the rows
// of each TILE_M x TILE_N tile, or play PING_PONG: each has tiles of its own, and one runs its
// epilogue while the other has the tensor cores. The ring holds STAGES K tiles. Two blocks may form
// a cluster along M or along N, and then each loads half of the operand that they share, for both.
// `register_epilogue.h` explains RUN_N, PASS_N and UNROLL_PASSES, and `halo.h` explains Step.
template <int TILE_M_, int TILE_N_, int CONSUMERS_, bool PING_PONG_, int STAGES_, int CLUSTER_M_,
          int CLUSTER_N_, int RUN_N_, int PASS_N_, bool UNROLL_PASSES_, class Step_>
struct WarpSpecializedConfig {
  typedef Step_ Step;
  static constexpr int TILE_M = TILE_M_, TILE_N = TILE_N_, CONSUMERS = CONSUMERS_;
  static constexpr bool PING_PONG = PING_PONG_, UNROLL_PASSES = UNROLL_PASSES_;
  static constexpr int STAGES = STAGES_, RUN_N = RUN_N_, PASS_N = PASS_N_;
  static constexpr int CLUSTER_M = CLUSTER_M_, CLUSTER_N = CLUSTER_N_;

  static constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
  static constexpr int CONSUMERS_PER_TILE = PING_PONG ? 1 : CONSUMERS;
  static constexpr int CONSUMER_M = TILE_M / CONSUMERS_PER_TILE;
  // A stage has the tile of A, and then those of B. Each starts at a multiple of 1,024 bytes.
  static constexpr int A_BYTES = (TILE_M + Step::HALO) * Step::A_ROW_BYTES;
  static constexpr int B_START = (A_BYTES + 1023) / 1024 * 1024, B_BYTES = TILE_N * TMA_ROW_BYTES;
  static constexpr int STAGE_BYTES = B_START + Step::B_TILES * B_BYTES;
  // Several consumers need the producer's registers, which only a whole warpgroup can give up.
  // A multiprocessor has 512 for each thread of a warpgroup, to share among the groups.
  static constexpr bool REALLOCATES = CONSUMERS > 1;
  static constexpr int THREADS = 128 * CONSUMERS + (REALLOCATES ? 128 : 32);
  // With a halo the producer has more copies to start in each step, and needs more of them.
  static constexpr int PRODUCER_REGISTERS = Step::HALO > 0 && CONSUMERS == 2 ? 40 : 24;
  static constexpr int CONSUMER_REGISTERS = (512 - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;
  static_assert(CLUSTER_M == 1 || CLUSTER_N == 1, "a multicast goes to the whole cluster");

  typedef PersistentTileScheduler<TILE_M, TILE_N, CLUSTER_M, CLUSTER_N> Scheduler;

  struct SharedStorage {
    char stages[STAGES][STAGE_BYTES];
    Pipeline<STAGES, CLUSTER> pipeline;
    OrderBarrier<CONSUMERS> order;
  };
};

// `batches` products of [m, taps * channels] by [taps * channels, n]. RUN_N divides N.
// With a halo, `m` counts its rows too, and `taps` counts the steps' runs of taps.
struct ProblemShape {
  int batches, m, n, taps, channels;

  DEVICE int k_tiles() const { return taps * ((u32)(channels + TMA_TILE_K - 1) / TMA_TILE_K); }
};

template <class Config, class A, class B>
DEVICE void produce(typename Config::SharedStorage& shared, A a, B b, ProblemShape shape) {
  typedef typename Config::Step Step;
  constexpr int LOADED_BYTES = Config::A_BYTES + Step::B_TILES * Config::B_BYTES;
  typename Config::Scheduler scheduler(shape.batches, shape.m, shape.n);
  PipelineState<Config::STAGES> write;
  ROLLED for (u32 index = scheduler.first(); index < scheduler.count;
                  index += scheduler.stride()) {
    auto tile = scheduler.tile(index);
    auto load_a = a.template tile<Config::TILE_M, Config::CLUSTER_N>(tile.batch, tile.rows.start,
                                                                     scheduler.rank_n());
    auto load_b = b.template tile<Config::TILE_N, Config::CLUSTER_M>(tile.batch, tile.columns.start,
                                                                     scheduler.rank_m());
    ROLLED for (int tap = 0; tap < shape.taps; tap++) {
      ROLLED for (int channel = 0; channel < shape.channels; channel += TMA_TILE_K) {
        shared.pipeline.producer_acquire(write);
        if (isa::elect_one()) {
          u64* full = shared.pipeline.producer_expect(write, LOADED_BYTES);
          char* stage = shared.stages[write.stage];
          KTile at = {tap, channel, tap * Step::TAPS * shape.channels + channel};
          load_a(stage, full, at);
          UNROLL for (int i = 0; i < Step::B_TILES; i++) {
            load_b(stage + Config::B_START + i * Config::B_BYTES, full, at);
            at.k += Step::CHANNELS < TMA_TILE_K ? TMA_TILE_K : shape.channels;
          }
        }
        write.advance();
      }
    }
  }
  shared.pipeline.producer_tail(write);
}

template <class T, class Config, int LANES, class Hook>
DEVICE void consume(typename Config::SharedStorage& shared, int consumer, ProblemShape shape,
                    Hook hook) {
  typedef typename Config::Step Step;
  constexpr int TURNS = Config::CONSUMERS / Config::CONSUMERS_PER_TILE;
  typename Config::Scheduler scheduler(shape.batches, shape.m, shape.n);
  int thread = (u32)thread_index() % 128, lane = thread % 32, k_tiles = shape.k_tiles();
  int turn = Config::PING_PONG ? consumer : 0;
  int first_row = Config::PING_PONG ? 0 : consumer * Config::CONSUMER_M;
  PipelineState<Config::STAGES> read;
  read.advance(turn * k_tiles);

  u32 index = scheduler.first() + turn * scheduler.stride();
  ROLLED for (int round = 0; index < scheduler.count;
                  round++, index += TURNS * scheduler.stride()) {
    WarpgroupMma<T, Config::CONSUMER_M, Config::TILE_N> mma;
    if (Config::PING_PONG) shared.order.wait(consumer, round);
    // One K tile's MMAs stay in flight, so a stage is released one step after its last MMA.
    auto previous = read;
    ROLLED for (int k_tile = 0; k_tile < k_tiles; k_tile++) {
      shared.pipeline.consumer_wait(read);
      const char* a = shared.stages[read.stage] + first_row * Step::A_ROW_BYTES;
      const char* b = shared.stages[read.stage] + Config::B_START;
      mma.template multiply_add<2 * Step::K, Step::A_ROW_BYTES>(
          [=](int k) { return a + Step::offset_in_a(k / 2); },
          [=](int k) { return b + k / TMA_ROW_BYTES * Config::B_BYTES + k % TMA_ROW_BYTES; });
      mma.template wait<1>();
      if (k_tile > 0) shared.pipeline.consumer_release(previous, lane);
      previous = read;
      read.advance();
    }
    if (Config::PING_PONG) shared.order.pass_on(consumer, lane);
    read.advance((TURNS - 1) * k_tiles);

    auto tile = scheduler.tile(index);
    RegisterEpilogue<Config::CONSUMER_M, Config::TILE_N, Config::RUN_N, Config::PASS_N,
                     Config::UNROLL_PASSES, LANES, decltype(tile), Hook>
        epilogue(tile, first_row, thread, hook);
    mma.template wait<0>();
    shared.pipeline.consumer_release(previous, lane);
    epilogue.finish(mma);
  }
}

// The block is the consumer warpgroups and then the producer warp, or with REALLOCATES its whole
// warpgroup.
// A has the type T, and K must not be zero.
template <class T, class Config, int LANES, class A, class B, class Hook>
DEVICE void warp_specialized_gemm(A a, B b, ProblemShape shape, Hook hook) {
  auto& shared = *reinterpret_cast<typename Config::SharedStorage*>(shared_memory());
  // The shuffle tells the compiler that the lanes agree, so it can use uniform registers.
  int warp = shuffle((u32)thread_index() / 32, 0);
  if (thread_index() == 0) {
    isa::prefetch_tensor_map(a.map);
    isa::prefetch_tensor_map(b.map);
    shared.pipeline.initialize(4 * Config::CONSUMERS_PER_TILE);
    if (Config::PING_PONG) shared.order.initialize();
    fence_async_shared();
  }
  if constexpr (Config::CLUSTER > 1) isa::cluster_barrier();
  else barrier();
  grid_dependency_sync();

  if (warp >= 4 * Config::CONSUMERS) {
    if constexpr (Config::REALLOCATES) isa::setmaxnreg_decrease<Config::PRODUCER_REGISTERS>();
    if (warp == 4 * Config::CONSUMERS) produce<Config>(shared, a, b, shape);
  } else {
    if constexpr (Config::REALLOCATES) isa::setmaxnreg_increase<Config::CONSUMER_REGISTERS>();
    consume<T, Config, LANES>(shared, warp / 4, shape, hook);
  }
}
