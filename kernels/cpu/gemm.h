// Matmul and convolution around a tile of sums that stays in registers.
//
// This is a template: it is included once for each GEMM_NAME, with
//   GEMM_T        the type of the sums
//   GEMM_HALF     whether the panels hold fp16
//   GEMM_BYTES    the width of a vector
//   GEMM_ROWS     the tile's rows
//   GEMM_VECTORS  the tile's width, and so a panel's, in vectors
#include "cpu/product.h"

#define LANES (GEMM_BYTES / (int)sizeof(GEMM_T))
#define WIDTH (LANES * GEMM_VECTORS)
#define Vector JOIN(GEMM_NAME, _vector)
#define Weight JOIN(GEMM_NAME, _weight)
#define load_weights JOIN(GEMM_NAME, _load)
#define multiply_tile JOIN(GEMM_NAME, _tile)

typedef GEMM_T Vector __attribute__((vector_size(GEMM_BYTES), aligned(sizeof(GEMM_T)), may_alias));

#if GEMM_HALF
typedef half Weight;
DEVICE Vector load_weights(const Weight *from) {
  Vector wide;
#if defined(__F16C__) && GEMM_BYTES >= 32
  typedef half Narrow __attribute__((vector_size(GEMM_BYTES / 2), aligned(2), may_alias));
  __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*(const Narrow *)from));
#else
  for (int l = 0; l < LANES; l++) wide[l] = half_to_float(from[l]);
#endif
  return wide;
}
#else
typedef GEMM_T Weight;
DEVICE Vector load_weights(const Weight *from) { return *(const Vector *)from; }
#endif

// Rows past `rows` repeat the last one, and their sums are never read.
static __attribute__((noinline)) void multiply_tile(ix depth, const GEMM_T *left, ix left_stride,
                                                    ix rows, const Weight *panel, GEMM_T *sums,
                                                    ix stride, int first) {
  Vector tile[GEMM_ROWS][GEMM_VECTORS];
  const GEMM_T *row[GEMM_ROWS];
#pragma GCC unroll 16
  for (int i = 0; i < GEMM_ROWS; i++) {
    row[i] = left + smaller(i, rows - 1) * left_stride;
#pragma GCC unroll 4
    for (int j = 0; j < GEMM_VECTORS; j++)
      tile[i][j] = first ? (Vector){0} : *(Vector *)(sums + i * stride + j * LANES);
  }
  for (ix k = 0; k < depth; k++, panel += WIDTH) {
    Vector weights[GEMM_VECTORS];
#pragma GCC unroll 4
    for (int j = 0; j < GEMM_VECTORS; j++) weights[j] = load_weights(panel + j * LANES);
#pragma GCC unroll 16
    for (int i = 0; i < GEMM_ROWS; i++)
#pragma GCC unroll 4
      for (int j = 0; j < GEMM_VECTORS; j++) tile[i][j] += row[i][k] * weights[j];
  }
#pragma GCC unroll 16
  for (int i = 0; i < GEMM_ROWS; i++)
#pragma GCC unroll 4
    for (int j = 0; j < GEMM_VECTORS; j++) *(Vector *)(sums + i * stride + j * LANES) = tile[i][j];
}

// The workspace holds a block of sums, a block of the left operand and one panel.
static __attribute__((noinline)) void GEMM_NAME(const struct Product *p, const i64 *arguments,
                                                ix first, ix end, void *workspace) {
  ix depth = p->taps * p->channels, panels = (p->columns + WIDTH - 1) / WIDTH;
  ix across = (p->columns + p->block_columns - 1) / p->block_columns;
  ix down = (p->rows + p->block_rows - 1) / p->block_rows;
  ix left_stride = p->block_depth + 16;
  GEMM_T *sums = workspace, *left = sums + p->block_rows * p->block_columns;
  GEMM_T *packed = left + p->block_rows * left_stride;
  for (ix task = first; task < end; task++) {
    ix batch = task / (across * down);
    ix row = task % down * p->block_rows, column = task / down % across * p->block_columns;
    ix rows = smaller(p->block_rows, p->rows - row);
    ix columns = smaller(p->block_columns, p->columns - column);
    for (ix k = 0; k < depth || k == 0; k += p->block_depth) {
      ix count = smaller(p->block_depth, depth - k);
      for (ix done = 0, run; done < count; done += run) {
        ix tap = (k + done) / p->channels, channel = (k + done) % p->channels;
        run = smaller(p->channels - channel, count - done);
        p->pack_left(arguments, batch, row, rows, tap, channel, run, left + done, left_stride);
      }
      for (ix j = 0; j < columns; j += WIDTH) {
        const Weight *panel = (const Weight *)packed;
        if (p->panels) {
          ix number = batch * panels + (column + j) / WIDTH;
          panel = (const Weight *)p->panels + (number * depth + k) * WIDTH;
        } else {
          ix width = smaller(WIDTH, columns - j);
          if (width < WIDTH) __builtin_memset(packed, 0, count * WIDTH * sizeof(GEMM_T));
          p->pack_right(arguments, batch, k, count, column + j, width, packed, WIDTH);
        }
        for (ix i = 0; i < rows; i += GEMM_ROWS)
          multiply_tile(count, left + i * left_stride, left_stride, rows - i, panel,
                        sums + i * p->block_columns + j, p->block_columns, k == 0);
      }
    }
    p->finish(arguments, batch, row, rows, column, columns, sums, p->block_columns);
  }
}

#undef LANES
#undef WIDTH
#undef Vector
#undef Weight
#undef load_weights
#undef multiply_tile
#undef GEMM_NAME
#undef GEMM_T
#undef GEMM_HALF
#undef GEMM_BYTES
#undef GEMM_ROWS
#undef GEMM_VECTORS
