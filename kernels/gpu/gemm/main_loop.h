// The main loop: takes a block's tile along K, and overlaps the loads with the multiplications.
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

// A ring of STAGES K tiles in shared memory, which all the block's threads both fill and multiply.
//
// MMA_IN_FLIGHT is the number of asynchronous MMA groups that may be outstanding when the next K tile
// starts. Each holds one stage, so the loaders run `STAGES - 1 - MMA_IN_FLIGHT` tiles ahead.
//
// `chunks` is K in 16-byte chunks. Where B is a weight, no earlier kernel writes it, so its first
// tiles are loaded before the grid dependency sync.
template <class Config, bool B_IS_WEIGHT, class A, class B, class Warp, class Mma>
DEVICE void multistage_main_loop(const A& a, const B& b, TileCoordinate tile, int m, int n,
                                 int chunks, const Warp& warp, Mma& mma) {
  typedef SharedTile<typename A::Element, Config::TILE_K_BYTES> Stage;
  constexpr int TILE_M = Config::TILE_M, TILE_N = Config::TILE_N, STAGES = Config::STAGES;
  constexpr int THREADS = Config::WARPS * Mma::THREADS;
  constexpr int CHUNKS = Config::TILE_K_BYTES / 16, WARP_K = Stage::K / Config::WARPS_K;
  constexpr int AHEAD = STAGES - 1 - Config::MMA_IN_FLIGHT;

  TileLoader<TILE_M, Config::TILE_K_BYTES, THREADS, A> a_loader(a, tile.batch, tile.row, m);
  TileLoader<TILE_N, Config::TILE_K_BYTES, THREADS, B> b_loader(b, tile.batch, tile.column, n);
  // A stage has the rows of A and then those of B.
  auto stage = [](u32 k_tile) {
    return Stage{shared_memory()}.from_row(k_tile % STAGES * (TILE_M + TILE_N));
  };
  int k_tiles = (u32)(chunks + CHUNKS - 1) / CHUNKS;

  if (!B_IS_WEIGHT) grid_dependency_sync();
  ROLLED for (int k_tile = 0; k_tile < smaller(AHEAD, k_tiles); k_tile++)
    b_loader.load(b, stage(k_tile).from_row(TILE_M), k_tile, chunks);
  if (B_IS_WEIGHT) grid_dependency_sync();
  ROLLED for (int k_tile = 0; k_tile < AHEAD; k_tile++) {
    if (k_tile < k_tiles) a_loader.load(a, stage(k_tile), k_tile, chunks);
    copy_commit();
  }

  ROLLED for (int k_tile = 0; k_tile < k_tiles; k_tile++) {
    auto refill = [&] {
      if (int next = k_tile + AHEAD; next < k_tiles) {
        a_loader.load(a, stage(next), next, chunks);
        b_loader.load(b, stage(next).from_row(TILE_M), next, chunks);
      }
      copy_commit();
    };
    copy_wait<AHEAD - 1>();
    Mma::fence_tiles();
    barrier();
    if (!Mma::ASYNCHRONOUS) refill();
    mma.template multiply_add<WARP_K>(stage(k_tile).from_row(warp.row),
                                      stage(k_tile).from_row(TILE_M + warp.column),
                                      warp.k_slice * WARP_K, warp.lane);
    if (Mma::ASYNCHRONOUS) refill();
    mma.template wait<Config::MMA_IN_FLIGHT>();
  }
  mma.template wait<0>();
}
