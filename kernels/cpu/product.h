// A batch of matrix products, as the generated kernel describes it to `cpu/gemm.h`.
#ifndef KERNELS_CPU_PRODUCT_H
#define KERNELS_CPU_PRODUCT_H

struct Product {
  ix rows, columns;
  // The depth is `taps` runs of `channels`; a matmul has one tap.
  ix taps, channels;
  // One task's part of the result, and how much of the depth is packed at a time.
  ix block_rows, block_columns, block_depth;
  // The right operand as [batch][panel][depth][column in the panel], or null.
  const void *panels;
  // Each writes or reads a row-major matrix of `count` by `width` with the given stride.
  void (*pack_left)(const i64 *arguments, ix batch, ix row, ix count, ix tap, ix channel, ix width,
                    void *to, ix stride);
  void (*pack_right)(const i64 *arguments, ix batch, ix k, ix count, ix column, ix width, void *to,
                     ix stride);
  void (*finish)(const i64 *arguments, ix batch, ix row, ix count, ix column, ix width,
                 const void *sums, ix stride);
};

DEVICE ix smaller(ix a, ix b) { return a < b ? a : b; }

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

#endif
