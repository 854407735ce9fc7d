// Tiles of a matrix product's operands in shared memory, and how a wave multiplies them.
#pragma once

#include "gpu/gpu.h"

// Rows of ROW_BYTES along the depth. Each row's 16-byte chunks are permuted by the row's number, so
// that the same chunk of eight neighbouring rows lies in eight different groups of banks.
template <class T, int ROW_BYTES>
struct Tile {
  static_assert(ROW_BYTES % 128 == 0, "the permutation needs eight chunks");
  static constexpr int CHUNK = 16 / sizeof(T), DEPTH = ROW_BYTES / sizeof(T);
  char* start;

  DEVICE T* at(u32 row, u32 k) const {
    return reinterpret_cast<T*>(start + row * ROW_BYTES + ((k / CHUNK) ^ (row % 8)) * 16) + k % CHUNK;
  }
  // For a constant `below`. Unrolled calls share their arithmetic, which makes them quick to build.
  DEVICE T* at(u32 row, u32 k, int below) const {
    return at(row + below % 8, k) + below / 8 * 8 * DEPTH;
  }
  DEVICE Tile from_row(int row) const { return {start + row * ROW_BYTES}; }
};

template <class T> struct SumOf { typedef T Type; };
template <> struct SumOf<half> { typedef float Type; };

template <class T> DEVICE T widen(T x) { return x; }
DEVICE float widen(half x) { return half_to_float(x); }

// What sums have in common whose team is one wave, and whose products are done when they return.
struct WaveSums {
  static constexpr int TEAM = WAVE;
  static constexpr bool ASYNCHRONOUS = false;
  static DEVICE void publish() {}
  template <int PENDING> DEVICE void wait() {}
};

// ROWS x COLUMNS of sums on the matrix cores.
template <class T, int ROWS, int COLUMNS>
struct MatrixSums : WaveSums {
  typedef MatrixCore<T> Core;
  static constexpr int DOWN = ROWS / 16, ACROSS = COLUMNS / 16;
  typename Core::C sums[DOWN][ACROSS] = {};

  // Adds the products of DEPTH elements of the depth, from `first` on.
  template <int DEPTH, class Operand>
  DEVICE void add(Operand left, Operand right, int first, int lane) {
    UNROLL for (int step = 0; step < DEPTH; step += Core::K) {
      int k = first + step;
      typename Core::B b[ACROSS];
      UNROLL for (int j = 0; j < ACROSS; j++) {
        auto at = [&](int row, int c) { return right.from_row(j * 16).at(row, k + c); };
        b[j] = Core::load_b(at, lane);
      }
      UNROLL for (int i = 0; i < DOWN; i++) {
        auto at = [&](int row, int c) { return left.from_row(i * 16).at(row, k + c); };
        typename Core::A a = Core::load_a(at, lane);
        UNROLL for (int j = 0; j < ACROSS; j++) Core::multiply_add(sums[i][j], a, b[j]);
      }
    }
  }

  // For 16 rows: lane r has the factor of row r.
  DEVICE void scale_rows(float factor, int lane) {
    UNROLL for (int e = 0; e < Core::COUNT; e++) {
      float mine = shuffle(factor, Core::row(lane, e));
      UNROLL for (int j = 0; j < ACROSS; j++) sums[0][j].v[e] *= mine;
    }
  }

  DEVICE void write(float* to, int stride, int lane) const {
    UNROLL for (int i = 0; i < DOWN; i++)
      UNROLL for (int j = 0; j < ACROSS; j++)
        UNROLL for (int e = 0; e < Core::COUNT; e++) {
          int row = i * 16 + Core::row(lane, e), column = j * 16 + Core::column(lane, e);
          to[row * stride + column] = sums[i][j].v[e];
        }
  }
};

// The same with ordinary multiply-adds, for the types and the cards that have no matrix cores.
// Eight lanes lie side by side, so that each load of a chunk is free of bank conflicts.
template <class T, int ROWS, int COLUMNS>
struct PlainSums : WaveSums {
  typedef typename SumOf<T>::Type Sum;
  static constexpr int STEP = 16 / sizeof(T), TALL = WAVE / 8;
  static constexpr int DOWN = ROWS / TALL, ACROSS = COLUMNS / 8;
  Sum sums[DOWN][ACROSS] = {};

  template <int DEPTH, class Operand>
  DEVICE void add(Operand left, Operand right, int first, int lane) {
    // With many sums, one step hides its own loads, and a second only makes the build slower.
    constexpr int TOGETHER = DOWN * ACROSS >= 64 ? 1 : 2;
    _Pragma("unroll TOGETHER") for (int k = first; k < first + DEPTH; k += STEP) {
      Pack<T, STEP> b[ACROSS];
      UNROLL for (int j = 0; j < ACROSS; j++)
        b[j] = load_pack<STEP>(right.at(lane % 8, k, j * 8));
      UNROLL for (int i = 0; i < DOWN; i++) {
        Pack<T, STEP> a = load_pack<STEP>(left.at(lane / 8, k, i * TALL));
        UNROLL for (int e = 0; e < STEP; e++)
          UNROLL for (int j = 0; j < ACROSS; j++) sums[i][j] += widen(a.v[e]) * widen(b[j].v[e]);
      }
    }
  }

  DEVICE void write(Sum* to, int stride, int lane) const {
    to += lane / 8 * stride + lane % 8;
    UNROLL for (int i = 0; i < DOWN; i++)
      UNROLL for (int j = 0; j < ACROSS; j++) to[i * TALL * stride + j * 8] = sums[i][j];
  }
};
