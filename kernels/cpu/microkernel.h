// The microkernel of a GEMM: a tile of accumulators that stays in registers.
//
// This is a template: it is included once for each TILE_NAME, with
//   TILE_ACCUMULATOR      the type of the sums
//   TILE_WEIGHT   the type of the panels: that of the sums, `half`, `bf16`, `Pair` or `Quad`
//   TILE_ROWS     the tile's rows
//   TILE_VECTORS  the tile's width, and so a panel's, in vectors
#include "cpu/gemm.h"

#ifndef KERNELS_CPU_MICROKERNEL_H
#define KERNELS_CPU_MICROKERNEL_H

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

// Two neighbours along K, each an i16.
typedef i32 Pair;
// Four neighbours along K: each a u8 of the left operand, or an i8 of the weights.
typedef i32 Quad;
typedef double Doubles __attribute__((vector_size(VECTOR_BYTES), aligned(8), may_alias));

#define Vector_float Floats
#define Vector_double Doubles
#define Vector_i32 Ints

#define weights_float(from) (*(const Floats*)(from))
#define weights_double(from) (*(const Doubles*)(from))
#define weights_i32(from) (*(const Ints*)(from))
#define weights_Pair weights_i32
#define weights_Quad weights_i32
#define weights_half(from) load_half(from, LANES).all
#define weights_bf16(from) load_bf16(from, LANES).all

#define add_product_float(sums, x, weights) ((sums) + (x) * (weights))
#define add_product_double add_product_float
#define add_product_i32 add_product_float
#define add_product_half add_product_float
#define add_product_bf16 add_product_float

#if defined(__AVX512VNNI__)
DEVICE Ints add_product_Quad(Ints sums, Quad x, Ints weights) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x - (Ints){0}), "v"(weights));
  return sums;
}
#endif

DEVICE Ints add_product_Pair(Ints sums, Pair x, Ints weights) {
  Ints each = x - (Ints){0};
#if defined(__AVX512VNNI__)
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(each), "v"(weights));
  return sums;
#elif defined(__AVX2__)
  __asm__("vpmaddwd %2, %1, %0" : "=v"(each) : "v"(each), "v"(weights));
  return sums + each;
#elif defined(__SSE2__)
  __asm__("pmaddwd %1, %0" : "+x"(each) : "x"(weights));
  return sums + each;
#else
  return sums + (each << 16 >> 16) * (weights << 16 >> 16) + (each >> 16) * (weights >> 16);
#endif
}

#endif

#define Vector JOIN(Vector_, TILE_ACCUMULATOR)
#define STEP (VECTOR_BYTES / (int)sizeof(TILE_ACCUMULATOR))

#define DEFINE_MULTIPLY(name, height)                                                              \
  static void name(const struct Run* run, const struct Run* end, const char* const* rows,          \
                   const void* weights, void* sums, ix stride, int adds, const char* ahead) {      \
    const TILE_WEIGHT* panel = weights;                                                            \
    const char* row[height];                                                                       \
    Vector tile[height][TILE_VECTORS];                                                             \
    UNROLL for (int i = 0; i < height; i++) {                                                      \
      row[i] = rows[i];                                                                            \
      UNROLL for (int j = 0; j < TILE_VECTORS; j++) tile[i][j] = (Vector){0};                      \
    }                                                                                              \
    for (; run < end; run++) {                                                                     \
      ix k = run->first;                                                                           \
      do {                                                                                         \
        Vector line[TILE_VECTORS];                                                                 \
        UNROLL for (int j = 0; j < TILE_VECTORS; j++) line[j] =                                    \
            JOIN(weights_, TILE_WEIGHT)(panel + j * STEP);                                         \
        if (height > 1) __builtin_prefetch(ahead, 0, 2);                                           \
        UNROLL for (int i = 0; i < height; i++) {                                                  \
          TILE_ACCUMULATOR x = *(const TILE_ACCUMULATOR*)(row[i] + k);                             \
          UNROLL for (int j = 0; j < TILE_VECTORS; j++) tile[i][j] =                               \
              JOIN(add_product_, TILE_WEIGHT)(tile[i][j], x, line[j]);                             \
        }                                                                                          \
        panel += TILE_VECTORS * STEP, ahead += CACHE_LINE, k += sizeof(TILE_ACCUMULATOR);          \
      } while (k < run->end);                                                                      \
    }                                                                                              \
    if (adds) {                                                                                    \
      UNROLL for (int i = 0; i < height; i++) UNROLL for (int j = 0; j < TILE_VECTORS; j++)        \
          tile[i][j] += ((Vector*)((char*)sums + i * stride))[j];                                  \
    }                                                                                              \
    UNROLL for (int i = 0; i < height; i++) {                                                      \
      Vector* line = (Vector*)((char*)sums + i * stride);                                          \
      UNROLL for (int j = 0; j < TILE_VECTORS; j++) line[j] = tile[i][j];                          \
    }                                                                                              \
  }

DEFINE_MULTIPLY(JOIN(TILE_NAME, _row), 1)
#if TILE_ROWS > 1
DEFINE_MULTIPLY(JOIN(TILE_NAME, _rows), TILE_ROWS)
#endif

static const struct Microkernel TILE_NAME = {
    .rows = TILE_ROWS,
    .width = TILE_VECTORS * STEP,
    .accumulator_bytes = sizeof(TILE_ACCUMULATOR),
    .weight_bytes = sizeof(TILE_WEIGHT),
    .rounds = (TILE_ACCUMULATOR)0.5 != 0,
    .multiply_row = JOIN(TILE_NAME, _row),
#if TILE_ROWS > 1
    .multiply = JOIN(TILE_NAME, _rows),
#endif
};

#undef Vector
#undef STEP
#undef DEFINE_MULTIPLY
#undef TILE_NAME
#undef TILE_ACCUMULATOR
#undef TILE_WEIGHT
#undef TILE_ROWS
#undef TILE_VECTORS
