// The tile scheduler: says which tile of the result a block computes.
#pragma once

#include "gpu/gpu.h"

struct TileCoordinate {
  int batch, row, column;
};

// The place of the tile with this index, counted in tiles. A batch is `down` tiles by `across`.
//
// The order goes down a band of BAND rows before it moves one column to the right. So the tiles in
// flight form a rough square, and most of what they load of A and B is already in L2.
template <u32 BAND> DEVICE TileCoordinate banded_order(u32 index, u32 down, u32 across) {
  u32 batch = index / (down * across), in_batch = index % (down * across);
  u32 band = in_batch / (BAND * across), in_band = in_batch % (BAND * across);
  // The last band may be lower than the others. Each divisor is a constant if M is.
  u32 last_height = (down - 1) % BAND + 1;
  bool is_last = (band + 1) * BAND >= down;
  u32 column = is_last ? in_band / last_height : in_band / BAND;
  u32 row = band * BAND + in_band - column * (is_last ? last_height : BAND);
  return {int(batch), int(row), int(column)};
}

// One tile for each block. A card with several DIES, each with an L2 cache of its own, deals blocks
// to them in turn. The blocks of a die then take consecutive tiles, so that they share operands.
template <int BAND, int DIES> struct TileScheduler {
  // The tile's batch, and its first row and column.
  template <int TILE_M, int TILE_N> static DEVICE TileCoordinate tile(int m, int n) {
    u32 down = u32(m + TILE_M - 1) / TILE_M, across = u32(n + TILE_N - 1) / TILE_N;
    u32 die = (u32)block_index() % DIES, blocks = block_count();
    u32 first_of_die = die * (blocks / DIES) + smaller(die, blocks % DIES);
    TileCoordinate at = banded_order<BAND>(first_of_die + (u32)block_index() / DIES, down, across);
    return {at.batch, at.row * TILE_M, at.column * TILE_N};
  }
};
