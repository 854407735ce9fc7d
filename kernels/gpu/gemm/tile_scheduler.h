// The tile scheduler: says which tile of the result a block computes.
#pragma once

#include "gpu/gpu.h"

// The batch of a tile, and its first row and column.
struct TileCoordinate {
  int batch, row, column;
};

// One tile for each block, in row-major order. Neighbouring blocks then share their rows of A.
template <int TILE_M, int TILE_N> struct RowMajorTile : TileCoordinate {
  DEVICE RowMajorTile(int m, int n) {
    u32 tiles_n = (u32)(n + TILE_N - 1) / TILE_N, tiles_m = (u32)(m + TILE_M - 1) / TILE_M;
    u32 block = block_index();
    column = block % tiles_n * TILE_N;
    row = block / tiles_n % tiles_m * TILE_M;
    batch = block / tiles_n / tiles_m;
  }
};
