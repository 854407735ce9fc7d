// Tiles of Q, K and V in shared memory, and the two ways of filling them.
//
// A GEMM's loader keeps its rows and moves along K. These keep their columns, which are one head's
// channels, and move along the rows.
#pragma once

#include "arch/registers.h"
#include "gpu/gemm/shared_tile.h"

namespace attention {

// ROWS rows of HEAD_SIZE channels, stored as panels whose rows have 128 bytes. Each panel is an
// ordinary swizzled tile, which is the layout that wgmma reads both as it is and transposed.
template <class T, int ROWS_, int HEAD_SIZE_> struct HeadTile {
  typedef T Element;
  static constexpr int ROWS = ROWS_, HEAD_SIZE = HEAD_SIZE_;
  static constexpr int CHUNK = 16 / sizeof(T), PANELS = (HEAD_SIZE / CHUNK + 7) / 8;
  static constexpr int PANEL_BYTES = ROWS * 128, BYTES = PANELS * PANEL_BYTES;
  char* start;

  DEVICE SharedTile<T, 128> panel(int index) const { return {start + index * PANEL_BYTES}; }
  // `row` is a multiple of 8, so that the swizzle is the same as from the tile's first row.
  DEVICE HeadTile from_row(int row) const { return {start + row * 128}; }
};

// Which 16-byte chunks of a tile a thread copies: eight threads take one row of a panel.
template <class Destination, int THREADS> struct ChunkAssignment {
  static constexpr int ROWS_PER_PASS = THREADS / 8;
  static constexpr int PASSES = (Destination::ROWS + ROWS_PER_PASS - 1) / ROWS_PER_PASS;
  static constexpr int HEAD_CHUNKS = Destination::HEAD_SIZE / Destination::CHUNK;

  static DEVICE int first_row() { return (u32)thread_index() % THREADS / 8; }
  static DEVICE int chunk(int panel) { return panel * 8 + (u32)thread_index() % 8; }
  static DEVICE bool is_in_head(int panel) { return chunk(panel) < HEAD_CHUNKS; }
  static DEVICE bool is_in_tile(int pass) {
    return Destination::ROWS % ROWS_PER_PASS == 0 ||
           first_row() + pass * ROWS_PER_PASS < Destination::ROWS;
  }
  static DEVICE auto place(Destination tile, int pass, int panel) {
    return tile.panel(panel).at(first_row(), chunk(0) * Destination::CHUNK, pass * ROWS_PER_PASS);
  }
};

// Both loaders work in two steps. `fetch` starts to read the rows from `first` on, of an operand
// that has `count`. They are in the tile after `copy_wait`, `store` and a barrier. Rows past the
// end and channels past the head's size are zeros.

// Copies straight into shared memory, without the help of registers.
template <class Destination, int THREADS> struct AsyncCopyLoader {
  typedef ChunkAssignment<Destination, THREADS> Chunks;
  static constexpr bool IS_ASYNCHRONOUS = true;

  template <class Source>
  static DEVICE void fetch(const Source& source, int batch, int first, int count,
                           Destination tile) {
    UNROLL for (int pass = 0; pass < Chunks::PASSES; pass++)
      fetch_pass(source, batch, first, count, tile, pass);
  }

  // The same in a rolled loop, for a warp that has few registers.
  template <class Source>
  static DEVICE void fetch_slowly(const Source& source, int batch, int first, int count,
                                  Destination tile) {
    _Pragma("unroll 2") for (int pass = 0; pass < Chunks::PASSES; pass++)
        fetch_pass(source, batch, first, count, tile, pass);
  }

  DEVICE void store(Destination) const {}

private:
  template <class Source>
  static DEVICE void fetch_pass(const Source& source, int batch, int first, int count,
                                Destination tile, int pass) {
    if (!Chunks::is_in_tile(pass)) return;
    int row = first + Chunks::first_row(), below = pass * Chunks::ROWS_PER_PASS;
    auto from = source.data + source.of_row(batch, row + below).offset;
    UNROLL for (int panel = 0; panel < Destination::PANELS; panel++)
      copy16(Chunks::place(tile, pass, panel), from + source.of_chunk(Chunks::chunk(panel)).offset,
             below < count - row && Chunks::is_in_head(panel));
  }
};

// For cards without asynchronous copies. One tile waits in registers while the one before it is
// multiplied, so nothing waits for a load in the iteration that issued it.
template <class Destination, int THREADS> struct RegisterLoader {
  typedef ChunkAssignment<Destination, THREADS> Chunks;
  static constexpr bool IS_ASYNCHRONOUS = false;
  isa::Words<4> chunks[Chunks::PASSES][Destination::PANELS];

  template <class Source>
  DEVICE void fetch(const Source& source, int batch, int first, int count, Destination) {
    // Where K and V are in one tensor, the compiler may find that two loads are the same. It would
    // replace one with a copy, which waits for the other.
    int first_row = opaque(first + Chunks::first_row());
    UNROLL for (int pass = 0; pass < Chunks::PASSES; pass++) {
      int row = first_row + pass * Chunks::ROWS_PER_PASS;
      auto offset = source.of_row(batch, smaller(row, count - 1)).offset;
      UNROLL for (int panel = 0; panel < Destination::PANELS; panel++)
        chunks[pass][panel] = load_chunk<Source::IS_UNDER_2_GIB>(
            source.data, offset + source.of_chunk(Chunks::chunk(panel)).offset,
            row < count && Chunks::is_in_head(panel));
    }
  }

  DEVICE void store(Destination tile) const {
    UNROLL for (int pass = 0; pass < Chunks::PASSES; pass++) {
      UNROLL for (int panel = 0; panel < Destination::PANELS; panel++)
        if (Chunks::is_in_tile(pass))
          store_chunk(Chunks::place(tile, pass, panel), chunks[pass][panel]);
    }
  }
};

} // namespace attention
