// A GEMM with a few rows, as in decoding, whose time is that of reading B once. Nothing is reused
// across threads, so B goes straight to registers and no tile is staged in shared memory.
#pragma once

#include "gpu/gemm/mma.h"
#include "gpu/gemm/operand.h"

// Adds up each of COUNT values over the warp, and gives lane l the total of value l % COUNT.
// Each exchange halves the values that a lane keeps, so it takes about COUNT shuffles in all.
template <int COUNT, class T> DEVICE T warp_reduce_scatter(T (&values)[COUNT], int lane) {
  static_assert(COUNT <= WARP_SIZE && (COUNT & (COUNT - 1)) == 0, "each lane ends with one value");
  UNROLL for (int kept = COUNT / 2; kept > 0; kept /= 2) {
    UNROLL for (int i = 0; i < COUNT / 2; i++)
      if (i < kept) {
        T low = values[i], high = values[i + kept];
        values[i] = (lane & kept ? high : low) + shuffle_xor(lane & kept ? low : high, kept);
      }
  }
  T total = values[0];
  UNROLL for (int step = COUNT; step < WARP_SIZE; step *= 2)
    total += shuffle_xor(total, step);
  return total;
}

// A block computes ROWS x COLUMNS results. Its threads share K, which is `chunks` 16-byte chunks,
// and each has COLUMNS loads of B in flight. Where B is a weight, the first loads start while the
// previous kernel is still running. The hook takes one result at a time.
template <int ROWS, int COLUMNS, int THREADS, bool B_IS_WEIGHT, class A, class B, class Hook>
DEVICE void gemv(A a, B b, int m, int n, int chunks, Hook hook) {
  constexpr int CHUNK = 16 / sizeof *a.data, COUNT = ROWS * COLUMNS;
  typedef typename AccumulatorOf<typename A::Element>::Type Accumulator;
  u32 across = u32(n + COLUMNS - 1) / COLUMNS, down = u32(m + ROWS - 1) / ROWS;
  u32 block = block_index(), thread = thread_index();
  int row = block % down * ROWS, column = block / down % across * COLUMNS;
  int batch = block / down / across;

  // Rows past the end repeat the last one, and what is computed from them is dropped.
  auto load = [=](const auto& operand, int row, int rows, int chunk) {
    auto offset = operand.of_row(batch, smaller(row, rows - 1)).offset;
    return load_pack<CHUNK>(operand.data + (offset + operand.of_chunk(chunk).offset),
                            chunk < chunks);
  };
  decltype(load(b, 0, 0, 0)) from_b[COLUMNS];
  if (!B_IS_WEIGHT) grid_dependency_sync();
  UNROLL for (int j = 0; j < COLUMNS; j++)
    from_b[j] = load(b, column + j, n, thread);
  if (B_IS_WEIGHT) grid_dependency_sync();

  Accumulator accumulators[COUNT] = {};
  ROLLED for (int chunk = thread; chunk < chunks; chunk += THREADS) {
    decltype(load(a, 0, 0, 0)) from_a[ROWS];
    UNROLL for (int i = 0; i < ROWS; i++)
      from_a[i] = load(a, row + i, m, chunk);
    UNROLL for (int j = 0; j < COLUMNS; j++) {
      UNROLL for (int e = 0; e < CHUNK; e++) {
        UNROLL for (int i = 0; i < ROWS; i++)
          accumulators[i * COLUMNS + j] += widen(from_a[i].v[e]) * widen(from_b[j].v[e]);
      }
      from_b[j] = load(b, column + j, n, chunk + THREADS);
    }
  }

  Accumulator* partial = reinterpret_cast<Accumulator*>(shared_memory());
  Accumulator of_warp = warp_reduce_scatter(accumulators, thread % WARP_SIZE);
  if (thread % WARP_SIZE < COUNT)
    partial[thread / WARP_SIZE * COUNT + thread % WARP_SIZE] = of_warp;
  barrier();
  row += thread / COLUMNS, column += thread % COLUMNS;
  if (thread >= COUNT || row >= m || column >= n) return;
  Pack<Accumulator, 1> total = {};
  UNROLL for (int warp = 0; warp < THREADS / WARP_SIZE; warp++)
    total.v[0] += partial[warp * COUNT + thread];
  hook(batch, row, column, total);
}
