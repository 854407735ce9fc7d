// The tile loaders: they copy tiles of an operand from global to shared memory.
#pragma once

#include "gpu/gemm/operand.h"
#include "gpu/gemm/shared_tile.h"

// One thread's part in loading ROWS rows: the same 16-byte chunk of every few rows. The rows'
// places are computed once, so that each K tile costs only the place of one chunk.
template <int ROWS, int ROW_BYTES, int THREADS, class Source> class ThreadChunks {
public:
  // The operand has `count` rows. Rows past its end repeat the last, and their results are dropped.
  DEVICE ThreadChunks(const Source& source, int batch, int first, int count) {
    UNROLL for (int pass = 0; pass < PASSES; pass++)
      rows_[pass] = source.of_row(batch, smaller(first + row(pass), count - 1));
  }

protected:
  static constexpr int CHUNKS = ROW_BYTES / 16, ROWS_PER_PASS = THREADS / CHUNKS;
  static constexpr int PASSES = (ROWS + ROWS_PER_PASS - 1) / ROWS_PER_PASS;

  // Calls `visit(pass, offset, valid)` for each of the thread's chunks of a K tile. A chunk is not
  // valid, and stands for zeros, if it is in padding or its number is `end` or more.
  template <class Visit>
  DEVICE void for_each(const Source& source, int k_tile, int end, Visit visit) const {
    int chunk = k_tile * CHUNKS + slot();
    auto k = source.of_chunk(chunk);
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      bool valid = chunk < end;
      UNROLL for (int axis = 0; axis < Source::PADDED_AXES; axis++)
        valid &= (u32)(rows_[pass].at[axis] + k.at[axis]) < (u32)source.sizes.at[axis];
      visit(pass, rows_[pass].offset + k.offset, valid);
    }
  }

  static DEVICE bool is_in_tile(int pass) { return ROWS % ROWS_PER_PASS == 0 || row(pass) < ROWS; }

  template <class Tile> static DEVICE auto place(Tile tile, int pass) {
    return tile.at(row(0), slot() * Tile::CHUNK, pass * ROWS_PER_PASS);
  }

private:
  static DEVICE int slot() { return (u32)thread_index() % CHUNKS; }
  static DEVICE int row(int pass) {
    return (u32)thread_index() % THREADS / CHUNKS + pass * ROWS_PER_PASS;
  }

  typename Source::Position rows_[PASSES];
};

// Copies asynchronously, straight to shared memory.
template <int ROWS, int ROW_BYTES, int THREADS, class Source>
struct TileLoader : ThreadChunks<ROWS, ROW_BYTES, THREADS, Source> {
  typedef ThreadChunks<ROWS, ROW_BYTES, THREADS, Source> Chunks;
  using Chunks::Chunks;

  template <class Tile>
  DEVICE void load(const Source& source, Tile tile, int k_tile, int end) const {
    this->for_each(source, k_tile, end, [&](int pass, auto offset, bool valid) {
      if (Chunks::is_in_tile(pass)) copy16(Chunks::place(tile, pass), source.data + offset, valid);
    });
  }
};

// Copies in two steps, through registers. Nothing waits for a `fetch` until the next `store`.
template <int ROWS, int ROW_BYTES, int THREADS, class Source>
struct PrefetchingTileLoader : ThreadChunks<ROWS, ROW_BYTES, THREADS, Source> {
  typedef ThreadChunks<ROWS, ROW_BYTES, THREADS, Source> Chunks;
  using Chunks::Chunks;
  isa::Words<4> fetched[Chunks::PASSES];

  DEVICE void fetch(const Source& source, int k_tile, int end) {
    this->for_each(source, k_tile, end, [&](int pass, auto offset, bool valid) {
      fetched[pass] = load_chunk<Source::IS_UNDER_2_GIB>(source.data, offset, valid);
    });
  }

  template <class Tile> DEVICE void store(Tile tile) const {
    UNROLL for (int pass = 0; pass < Chunks::PASSES; pass++)
      if (Chunks::is_in_tile(pass)) store_chunk(Chunks::place(tile, pass), fetched[pass]);
  }
};
