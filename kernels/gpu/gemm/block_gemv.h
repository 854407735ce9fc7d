// The product of `gemv.h` for quantised blocks, which multiplies straight from the packed words.
#pragma once

#include "gpu/gemm/block_operand.h"
#include "gpu/gemm/gemv.h"

// With ordinary multiply-adds. A thread takes four columns, whose words are one 16-byte load, and
// the threads with the same columns share K. Each has the loads of DEPTH steps in flight.
template <class Tile, class B, int DEPTH> struct PackedProduct {
  typedef float Sum;
  static constexpr int ROWS = Tile::ROWS, CHUNK = 16 / sizeof(typename B::Element);
  static constexpr int RUN = CHUNK > B::PER_WORD ? CHUNK : B::PER_WORD;
  static constexpr int OWN = 4, ACROSS = Tile::COLUMNS / OWN, STEP = Tile::THREADS / ACROSS * RUN;
  static_assert(B::PANEL % Tile::COLUMNS == 0);
  B b;
  typename B::template Codes<RUN, OWN> codes[DEPTH];

  static DEVICE int own() { return (u32)thread_index() % ACROSS * OWN; }
  static DEVICE int first() { return (u32)thread_index() / ACROSS * RUN; }

  DEVICE PackedProduct(const Tile& tile, const B& b) : b(b) {
    UNROLL for (int d = 0; d < DEPTH; d++)
      codes[d] = b.template load<RUN, OWN>(tile.column + own(), first() + d * STEP);
  }

  template <class A> DEVICE void multiply(const Tile& tile, const A& a, int product) {
    float sums[ROWS][OWN] = {};
    ROLLED for (int start = 0; start < B::K; start += DEPTH * STEP) {
      UNROLL for (int d = 0; d < DEPTH; d++) {
        int k = start + first() + d * STEP;
        add_run(tile, a, k, codes[d], sums);
        if constexpr (DEPTH * STEP < B::K)
          codes[d] = b.template load<RUN, OWN>(tile.column + own(), k + DEPTH * STEP);
      }
    }
    float* partial = Tile::template partial_sums<float>(product);
    UNROLL for (int i = 0; i < ROWS; i++) {
      UNROLL for (int j = 0; j < OWN; j++) {
        float sum = sums[i][j];
        UNROLL for (int lanes = ACROSS; lanes < WARP_SIZE; lanes *= 2)
          sum += shuffle_xor(sum, lanes);
        if (thread_index() % WARP_SIZE < ACROSS) partial[i * Tile::COLUMNS + own() + j] = sum;
      }
    }
  }

  // A run adds scale * (sum(step * x) - zero * sum(x)) to a column.
  template <class A, class Codes>
  DEVICE void add_run(const Tile& tile, const A& a, int k, const Codes& run,
                      float (&sums)[ROWS][OWN]) const {
    float products[ROWS][OWN] = {}, totals[ROWS] = {};
    UNROLL for (int part = 0; part < RUN / CHUNK; part++) {
      UNROLL for (int i = 0; i < ROWS; i++) {
        auto x = tile.load(a, tile.row + i, tile.m, k / CHUNK + part);
        UNROLL for (int e = 0; e < CHUNK; e++) {
          totals[i] += widen(x.v[e]);
          UNROLL for (int j = 0; j < OWN; j++)
            products[i][j] += widen(x.v[e]) * b.step(run, j, part * CHUNK + e);
        }
      }
    }
    UNROLL for (int i = 0; i < ROWS; i++) {
      UNROLL for (int j = 0; j < OWN; j++) {
        if constexpr (B::Zeros::ARE_STORED) products[i][j] -= run.zero(j) * totals[i];
        sums[i][j] += products[i][j] * run.scale(j);
      }
    }
  }
};
