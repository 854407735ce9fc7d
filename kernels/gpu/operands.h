// The operands of a matrix product, and how a block copies them into tiles.
#pragma once

#include "gpu/tiles.h"

// An element's place in an operand is the sum of two of these: its row's and its depth's. `at` is
// its index on the AXES on which it may lie in a convolution's padding.
template <class Offset, int AXES>
struct Place {
  Offset offset;
  int at[AXES + 1];
};

template <class T, int AXES, class Offset, class OfRow, class OfChunk>
struct Operand {
  typedef Place<Offset, AXES> Position;
  static constexpr int PADDED_AXES = AXES;
  const T* data;
  OfRow of_row;      // (batch, row) -> Place
  OfChunk of_chunk;  // the number of a 16-byte chunk of the depth -> Place
  Position sizes;
};

template <int AXES, class T, class Offset, class OfRow, class OfChunk>
DEVICE auto operand(const T* data, OfRow of_row, OfChunk of_chunk, Place<Offset, AXES> sizes) {
  return Operand<T, AXES, Offset, OfRow, OfChunk>{data, of_row, of_chunk, sizes};
}

// One thread's part in copying ROWS rows of an operand: the same chunk of every few rows.
template <int ROWS, int ROW_BYTES, int THREADS, class Source>
struct Copier {
  static constexpr int CHUNKS = ROW_BYTES / 16, AT_ONCE = THREADS / CHUNKS;
  static constexpr int PASSES = (ROWS + AT_ONCE - 1) / AT_ONCE;
  typename Source::Position rows[PASSES];

  // Rows past the end repeat the last one, and what is computed from them is dropped.
  DEVICE Copier(const Source& source, int batch, int first, int count) {
    UNROLL for (int i = 0; i < PASSES; i++) {
      int row = first + i * AT_ONCE + (u32)thread_index() / CHUNKS;
      rows[i] = source.of_row(batch, smaller(row, count - 1));
    }
  }

  // The depth has `chunks` chunks, and zeros follow them.
  template <class To>
  DEVICE void copy(const Source& source, To tile, int step, int chunks) const {
    u32 slot = (u32)thread_index() % CHUNKS, row = (u32)thread_index() / CHUNKS;
    int chunk = step * CHUNKS + slot;
    auto depth = source.of_chunk(chunk);
    UNROLL for (int i = 0; i < PASSES; i++) {
      bool valid = chunk < chunks;
      UNROLL for (int axis = 0; axis < Source::PADDED_AXES; axis++)
        valid &= (u32)(rows[i].at[axis] + depth.at[axis]) < (u32)source.sizes.at[axis];
      if (ROWS % AT_ONCE == 0 || row + i * AT_ONCE < ROWS)
        copy16(tile.at(row + i * AT_ONCE, slot * To::CHUNK),
               source.data + (rows[i].offset + depth.offset), valid);
    }
  }
};

// Hands a block's sums, which are in shared memory, to `finish` in runs of LANES columns. So the
// epilogue's loads and stores are wide and coalesced however the sums lay in registers. There are
// LAYERS matrices to add up, and their rows are STAGING_PAD longer than COLUMNS.
constexpr int STAGING_PAD = 8;

template <int ROWS, int COLUMNS, int LAYERS, int THREADS, int LANES, class Sum, class Finish>
DEVICE void finish_block(const Sum* sums, int batch, int row, int column, int rows, int columns,
                         Finish finish) {
  constexpr int STRIDE = COLUMNS + STAGING_PAD, RUNS = COLUMNS / LANES;
  auto take = [&](u32 down, u32 across) {
    Pack<Sum, LANES> run = load_pack<LANES>(sums + down * STRIDE + across);
    UNROLL for (int layer = 1; layer < LAYERS; layer++) {
      auto more = load_pack<LANES>(sums + (layer * ROWS + down) * STRIDE + across);
      UNROLL for (int l = 0; l < LANES; l++) run.v[l] += more.v[l];
    }
    finish(batch, row + down, (column + across) / LANES, run);
  };
  // A thread keeps its columns, so what the epilogue loads for a column is loaded once.
  constexpr int AT_ONCE = THREADS / RUNS;
  static_assert(AT_ONCE > 0, "a row must fit the block");
  u32 across = (u32)thread_index() % RUNS * LANES, first = (u32)thread_index() / RUNS;
  if (first >= AT_ONCE || column + across >= columns) return;
  int count = smaller(ROWS, rows - row);
  if constexpr (AT_ONCE >= ROWS) {
    if (first < count) take(first, across);
  } else {
    _Pragma("unroll 4") for (int down = first; down < count; down += AT_ONCE) take(down, across);
  }
}
