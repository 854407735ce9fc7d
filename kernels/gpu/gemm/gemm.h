// Matmul and implicit-GEMM convolution. This file only joins the layers: tile scheduler, tile
// loader, main loop, MMA and epilogue. A new instruction or pipeline replaces one of them.
#pragma once

#include "gpu/gemm/epilogue.h"
#include "gpu/gemm/main_loop.h"

// A block computes a TILE_M x TILE_N tile of the result, and takes TILE_K_BYTES of K in each step.
// Its warps, or its warpgroups if the MMA needs them, lie WARPS_M x WARPS_N over the tile. WARPS_K
// such sets each take a slice of every K tile, which gives the few blocks of a small GEMM more
// threads. See `main_loop.h` for MainLoop, `epilogue.h` for EPILOGUE_SLICES and `split_k.h` for
// K_SPLITS.
template <template <class, int, int> class MmaOf, int TILE_M_, int TILE_N_, int WARPS_M_,
          int WARPS_N_, int WARPS_K_, int TILE_K_BYTES_, class MainLoop_, int EPILOGUE_SLICES_,
          int K_SPLITS_>
struct GemmConfig {
  static constexpr int TILE_M = TILE_M_, TILE_N = TILE_N_, TILE_K_BYTES = TILE_K_BYTES_;
  static constexpr int WARPS_M = WARPS_M_, WARPS_N = WARPS_N_, WARPS_K = WARPS_K_;
  static constexpr int WARPS = WARPS_M * WARPS_N * WARPS_K;
  static constexpr int EPILOGUE_SLICES = EPILOGUE_SLICES_, K_SPLITS = K_SPLITS_;
  typedef MainLoop_ MainLoop;
  template <class T> using Mma = MmaOf<T, TILE_M / WARPS_M, TILE_N / WARPS_N>;
};

// `chunks` is K in 16-byte chunks, and LANES divides `n`. The launch has SHARED_BYTES.
template <class Config, class Scheduler, int LANES, bool B_IS_WEIGHT, int SHARED_BYTES, class A,
          class B, class Hook>
DEVICE void gemm(A a, B b, int m, int n, int chunks, Hook hook) {
  typedef typename Config::template Mma<typename A::Element> Mma;
  typedef typename AccumulatorOf<typename A::Element>::Type Accumulator;
  typedef typename Config::MainLoop MainLoop;
  constexpr int THREADS = Config::WARPS * Mma::THREADS + MainLoop::PRODUCER_THREADS;
  typedef StagedEpilogue<Config, Accumulator, THREADS, LANES, Hook> Epilogue;
  static_assert(MainLoop::STAGES * MainLoop::template STAGE_BYTES<Config, B> <= SHARED_BYTES);
  static_assert(Epilogue::BYTES <= SHARED_BYTES);
  constexpr u32 SPLITS = Config::K_SPLITS, CHUNKS = Config::TILE_K_BYTES / 16;

  // The scheduler and the hook count each split as a batch.
  TileCoordinate tile = Scheduler::template tile<Config::TILE_M, Config::TILE_N>(m, n);
  int k_tiles = (chunks + SPLITS * CHUNKS - 1) / (SPLITS * CHUNKS);
  int first_k_tile = tile.batch % SPLITS * k_tiles;
  int end_chunk = SPLITS == 1 ? chunks : smaller(chunks, (first_k_tile + k_tiles) * CHUNKS);
  TileCoordinate of_operands = {int(tile.batch / SPLITS), tile.row, tile.column};
  BlockWork work = {of_operands, m, n, first_k_tile, k_tiles, end_chunk};

  WarpPosition<Config, Mma::THREADS> warp;
  Mma mma;
  Epilogue epilogue(tile, m, n, hook);
  MainLoop::template run<Config, B_IS_WEIGHT>(a, b, work, warp, mma, epilogue);
  epilogue.run(warp, mma);
}
