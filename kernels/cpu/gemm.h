// What a matmul or a convolution kernel hands to `cpu/gemm.c`, which does the rest.
#ifndef KERNELS_CPU_GEMM_H
#define KERNELS_CPU_GEMM_H

// The generator writes the two descriptions below as words, and sizes the workspace by the limits.
// Each kernel asserts that its generator and this file agree on them.
enum { DIRECT, WINOGRAD, BLOCK_WEIGHTS };
// How an operand is stored: in the type of the sums, or as a 16-bit float.
enum { AS_SUMS, AS_HALF, AS_BF16 };
enum { MOST_TILE_ROWS = 8, MOST_BLOCK_TILES = 40, MOST_BLOCK_K = 512 };
enum { WIDENED_LINE = MOST_BLOCK_K + 16 };

struct DirectGemm {
  ix method;
  ix batches, m, n, k;
  // A piece is one tile's rows by a block's columns. Neighbouring pieces are done together.
  ix block_columns, pieces_in_task;
  // The left operand's K is contiguous for `run` steps at a time.
  ix left_start, left_step, run, left_format;
  // A constant right operand has no `right_bytes`, and is [batch][panel][K][column in panel].
  ix right_start, right_column, right_bytes, right_format;
  // `Axes`: the left operand's batches, rows and runs, and the right one's batches and K.
  ix axes[];
};

enum { POINTS = 16, MOST_BAND = 64, MOST_STRIP = 8 };

// The height and the width are the output's. The input is dense, with channels last, and 2 larger.
// The weights are [panel][point][channel][column in the panel].
struct WinogradConv {
  ix method;
  ix images, height, width, channels, columns;
  // A task is one of `bands` equal runs of patches, by a block's columns.
  ix bands, block_columns, left_format;
};

// A part of a row, in bytes from its start.
struct Run {
  ix first, end;
};

// Adds to `sums`, or starts them. Meanwhile it prefetches a cache line from `ahead` for each step.
typedef void Multiply(const struct Run* runs, const struct Run* end, const char* const* rows,
                      const void* panel, void* sums, ix stride, int adds, const char* ahead);

struct Microkernel {
  ix rows, width, accumulator_bytes, weight_bytes;
  Multiply *multiply, *multiply_row;
  // Whether the sums are floats.
  ix rounds;
};

// The epilogue, on `count` by `width` sums. This `stride` is in elements.
typedef void Epilogue(const i64* arguments, ix batch, ix top, ix count, ix left, ix width,
                      const void* sums, ix stride);

struct Call {
  const struct Microkernel* microkernel;
  Epilogue* epilogue;
  // The kernel's arguments, and the description of the product at their end.
  const i64 *arguments, *gemm;
  const void *left, *right;
};

// Quantised weights lie in panels of this many columns, and in words of at most this many codes.
enum { BLOCK_PANEL = 64, MOST_CODES_IN_WORD = 16 };

struct BlockCall;

// Writes the floats [count][width] of the weights from `k` and `column` on. It starts and ends with
// a whole word.
typedef void DecodePanel(const struct BlockCall* weights, ix column, ix width, ix k, ix count,
                         float* to);

// Adds to `sums` the product of `x` with `count` rows of the panel that starts at `column`. `x` is
// filled up with zeros to a multiple of MOST_CODES_IN_WORD.
typedef void MultiplyPacked(const struct BlockCall* weights, ix column, ix k, ix count,
                            const float* x, float* sums);

// What `call` points to if the method is BLOCK_WEIGHTS. The description is a `DirectGemm` of one
// batch, whose blocks of columns are the panels.
struct BlockCall {
  struct Call call;
  DecodePanel* decode;
  MultiplyPacked* multiply;
  ix k;
  const u32* words;
  const void *scales, *zeros;
};

typedef void RunProduct(const struct Call* call, ix first, ix end, char* workspace);

// The loader sets it to `farm_product`. Saved programs hold both names, so neither may change.
RunProduct* run_product __attribute__((weak));

#endif
