// Matmul and implicit-GEMM convolution: a pipeline of copies into shared memory, a tile of sums
// in each wave, and a generated epilogue.
#pragma once

#include "gpu/tiles.h"

// An element's place in an operand is the sum of two of these: its row's and its depth's. `at` is
// its index on the AXES on which it may lie in a convolution's padding.
template <int AXES>
struct Place {
  ix offset;
  ix at[AXES + 1];
};

template <class T, int AXES, class OfRow, class OfDepth>
struct Operand {
  const T* data;
  OfRow of_row;      // (batch, row) -> Place
  OfDepth of_chunk;  // the number of a 16-byte chunk of the depth -> Place
  Place<AXES> sizes;
};

template <int AXES, class T, class OfRow, class OfDepth>
DEVICE auto operand(const T* data, OfRow of_row, OfDepth of_chunk, Place<AXES> sizes) {
  return Operand<T, AXES, OfRow, OfDepth>{data, of_row, of_chunk, sizes};
}

// One thread's part in copying ROWS rows of an operand: the same chunk of every few rows.
template <int ROWS, int ROW_BYTES, int THREADS, int AXES>
struct Copier {
  static constexpr int CHUNKS = ROW_BYTES / 16, AT_ONCE = THREADS / CHUNKS;
  static constexpr int PASSES = (ROWS + AT_ONCE - 1) / AT_ONCE;
  Place<AXES> rows[PASSES];

  // Rows past the end repeat the last one; their sums are dropped.
  template <class Source>
  DEVICE Copier(const Source& source, int batch, int first, int count) {
    UNROLL for (int i = 0; i < PASSES; i++) {
      int row = first + i * AT_ONCE + thread_index() / CHUNKS;
      rows[i] = source.of_row(batch, smaller(row, count - 1));
    }
  }

  template <class Source, class To>
  DEVICE void copy(const Source& source, To tile, int step, int chunks) const {
    u32 slot = (u32)thread_index() % CHUNKS, row = (u32)thread_index() / CHUNKS;
    int chunk = step * CHUNKS + slot;
    Place<AXES> depth = source.of_chunk(chunk);
    UNROLL for (int i = 0; i < PASSES; i++) {
      bool valid = chunk < chunks;
      UNROLL for (int axis = 0; axis < AXES; axis++)
        valid &= (u32)(rows[i].at[axis] + depth.at[axis]) < (u32)source.sizes.at[axis];
      if (ROWS % AT_ONCE == 0 || row + i * AT_ONCE < ROWS)
        copy16(tile.at(row + i * AT_ONCE, slot * To::CHUNK),
               source.data + (valid ? rows[i].offset + depth.offset : 0), valid);
    }
  }
};

// A block computes ROWS x COLUMNS. Its waves lie DOWN x ACROSS over that, and DEEP such layers of
// waves share the depth, which keeps a small product's few blocks busy.
template <template <class, int, int> class SumsOf, int ROWS_, int COLUMNS_, int DOWN_, int ACROSS_,
          int DEEP_, int ROW_BYTES_, int STAGES_>
struct Tiling {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, DOWN = DOWN_, ACROSS = ACROSS_;
  static constexpr int DEEP = DEEP_, ROW_BYTES = ROW_BYTES_, STAGES = STAGES_;
  static constexpr int THREADS = DOWN * ACROSS * DEEP * WAVE;
  template <class T> using Sums = SumsOf<T, ROWS / DOWN, COLUMNS / ACROSS>;
};

// Hands the block's sums, which are in shared memory, to `finish` in runs of LANES columns. So the
// epilogue's loads and stores are wide and coalesced however the sums lay in registers.
template <class Shape, int LANES, class Sum, class Finish>
DEVICE void finish_block(const Sum* sums, int batch, int row, int column, int rows, int columns,
                         Finish finish) {
  constexpr int STRIDE = Shape::COLUMNS + 8, RUNS = Shape::COLUMNS / LANES;
  _Pragma("unroll 2") for (u32 i = thread_index(); i < Shape::ROWS * RUNS; i += Shape::THREADS) {
    int down = i / RUNS, across = i % RUNS * LANES;
    if (row + down >= rows || column + across >= columns) continue;
    Pack<Sum, LANES> run = load_pack<LANES>(sums + down * STRIDE + across);
    UNROLL for (int layer = 1; layer < Shape::DEEP; layer++) {
      auto more = load_pack<LANES>(sums + (layer * Shape::ROWS + down) * STRIDE + across);
      UNROLL for (int l = 0; l < LANES; l++) run.v[l] += more.v[l];
    }
    finish(batch, row + down, (u32)(column + across) / LANES, run);
  }
}

// `chunks` is the depth in 16-byte chunks, and LANES divides `columns`.
template <class Shape, int LANES, class T, int AXES, class... A, class... B, class Finish>
DEVICE void gemm(Operand<T, AXES, A...> left, Operand<T, 0, B...> right, int rows, int columns,
                 int chunks, Finish finish) {
  typedef typename SumOf<T>::Type Sum;
  typedef Tile<T, Shape::ROW_BYTES> Stage;
  constexpr int ROWS = Shape::ROWS, COLUMNS = Shape::COLUMNS, STAGES = Shape::STAGES;
  constexpr int CHUNKS = Shape::ROW_BYTES / 16, SHARE = Stage::DEPTH / Shape::DEEP;

  u32 across = (u32)(columns + COLUMNS - 1) / COLUMNS, down = (u32)(rows + ROWS - 1) / ROWS;
  u32 block = block_index();
  int column = block % across * COLUMNS, row = block / across % down * ROWS;
  int batch = block / across / down;
  u32 lane = (u32)thread_index() % WAVE, wave = (u32)thread_index() / WAVE;
  int wave_column = wave % Shape::ACROSS * (COLUMNS / Shape::ACROSS);
  int wave_row = wave / Shape::ACROSS % Shape::DOWN * (ROWS / Shape::DOWN);
  int layer = wave / (Shape::ACROSS * Shape::DOWN);

  Copier<ROWS, Shape::ROW_BYTES, Shape::THREADS, AXES> lefts(left, batch, row, rows);
  Copier<COLUMNS, Shape::ROW_BYTES, Shape::THREADS, 0> rights(right, batch, column, columns);
  typename Shape::template Sums<T> sums;
  auto stage = [](u32 step) { return Stage{shared_memory()}.from_row(step % STAGES * (ROWS + COLUMNS)); };

  int steps = (u32)(chunks + CHUNKS - 1) / CHUNKS;
  _Pragma("unroll 1") for (int ahead = 0; ahead < steps + STAGES - 1; ahead++) {
    int step = ahead - (STAGES - 1);
    if (step >= 0) {
      copy_wait<STAGES - 2>();
      barrier();
    }
    if (ahead < steps) {
      lefts.copy(left, stage(ahead), ahead, chunks);
      rights.copy(right, stage(ahead).from_row(ROWS), ahead, chunks);
    }
    copy_commit();
    if (step >= 0)
      sums.template add_all<SHARE>(stage(step).from_row(wave_row),
                                   stage(step).from_row(ROWS + wave_column), layer * SHARE, lane);
  }

  barrier();
  Sum* staged = reinterpret_cast<Sum*>(shared_memory());
  sums.write(staged + (layer * ROWS + wave_row) * (COLUMNS + 8) + wave_column, COLUMNS + 8, lane);
  barrier();
  finish_block<Shape, LANES>(staged, batch, row, column, rows, columns, finish);
}
