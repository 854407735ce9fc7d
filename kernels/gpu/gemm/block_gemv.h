// A GEMM of a few rows with quantised blocks, whose time is that of reading the packed codes once.
#pragma once

#include "gpu/gemm/block_operand.h"

// A block computes ROWS x COLUMNS results. A thread takes four columns, whose words are one 16-byte
// load, and the threads with the same columns share K. Each has DEPTH such loads in flight, of
// which the first start while the previous kernel is still running. The hook takes one result at a
// time.
template <int ROWS, int COLUMNS, int THREADS, int DEPTH, class A, class B, class Hook>
DEVICE void block_gemv(A a, B b, int m, int n, int chunks, Hook hook) {
  constexpr int CHUNK = 16 / sizeof *a.data, RUN = CHUNK > B::PER_WORD ? CHUNK : B::PER_WORD;
  constexpr int OWN = 4, ACROSS = COLUMNS / OWN, STEP = THREADS / ACROSS * RUN;
  static_assert(B::PANEL % COLUMNS == 0 && ROWS * COLUMNS <= THREADS);
  u32 down = u32(m + ROWS - 1) / ROWS, thread = thread_index();
  int row = (u32)block_index() % down * ROWS, column = (u32)block_index() / down * COLUMNS;
  int own = thread % ACROSS * OWN, first = thread / ACROSS * RUN;

  typename B::template Codes<RUN, OWN> codes[DEPTH];
  UNROLL for (int d = 0; d < DEPTH; d++)
    codes[d] = b.template load<RUN, OWN>(column + own, first + d * STEP);
  grid_dependency_sync();

  float accumulators[ROWS][OWN] = {};
  ROLLED for (int start = first; start < chunks * CHUNK; start += DEPTH * STEP) {
    UNROLL for (int d = 0; d < DEPTH; d++) {
      int k = start + d * STEP;
      // A run adds scale * (sum(step * x) - zero * sum(x)) to a column.
      float products[ROWS][OWN] = {}, totals[ROWS] = {};
      UNROLL for (int part = 0; part < RUN / CHUNK; part++) {
        int chunk = k / CHUNK + part;
        UNROLL for (int i = 0; i < ROWS; i++) {
          // Rows past the end repeat the last one, and what is computed from them is dropped.
          auto offset = a.of_row(0, smaller(row + i, m - 1)).offset + a.of_chunk(chunk).offset;
          auto x = load_pack<CHUNK>(a.data + offset, chunk < chunks);
          UNROLL for (int e = 0; e < CHUNK; e++) {
            totals[i] += widen(x.v[e]);
            UNROLL for (int j = 0; j < OWN; j++)
              products[i][j] += widen(x.v[e]) * b.step(codes[d], j, part * CHUNK + e);
          }
        }
      }
      UNROLL for (int i = 0; i < ROWS; i++) {
        UNROLL for (int j = 0; j < OWN; j++) {
          if constexpr (B::Zeros::ARE_STORED) products[i][j] -= codes[d].zero(j) * totals[i];
          accumulators[i][j] += products[i][j] * codes[d].scale(j);
        }
      }
      codes[d] = b.template load<RUN, OWN>(column + own, k + DEPTH * STEP);
    }
  }

  constexpr int COUNT = ROWS * COLUMNS;
  float* partial = reinterpret_cast<float*>(shared_memory());
  UNROLL for (int i = 0; i < ROWS; i++) {
    UNROLL for (int j = 0; j < OWN; j++) {
      float sum = accumulators[i][j];
      UNROLL for (int lanes = ACROSS; lanes < WARP_SIZE; lanes *= 2)
        sum += shuffle_xor(sum, lanes);
      if (thread % WARP_SIZE < ACROSS)
        partial[thread / WARP_SIZE * COUNT + i * COLUMNS + own + j] = sum;
    }
  }
  barrier();
  row += thread / COLUMNS, column += thread % COLUMNS;
  if (thread >= COUNT || row >= m || column >= n) return;
  Pack<float, 1> total = {};
  UNROLL for (int warp = 0; warp < THREADS / WARP_SIZE; warp++)
    total.v[0] += partial[warp * COUNT + thread];
  hook(0, row, column, total);
}
