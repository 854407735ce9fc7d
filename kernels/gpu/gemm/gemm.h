// Matmul and implicit-GEMM convolution. This file only joins the layers: tile scheduler, tile
// loader, main loop, MMA and epilogue. A new instruction or pipeline replaces one of them.
#pragma once

#include "gpu/gemm/epilogue.h"
#include "gpu/gemm/main_loop.h"

// A block computes a TILE_M x TILE_N tile of the result, and takes TILE_K_BYTES of K in each step.
// Its warps, or its warpgroups if the MMA needs them, lie WARPS_M x WARPS_N over the tile. WARPS_K
// such sets each take a slice of every K tile, which gives the few blocks of a small GEMM more
// threads. `main_loop.h` explains STAGES and MMA_IN_FLIGHT.
template <template <class, int, int> class MmaOf, int TILE_M_, int TILE_N_, int WARPS_M_,
          int WARPS_N_, int WARPS_K_, int TILE_K_BYTES_, int STAGES_, int MMA_IN_FLIGHT_>
struct GemmConfig {
  static constexpr int TILE_M = TILE_M_, TILE_N = TILE_N_, TILE_K_BYTES = TILE_K_BYTES_;
  static constexpr int WARPS_M = WARPS_M_, WARPS_N = WARPS_N_, WARPS_K = WARPS_K_;
  static constexpr int WARPS = WARPS_M * WARPS_N * WARPS_K;
  static constexpr int STAGES = STAGES_, MMA_IN_FLIGHT = MMA_IN_FLIGHT_;
  template <class T> using Mma = MmaOf<T, TILE_M / WARPS_M, TILE_N / WARPS_N>;
};

// `chunks` is K in 16-byte chunks, and LANES divides `n`. The launch has SHARED_BYTES.
template <class Config, int LANES, bool B_IS_WEIGHT, int SHARED_BYTES, class A, class B,
          class Epilogue>
DEVICE void gemm(A a, B b, int m, int n, int chunks, Epilogue epilogue) {
  typedef typename Config::template Mma<typename A::Element> Mma;
  typedef typename AccumulatorOf<typename A::Element>::Type Accumulator;
  constexpr int TILE_M = Config::TILE_M, TILE_N = Config::TILE_N, STRIDE = TILE_N + STAGING_PAD;
  static_assert(Config::STAGES * (TILE_M + TILE_N) * Config::TILE_K_BYTES <= SHARED_BYTES);
  static_assert(Config::WARPS_K * TILE_M * STRIDE * sizeof(Accumulator) <= SHARED_BYTES);

  RowMajorTile<TILE_M, TILE_N> tile(m, n);
  WarpPosition<Config, Mma::THREADS> warp;
  Mma mma;
  multistage_main_loop<Config, B_IS_WEIGHT>(a, b, tile, m, n, chunks, warp, mma);

  Accumulator* staged = reinterpret_cast<Accumulator*>(shared_memory());
  barrier();
  mma.store(staged + (warp.k_slice * TILE_M + warp.row) * STRIDE + warp.column, STRIDE, warp.lane);
  barrier();
  run_epilogue<TILE_M, TILE_N, Config::WARPS_K, Config::WARPS * Mma::THREADS, LANES>(staged, tile, m,
                                                                                     n, epilogue);
}
