// What a matmul or a convolution kernel hands to `cpu/product.c`, which does the rest.
#ifndef KERNELS_CPU_PRODUCT_H
#define KERNELS_CPU_PRODUCT_H

// A part of a row, in bytes from its start.
struct Run {
  ix first, end;
};

// Adds to `sums`, or starts them. Meanwhile it prefetches a cache line from `ahead` for each step.
typedef void Multiply(const struct Run *runs, const struct Run *end, const char *const *rows,
                      const void *panel, void *sums, ix stride, int adds, const char *ahead);

struct Tile {
  ix rows, width, sum_bytes, weight_bytes;
  Multiply *multiply, *multiply_row;
};

// The epilogue, on `count` by `width` sums. This `stride` is in elements.
typedef void Finish(const i64 *arguments, ix batch, ix top, ix count, ix left, ix width,
                    const void *sums, ix stride);

struct Call {
  const struct Tile *tile;
  Finish *finish;
  // The kernel's arguments, and the description of the product at their end.
  const i64 *arguments, *product;
  const void *left, *right;
};

typedef void RunProduct(const struct Call *call, ix first, ix end, char *workspace);

// The loader sets it to `farm_product`.
RunProduct *run_product __attribute__((weak));

#endif
