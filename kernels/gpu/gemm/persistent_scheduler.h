// The tile scheduler of a persistent kernel, whose blocks each compute one tile after another.
#pragma once

#include "gpu/gemm/tile_scheduler.h"

// A tile's place along M or N, where the matrix has `size` rows or columns.
//
// TMA takes several times longer to fill a row outside the tensor with zeros than to copy one. So a
// tile that would reach past the edge is moved back, and overlaps its neighbour. Both store the
// same bits there. Only a tile that is larger than the whole matrix has rows or columns outside it.
template <int TILE> struct TileRange {
  int size, start;

  DEVICE TileRange(int size, int wanted)
      : size(size), start(size < TILE ? 0 : smaller(wanted, size - TILE)) {}

  DEVICE bool contains(int at) const { return size >= TILE || at < size; }
  DEVICE int clamp(int at) const { return size >= TILE ? at : smaller(at, size - 1); }
};

// A cluster of CLUSTER_M x CLUSTER_N blocks computes as many neighbouring tiles. Clusters take
// their work in `banded_order`.
template <int TILE_M, int TILE_N, int CLUSTER_M, int CLUSTER_N> struct PersistentTileScheduler {
  static constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
  static constexpr int SPAN_M = TILE_M * CLUSTER_M, SPAN_N = TILE_N * CLUSTER_N;
  static constexpr u32 BAND = 2048 / SPAN_M;

  struct WorkTile {
    int batch;
    TileRange<TILE_M> rows;
    TileRange<TILE_N> columns;
  };

  int m, n;
  u32 down, across, count; // in clusters' worth of tiles

  DEVICE PersistentTileScheduler(int batches, int m, int n)
      : m(m), n(n), down(u32(m + SPAN_M - 1) / SPAN_M), across(u32(n + SPAN_N - 1) / SPAN_N),
        count(batches * down * across) {}

  // This block's tiles have the indices first(), first() + stride(), and so on, below `count`.
  static DEVICE u32 first() { return (u32)block_index() / CLUSTER; }
  static DEVICE u32 stride() { return (u32)block_count() / CLUSTER; }
  static DEVICE int rank_m() { return (u32)block_index() % CLUSTER_M; }
  static DEVICE int rank_n() { return (u32)block_index() / CLUSTER_M % CLUSTER_N; }

  DEVICE WorkTile tile(u32 index) const {
    TileCoordinate at = banded_order<BAND>(index, down, across);
    return {at.batch,
            {m, at.row * SPAN_M + rank_m() * TILE_M},
            {n, at.column * SPAN_N + rank_n() * TILE_N}};
  }
};
