// Matmul and implicit-GEMM convolution: a pipeline of copies into shared memory, a tile of sums
// in each team of threads, and a generated epilogue.
#pragma once

#include "gpu/operands.h"

// A block computes ROWS x COLUMNS. Its teams lie DOWN x ACROSS over that, and DEEP such layers of
// teams share the depth, which keeps a small product's few blocks busy. With LAG, a step's products
// may still be running while the next step's start.
template <template <class, int, int> class SumsOf, int ROWS_, int COLUMNS_, int DOWN_, int ACROSS_,
          int DEEP_, int ROW_BYTES_, int STAGES_, int LAG_>
struct Tiling {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, DOWN = DOWN_, ACROSS = ACROSS_;
  static constexpr int DEEP = DEEP_, ROW_BYTES = ROW_BYTES_, STAGES = STAGES_, LAG = LAG_;
  template <class T> using Sums = SumsOf<T, ROWS / DOWN, COLUMNS / ACROSS>;
};

// `chunks` is the depth in 16-byte chunks, and LANES divides `columns`. Where the right operand is
// WEIGHTS, its first tiles are fetched while the previous kernel is still running.
template <class Shape, int LANES, bool WEIGHTS, class T, int AXES, class... A, class... B,
          class Finish>
DEVICE void gemm(Operand<T, AXES, A...> left, Operand<T, 0, B...> right, int rows, int columns,
                 int chunks, Finish finish) {
  typedef typename Shape::template Sums<T> Sums;
  typedef typename SumOf<T>::Type Sum;
  typedef Tile<T, Shape::ROW_BYTES> Stage;
  constexpr int ROWS = Shape::ROWS, COLUMNS = Shape::COLUMNS, STAGES = Shape::STAGES;
  constexpr int THREADS = Shape::DOWN * Shape::ACROSS * Shape::DEEP * Sums::TEAM;
  constexpr int CHUNKS = Shape::ROW_BYTES / 16, SHARE = Stage::DEPTH / Shape::DEEP;
  constexpr int AHEAD = STAGES - 1 - Shape::LAG;

  u32 across = (u32)(columns + COLUMNS - 1) / COLUMNS, down = (u32)(rows + ROWS - 1) / ROWS;
  u32 block = block_index();
  int column = block % across * COLUMNS, row = block / across % down * ROWS;
  int batch = block / across / down;
  u32 member = (u32)thread_index() % Sums::TEAM, team = (u32)thread_index() / Sums::TEAM;
  int team_column = team % Shape::ACROSS * (COLUMNS / Shape::ACROSS);
  int team_row = team / Shape::ACROSS % Shape::DOWN * (ROWS / Shape::DOWN);
  int layer = team / (Shape::ACROSS * Shape::DOWN);

  Copier<ROWS, Shape::ROW_BYTES, THREADS, decltype(left)> lefts(left, batch, row, rows);
  Copier<COLUMNS, Shape::ROW_BYTES, THREADS, decltype(right)> rights(right, batch, column, columns);
  auto stage = [](u32 step) {
    return Stage{shared_memory()}.from_row(step % STAGES * (ROWS + COLUMNS));
  };
  int steps = (u32)(chunks + CHUNKS - 1) / CHUNKS;

  if (!WEIGHTS) take_turn();
  ROLLED for (int step = 0; step < smaller(AHEAD, steps); step++)
    rights.copy(right, stage(step).from_row(ROWS), step, chunks);
  if (WEIGHTS) take_turn();
  ROLLED for (int step = 0; step < AHEAD; step++) {
    if (step < steps) lefts.copy(left, stage(step), step, chunks);
    copy_commit();
  }

  Sums sums;
  ROLLED for (int step = 0; step < steps; step++) {
    auto refill = [&] {
      if (int next = step + AHEAD; next < steps) {
        lefts.copy(left, stage(next), next, chunks);
        rights.copy(right, stage(next).from_row(ROWS), next, chunks);
      }
      copy_commit();
    };
    copy_wait<AHEAD - 1>();
    Sums::publish();
    barrier();
    if (!Sums::ASYNCHRONOUS) refill();
    sums.template add<SHARE>(stage(step).from_row(team_row),
                             stage(step).from_row(ROWS + team_column), layer * SHARE, member);
    if (Sums::ASYNCHRONOUS) refill();
    sums.template wait<Shape::LAG>();
  }
  sums.template wait<0>();

  constexpr int STRIDE = COLUMNS + STAGING_PAD;
  Sum* staged = reinterpret_cast<Sum*>(shared_memory());
  barrier();
  sums.write(staged + (layer * ROWS + team_row) * STRIDE + team_column, STRIDE, member);
  barrier();
  finish_block<ROWS, COLUMNS, Shape::DEEP, THREADS, LANES>(staged, batch, row, column, rows,
                                                           columns, finish);
}
