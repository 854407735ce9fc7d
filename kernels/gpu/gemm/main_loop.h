// The main loops: they take a block's tile along K, and overlap the loads with the multiplications.
//
// Each has a ring of STAGES K tiles in shared memory, which all the block's threads both fill and
// multiply. Where B is a weight, no earlier kernel writes it, so its first tiles are loaded before
// the grid dependency sync.
#pragma once

#include "gpu/gemm/mma.h"
#include "gpu/gemm/tile_loader.h"
#include "gpu/gemm/tile_scheduler.h"

// The part of the block's tile that a warp or a warpgroup computes, and the thread's place in it.
template <class Config, int THREADS> struct WarpPosition {
  u32 lane, warp;
  int column, row, k_slice;

  DEVICE WarpPosition()
      : lane((u32)thread_index() % THREADS), warp((u32)thread_index() / THREADS),
        column(warp % Config::WARPS_N * (Config::TILE_N / Config::WARPS_N)),
        row(warp / Config::WARPS_N % Config::WARPS_M * (Config::TILE_M / Config::WARPS_M)),
        k_slice(warp / (Config::WARPS_N * Config::WARPS_M)) {}
};

// A block's share of the work: its tile of an m x n result, over `k_tiles` K tiles from
// `first_k_tile` on. The 16-byte chunks of K from `end_chunk` on count as zeros.
struct BlockWork {
  TileCoordinate tile;
  int m, n;
  int first_k_tile, k_tiles, end_chunk;
};

// The stage of the ring that a step uses. It has the rows of A and then those of B.
template <class Config, class T> struct Stage {
  typedef SharedTile<T, Config::TILE_K_BYTES> Tile;
  Tile a, b;

  DEVICE explicit Stage(u32 step)
      : a(Tile{shared_memory()}.from_row(step % Config::MainLoop::STAGES *
                                         (Config::TILE_M + Config::TILE_N))),
        b(a.from_row(Config::TILE_M)) {}

  template <class Warp, class Mma> DEVICE void multiply(const Warp& warp, Mma& mma) const {
    constexpr int WARP_K = Tile::K / Config::WARPS_K;
    mma.template multiply_add<WARP_K>(a.from_row(warp.row), b.from_row(warp.column),
                                      warp.k_slice * WARP_K, warp.lane);
  }
};

// A main loop may add PRODUCER_THREADS to the block, which hold no accumulators.
struct DenseMainLoop {
  static constexpr int PRODUCER_THREADS = 0;
  template <class Config, class B>
  static constexpr int STAGE_BYTES = (Config::TILE_M + Config::TILE_N) * Config::TILE_K_BYTES;
};

// For cards with asynchronous copies, which run several K tiles ahead.
//
// MMA_IN_FLIGHT is the number of asynchronous MMA groups that may be outstanding when the next K
// tile starts. Each holds one stage, so the loaders run `STAGES - 1 - MMA_IN_FLIGHT` tiles ahead.
template <int STAGES_, int MMA_IN_FLIGHT> struct Multistage : DenseMainLoop {
  static constexpr int STAGES = STAGES_, AHEAD = STAGES - 1 - MMA_IN_FLIGHT;

  template <class Config, bool B_IS_WEIGHT, class A, class B, class Warp, class Mma, class Epilogue>
  static DEVICE void run(const A& a, const B& b, BlockWork work, const Warp& warp, Mma& mma,
                         Epilogue& epilogue) {
    typedef Stage<Config, typename A::Element> StageOf;
    constexpr int THREADS = Config::WARPS * Mma::THREADS, ROW_BYTES = Config::TILE_K_BYTES;
    TileCoordinate tile = work.tile;
    TileLoader<Config::TILE_M, ROW_BYTES, THREADS, A> a_loader(a, tile.batch, tile.row, work.m);
    TileLoader<Config::TILE_N, ROW_BYTES, THREADS, B> b_loader(b, tile.batch, tile.column, work.n);
    auto load_a = [&](int step) {
      a_loader.load(a, StageOf(step).a, work.first_k_tile + step, work.end_chunk);
    };
    auto load_b = [&](int step) {
      b_loader.load(b, StageOf(step).b, work.first_k_tile + step, work.end_chunk);
    };

    if (!B_IS_WEIGHT) grid_dependency_sync();
    ROLLED for (int step = 0; step < smaller(AHEAD, work.k_tiles); step++)
      load_b(step);
    if (B_IS_WEIGHT) grid_dependency_sync();
    ROLLED for (int step = 0; step < AHEAD; step++) {
      if (step < work.k_tiles) load_a(step);
      copy_commit();
    }
    epilogue.load_early();

    ROLLED for (int step = 0; step < work.k_tiles; step++) {
      auto refill = [&] {
        if (step + AHEAD < work.k_tiles) load_a(step + AHEAD), load_b(step + AHEAD);
        copy_commit();
      };
      copy_wait<AHEAD - 1>();
      Mma::fence_tiles();
      barrier();
      if (!Mma::ASYNCHRONOUS) refill();
      StageOf(step).multiply(warp, mma);
      if (Mma::ASYNCHRONOUS) refill();
      mma.template wait<MMA_IN_FLIGHT>();
    }
    mma.template wait<0>();
  }
};

// For cards without asynchronous copies. The next K tile is on its way to registers while this one
// is multiplied, so a load has a whole step in which to arrive. A second stage saves one of the two
// barriers of a step, and more would gain nothing.
template <int STAGES_> struct RegisterPrefetch : DenseMainLoop {
  static constexpr int STAGES = STAGES_;

  template <class Config, bool B_IS_WEIGHT, class A, class B, class Warp, class Mma, class Epilogue>
  static DEVICE void run(const A& a, const B& b, BlockWork work, const Warp& warp, Mma& mma,
                         Epilogue& epilogue) {
    constexpr int THREADS = Config::WARPS * Mma::THREADS, ROW_BYTES = Config::TILE_K_BYTES;
    auto [batch, row, column] = work.tile;
    PrefetchingTileLoader<Config::TILE_M, ROW_BYTES, THREADS, A> a_loader(a, batch, row, work.m);
    PrefetchingTileLoader<Config::TILE_N, ROW_BYTES, THREADS, B> b_loader(b, batch, column, work.n);

    if (!B_IS_WEIGHT) grid_dependency_sync();
    b_loader.fetch(b, work.first_k_tile, work.end_chunk);
    if (B_IS_WEIGHT) grid_dependency_sync();
    a_loader.fetch(a, work.first_k_tile, work.end_chunk);
    epilogue.load_early();

    ROLLED for (int step = 0; step < work.k_tiles; step++) {
      Stage<Config, typename A::Element> stage(step);
      if (STAGES == 1) shared_barrier();
      b_loader.store(stage.b);
      a_loader.store(stage.a);
      // The last step fetches past the end, which touches no memory and saves a branch.
      b_loader.fetch(b, work.first_k_tile + step + 1, work.end_chunk);
      a_loader.fetch(a, work.first_k_tile + step + 1, work.end_chunk);
      // Left to itself, the compiler saves registers by moving the loads below the MMAs.
      scheduling_barrier();
      shared_barrier();
      stage.multiply(warp, mma);
      scheduling_barrier();
    }
  }
};
