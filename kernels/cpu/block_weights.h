// The right operand of a GEMM as quantised blocks. `BlockDecode` in the IR describes the layout.
//
// A kernel calls these with its constant `BlockFormat`, and hands the resulting functions to the
// driver. All arithmetic is fp32: the activations are not quantised.
#ifndef KERNELS_CPU_BLOCK_WEIGHTS_H
#define KERNELS_CPU_BLOCK_WEIGHTS_H

#include "cpu/gemm.h"

enum Storage { NOT_STORED, STORED_u8, STORED_half, STORED_float };

struct BlockFormat {
  int bits, block, zero;
  enum Storage scales, zeros;
  int has_codebook;
};

typedef u32 Words __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));

// The vectors of sums that a single row keeps, which are enough to hide a multiply-add's latency.
enum { ROW_VECTORS = 4 };
// How far a single row prefetches ahead, in rows of a panel's words.
enum { WORDS_AHEAD = 16 };

DEVICE Floats floats_at(const void* from, enum Storage storage, ix at) {
  if (storage == STORED_u8)
    return __builtin_convertvector(load_u8((const u8*)from + at, LANES).all, Floats);
  if (storage == STORED_half) return load_half((const half*)from + at, LANES).all;
  return *(const Floats*)((const float*)from + at);
}

// Where a vector of columns has its element in a row of panels that are `rows` long.
DEVICE ix in_panels(ix column, ix row, ix rows) {
  return (column / BLOCK_PANEL * rows + row) * BLOCK_PANEL + column % BLOCK_PANEL;
}

DEVICE const u32* words_at(struct BlockFormat f, const struct BlockCall* w, ix column, ix k) {
  ix per_word = 32 / f.bits;
  return w->words + in_panels(column, k / per_word, (w->k + per_word - 1) / per_word);
}

DEVICE ix block_at(struct BlockFormat f, const struct BlockCall* w, ix column, ix k) {
  return in_panels(column, k / f.block, (w->k + f.block - 1) / f.block);
}

DEVICE Floats zeros_at(struct BlockFormat f, const struct BlockCall* w, ix at) {
  if (f.zeros == NOT_STORED) return (float)f.zero - (Floats){0};
  return floats_at(w->zeros, f.zeros, at);
}

// What the lowest code of each word stands for, before the zero point and the scale.
DEVICE Floats lowest_code(struct BlockFormat f, const struct BlockCall* w, Words words) {
  Ints codes = (Ints)words & ((1 << f.bits) - 1);
  if (!f.has_codebook) return __builtin_convertvector(codes, Floats);
  FloatLanes values;
#if defined(__AVX512F__)
  __asm__("vpermps %2, %1, %0" : "=v"(values.all) : "v"(codes), "m"(*(const Floats*)w->zeros));
#else
  for (int l = 0; l < LANES; l++)
    values.v[l] = ((const float*)w->zeros)[codes[l]];
#endif
  return values.all;
}

// See `DecodePanel`.
DEVICE void decode_panel(struct BlockFormat f, const struct BlockCall* w, ix column, ix width, ix k,
                         ix count, float* to) {
  int per_word = 32 / f.bits;
  for (ix end = k + count; k < end; k += per_word, to += per_word * width) {
    for (ix j = 0; j < width; j += LANES) {
      const u32* from = words_at(f, w, column + j, k);
      __builtin_prefetch(from + WORDS_AHEAD * BLOCK_PANEL);
      Words words = *(const Words*)from;
      ix at = block_at(f, w, column + j, k);
      Floats scales = floats_at(w->scales, f.scales, at), zeros = zeros_at(f, w, at);
      UNROLL for (int i = 0; i < per_word; i++)
        *(Floats*)(to + i * width + j) = (lowest_code(f, w, words >> i * f.bits) - zeros) * scales;
    }
  }
}

// A code that is only masked, and not shifted down, is too large by a power of two. Dividing the
// activation by that once saves a shift for every vector of weights. The highest code of a word
// would be negative as an integer, so it is shifted after all.
DEVICE int is_read_in_place(struct BlockFormat f, int code) {
  return !f.has_codebook && (code + 1) * f.bits < 32;
}

DEVICE Floats code_for_row(struct BlockFormat f, const struct BlockCall* w, Words words, int code) {
  if (!is_read_in_place(f, code)) return lowest_code(f, w, words >> code * f.bits);
  return __builtin_convertvector((Ints)(words & ((1u << f.bits) - 1) << code * f.bits), Floats);
}

// See `MultiplyPacked`. A block adds `scale * (sum(code * x) - zero * sum(x))` to a column.
DEVICE void multiply_packed(struct BlockFormat f, const struct BlockCall* w, ix column, ix k,
                            ix count, const float* x, float* sums) {
  int per_word = 32 / f.bits;
  float divisors[MOST_CODES_IN_WORD], scaled[MOST_BLOCK_K];
  _Pragma("GCC unroll 16") for (int i = 0; i < MOST_CODES_IN_WORD; i++) divisors[i] =
      is_read_in_place(f, i % per_word) ? 1.0f / (1u << i % per_word * f.bits) : 1;
  for (ix i = 0; i < count; i += MOST_CODES_IN_WORD) {
    SIMD for (int l = 0; l < MOST_CODES_IN_WORD; l++)
      scaled[i + l] = x[i + l] * divisors[l];
  }

  for (ix first = 0, end; first < count; first = end) {
    end = smaller(first + f.block - (k + first) % f.block, count);
    float total = 0;
    _Pragma("omp simd reduction(+ : total)") for (ix i = first; i < end; i++) total += x[i];
    for (ix j = 0; j < BLOCK_PANEL; j += ROW_VECTORS * LANES) {
      const u32* from = words_at(f, w, column + j, k + first);
      Floats products[ROW_VECTORS] = {0};
      for (ix i = first; i < end; i += per_word, from += BLOCK_PANEL) {
        Words words[ROW_VECTORS];
        UNROLL for (int v = 0; v < ROW_VECTORS; v++) {
          if (v * VECTOR_BYTES % CACHE_LINE == 0)
            __builtin_prefetch(from + WORDS_AHEAD * BLOCK_PANEL + v * LANES);
          words[v] = ((const Words*)from)[v];
        }
        _Pragma("GCC unroll 16") for (int code = 0; code < per_word; code++)
            UNROLL for (int v = 0; v < ROW_VECTORS; v++) products[v] +=
            code_for_row(f, w, words[v], code) * scaled[i + code];
      }
      UNROLL for (int v = 0; v < ROW_VECTORS; v++) {
        ix at = block_at(f, w, column + j, k + first) + v * LANES;
        Floats centred = products[v] - zeros_at(f, w, at) * total;
        ((Floats*)(sums + j))[v] += centred * floats_at(w->scales, f.scales, at);
      }
    }
  }
}

#endif
