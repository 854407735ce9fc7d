// The tile loader: copies tiles of an operand from global to shared memory.
#pragma once

#include "gpu/gemm/operand.h"
#include "gpu/gemm/shared_tile.h"

// One thread's part in loading ROWS rows: the same 16-byte chunk of every few rows. The rows' places
// are computed once, so that each K tile costs only the place of one chunk.
template <int ROWS, int ROW_BYTES, int THREADS, class Source> struct TileLoader {
  static constexpr int CHUNKS = ROW_BYTES / 16, ROWS_PER_PASS = THREADS / CHUNKS;
  static constexpr int PASSES = (ROWS + ROWS_PER_PASS - 1) / ROWS_PER_PASS;
  typename Source::Position rows[PASSES];

  // The operand has `count` rows. Rows past its end repeat the last, and their results are dropped.
  DEVICE TileLoader(const Source& source, int batch, int first, int count) {
    UNROLL for (int i = 0; i < PASSES; i++) {
      int row = first + i * ROWS_PER_PASS + (u32)thread_index() / CHUNKS;
      rows[i] = source.of_row(batch, smaller(row, count - 1));
    }
  }

  // Starts the copy of one K tile. K has `chunks` chunks; past them, and in padding, it gives zeros.
  template <class Tile>
  DEVICE void load(const Source& source, Tile tile, int k_tile, int chunks) const {
    u32 slot = (u32)thread_index() % CHUNKS, row = (u32)thread_index() / CHUNKS;
    int chunk = k_tile * CHUNKS + slot;
    auto k = source.of_chunk(chunk);
    UNROLL for (int i = 0; i < PASSES; i++) {
      bool valid = chunk < chunks;
      UNROLL for (int axis = 0; axis < Source::PADDED_AXES; axis++)
        valid &= (u32)(rows[i].at[axis] + k.at[axis]) < (u32)source.sizes.at[axis];
      if (ROWS % ROWS_PER_PASS == 0 || row + i * ROWS_PER_PASS < ROWS)
        copy16(tile.at(row + i * ROWS_PER_PASS, slot * Tile::CHUNK),
               source.data + (rows[i].offset + k.offset), valid);
    }
  }
};
