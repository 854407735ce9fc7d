// The driver of every matmul and convolution: it cuts a batch of GEMMs into blocks that fit the
// caches, and calls a kernel's microkernel and epilogue on them.
//
// The left operand, A, is read where it lies. A convolution's input is already padded, so each row
// of A is one address, and K is the same few contiguous runs from there. Shapes are arguments, so
// this file is part of the runtime and is built once for all models. All offsets are in bytes.
#include "cpu/cpu.h"
#include "cpu/gemm.h"

// Says where each index of a flattened range is. The innermost axis comes first.
struct Axes {
  ix count;
  struct {
    ix size, stride;
  } axis[];
};

struct Job {
  const struct DirectGemm* gemm;
  const struct Call* call;
  const char *left, *right;
  const struct Axes *left_batches, *left_rows, *left_runs, *right_batches, *right_k;
  char *sums, *carried, *widened, *packed;
  // Whether the columns are taken from the last to the first. See `turns_back`.
  int is_backwards;
};

struct Block {
  ix batch, top, rows, left, columns;
};

// Converts `count` elements, which are `stride` apart, to the type of the sums.
typedef void Gather(void* to, const char* from, ix count, ix stride);

#define DEFINE_GATHER(name, T)                                                                     \
  static void name(void* to, const char* from, ix count, ix stride) {                              \
    if (stride == sizeof(T)) __builtin_memcpy(to, from, count * sizeof(T));                        \
    else                                                                                           \
      for (ix i = 0; i < count; i++)                                                               \
        ((T*)to)[i] = *(const T*)(from + i * stride);                                              \
  }
DEFINE_GATHER(gather_u32, u32)
DEFINE_GATHER(gather_u64, u64)
#undef DEFINE_GATHER

// A vector of 16-bit floats.
DEVICE Floats load_short(const void* from, ix format) {
  return format == AS_HALF ? load_half(from, LANES).all : load_bf16(from, LANES).all;
}

// It may write up to a vector past the end.
DEVICE void gather_short(void* to, const char* from, ix count, ix stride, ix format) {
  float* wide = to;
  if (stride == sizeof(half) && count >= LANES) {
    const half* run = (const half*)from;
    ix last = count - LANES;
    for (ix i = 0; i < last; i += LANES)
      *(Floats*)(wide + i) = load_short(run + i, format);
    *(Floats*)(wide + last) = load_short(run + last, format);
    return;
  }
  for (ix i = 0; i < count; i += LANES) {
    half apart[LANES] = {0};
    for (ix l = 0; l < smaller(LANES, count - i); l++)
      apart[l] = *(const half*)(from + (i + l) * stride);
    *(Floats*)(wide + i) = load_short(apart, format);
  }
}

static inline void gather_half(void* to, const char* from, ix count, ix stride) {
  gather_short(to, from, count, stride, AS_HALF);
}

static inline void gather_bf16(void* to, const char* from, ix count, ix stride) {
  gather_short(to, from, count, stride, AS_BF16);
}

// A step of a small recurrent layer would spend more time in these divisions than in its products.
// Nearly all of its quotients are 0 or 1, or have the divisor 1.
DEVICE ix quotient(ix a, ix b) { return a < b ? 0 : b == 1 ? a : a < 2 * b ? 1 : a / b; }
DEVICE ix modulo(ix a, ix b) { return a - quotient(a, b) * b; }

static ix ceil_div(ix a, ix b) { return quotient(a + b - 1, b); }

// The size of equal parts of `total` that are no larger than `most`.
static ix even_part(ix total, ix most) {
  return total ? ceil_div(total, ceil_div(total, most)) : 1;
}

// The rows to take next, of those that remain. One or two are quicker alone than in a tile.
static ix height_of(const struct Microkernel* microkernel, ix remaining) {
  return remaining > 2 ? smaller(microkernel->rows, remaining) : 1;
}

static const struct Axes* following(const struct Axes* axes) {
  return (const struct Axes*)&axes->axis[axes->count];
}

static ix place(const struct Axes* axes, ix index) {
  ix offset = 0, last = axes->count - 1;
  for (ix i = 0; i < last; index /= axes->axis[i++].size)
    offset += index % axes->axis[i].size * axes->axis[i].stride;
  return offset + index * axes->axis[last].stride;
}

// The last row is repeated to fill a tile. The sums of the repeats are never read.
static void find_rows(const struct Job* job, struct Block block, const char** rows) {
  const char *matrix = job->left + place(job->left_batches, block.batch), *row = 0;
  ix line = job->left_rows->axis[0].size, stride = job->left_rows->axis[0].stride;
  for (ix i = 0, in_line = 0; i < block.rows + MOST_TILE_ROWS; i++, in_line--) {
    if (i < block.rows && in_line) {
      row += stride;
    } else if (i < block.rows) {
      row = matrix + place(job->left_rows, block.top + i);
      in_line = line - modulo(block.top + i, line);
    }
    rows[i] = row;
  }
}

// The runs that make up `count` steps of K from `k`. Returns their end.
static struct Run* find_runs(const struct Job* job, ix k, ix count, struct Run* runs) {
  const struct DirectGemm* p = job->gemm;
  for (ix end = k + count, steps; k < end; k += steps, runs++) {
    ix run = quotient(k, p->run), in_run = k - run * p->run;
    steps = smaller(p->run - in_run, end - k);
    runs->first = place(job->left_runs, run) + in_run * p->left_step;
    runs->end = runs->first + steps * p->left_step;
  }
  return runs;
}

// For 32-bit elements whose K is contiguous, as that of attention's keys is: writes `steps` lines
// of a panel, a square of lanes at a time. Columns past `columns` repeat the last.
static void transpose_into_panel(char* to, ix line, const char* from, ix columns, ix stride,
                                 ix steps) {
  for (ix j = 0; j < columns; j += LANES) {
    for (ix k = 0; k < steps; k += LANES) {
      Ints square[LANES];
      _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) square[i] =
          *(const Ints*)(from + smaller(j + i, columns - 1) * stride + k * sizeof(i32));
      transpose_lanes(square);
      _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) *
          (Ints*)(to + (k + i) * line + j * sizeof(i32)) = square[i];
    }
  }
}

static void pack_panels(const struct Job* job, struct Block block, ix k, ix count) {
  const struct DirectGemm* p = job->gemm;
  ix width = job->call->microkernel->width,
     line = width * job->call->microkernel->accumulator_bytes;
  const char* matrix = job->right + place(job->right_batches, block.batch);
  Gather* gather = p->right_bytes == 8 ? gather_u64 : gather_u32;
  if (p->right_format != AS_SUMS) gather = p->right_format == AS_HALF ? gather_half : gather_bf16;
  int is_transposed = p->right_bytes == sizeof(i32) && job->right_k->axis[0].stride == sizeof(i32);
  ix squared = is_transposed && job->right_k->count == 1 ? count / LANES * LANES : 0;
  char* to = job->packed;
  for (ix j = 0; j < block.columns; j += width) {
    ix columns = smaller(width, block.columns - j);
    // Stale bytes could be subnormal, and so slow.
    if (columns < width) __builtin_memset(to, 0, count * line);
    const char* panel = matrix + (block.left + j) * p->right_column;
    transpose_into_panel(to, line, panel + k * sizeof(i32), columns, p->right_column, squared);
    to += squared * line;
    for (ix i = squared; i < count; i++, to += line)
      gather(to, panel + place(job->right_k, k + i), columns, p->right_column);
  }
}

static void decode_panels(const struct Job* job, struct Block block, ix k, ix count) {
  const struct BlockCall* weights = (const struct BlockCall*)job->call;
  ix width = job->call->microkernel->width;
  for (ix j = 0; j < block.columns; j += width)
    weights->decode(weights, block.left + j, width, k, count, (float*)job->packed + j * count);
}

// Converts a tile's rows, each into one run.
static void widen_rows(const struct Job* job, const char* const* rows, const struct Run* runs,
                       const struct Run* end, const char** widened) {
  for (ix i = 0; i < job->call->microkernel->rows; i++) {
    float* to = (float*)job->widened + i * WIDENED_LINE;
    widened[i] = (const char*)to;
    for (const struct Run* run = runs; run < end; run++) {
      ix count = (run->end - run->first) / (ix)sizeof(half);
      if (job->gemm->left_format == AS_HALF)
        gather_half(to, rows[i] + run->first, count, sizeof(half));
      else gather_bf16(to, rows[i] + run->first, count, sizeof(bf16));
      to += count;
    }
  }
}

// `count` steps of K from `k`. A tile's rows stay in the first cache while they meet each
// panel, and the panels stay in the second.
static void multiply_slab(const struct Job* job, struct Block block, const char* const* all_rows,
                          ix k, ix count) {
  const struct DirectGemm* p = job->gemm;
  const struct Call* call = job->call;
  const struct Microkernel microkernel = *call->microkernel;
  struct Run found[MOST_BLOCK_K], whole = {0, count * microkernel.accumulator_bytes};
  const struct Run* found_end = find_runs(job, k, count, found);
  int is_last = k + count == p->k;

  ix line = microkernel.width * microkernel.weight_bytes, panel_bytes = count * line, to_next = 0;
  const char* panels = job->packed;
  if (p->method == BLOCK_WEIGHTS) {
    decode_panels(job, block, k, count);
  } else if (p->right_bytes) {
    pack_panels(job, block, k, count);
  } else {
    ix across = ceil_div(p->n, microkernel.width);
    panel_bytes = p->k * line;
    panels = job->right +
             (block.batch * across + quotient(block.left, microkernel.width)) * panel_bytes +
             k * line;
    to_next =
        is_last ? (quotient(p->block_columns, microkernel.width) * p->k - k) * line : count * line;
  }

  ix stride = p->block_columns * microkernel.accumulator_bytes;
  ix panel_count = ceil_div(block.columns, microkernel.width);
  for (ix i = 0, fetched = 0, height; i < block.rows; i += height, fetched += count * CACHE_LINE) {
    height = height_of(&microkernel, block.rows - i);
    Multiply* multiply = height == 1 ? microkernel.multiply_row : microkernel.multiply;
    const char *const *rows = all_rows + i, *widened[MOST_TILE_ROWS];
    const struct Run *runs = found, *end = found_end;
    if (p->left_format != AS_SUMS) {
      widen_rows(job, rows, runs, end, widened);
      // A run is never empty.
      rows = widened, runs = &whole, end = runs + (count > 0);
    }
    // The first tiles of a slab fetch the weights of the next.
    ix ahead = fetched < count * line ? to_next + fetched : 0;
    char* sums = job->sums + (count == p->k ? 0 : i * stride);
    for (ix step = 0; step < panel_count; step++) {
      ix j = job->is_backwards ? panel_count - 1 - step : step;
      const char* panel = panels + j * panel_bytes;
      multiply(runs, end, rows, panel, sums + j * microkernel.width * microkernel.accumulator_bytes,
               stride, k > 0, panel + ahead);
    }
    if (is_last)
      call->epilogue(call->arguments, block.batch, block.top + i, height, block.left, block.columns,
                     sums, p->block_columns);
  }
}

// With so few rows, storing decoded weights would cost more than decoding them for each row.
enum { MOST_PACKED_ROWS = 3 };

static void multiply_packed_rows(const struct Job* job, struct Block block,
                                 const char* const* rows) {
  const struct DirectGemm* p = job->gemm;
  const struct Call* call = job->call;
  const struct BlockCall* weights = (const struct BlockCall*)call;
  float *sums = (float*)job->sums, *x = (float*)job->widened;
  Gather* gather = gather_u32;
  if (p->left_format != AS_SUMS) gather = p->left_format == AS_HALF ? gather_half : gather_bf16;
  __builtin_memset(sums, 0, block.rows * BLOCK_PANEL * sizeof(float));
  for (ix k = 0; k < p->k; k += MOST_BLOCK_K) {
    ix count = smaller(MOST_BLOCK_K, p->k - k);
    for (ix i = 0; i < block.rows; i++) {
      gather(x, rows[i] + k * p->left_step, count, p->left_step);
      __builtin_memset(x + count, 0, MOST_CODES_IN_WORD * sizeof(float));
      weights->multiply(weights, block.left, k, count, x, sums + i * BLOCK_PANEL);
    }
  }
  call->epilogue(call->arguments, 0, block.top, block.rows, block.left, block.columns, sums,
                 BLOCK_PANEL);
}

// Carries `count` sums. After the last carry they get their totals back.
#define DEFINE_CARRY(name, T)                                                                      \
  static void name(T* carried, T* sums, ix count, int is_last) {                                   \
    SIMD for (ix i = 0; i < count; i++) CARRY_SUM(T, carried[i], sums[i]);                         \
    if (is_last) __builtin_memcpy(sums, carried, count * sizeof(T));                               \
  }
DEFINE_CARRY(carry_floats, float)
DEFINE_CARRY(carry_doubles, double)
#undef DEFINE_CARRY

// All of K, a slab at a time. The sums of a long K are carried after every SERIAL_SLABS, so that
// their rounding error does not grow with K.
static void multiply_block(const struct Job* job, struct Block block) {
  enum { SERIAL_SLABS = 32 };
  const struct DirectGemm* p = job->gemm;
  const struct Microkernel* microkernel = job->call->microkernel;
  const char* rows[(MOST_BLOCK_TILES + 1) * MOST_TILE_ROWS];
  find_rows(job, block, rows);
  ix block_k = even_part(p->k, MOST_BLOCK_K), count = block.rows * p->block_columns;
  if (p->method == BLOCK_WEIGHTS) {
    if (block.rows <= MOST_PACKED_ROWS) {
      multiply_packed_rows(job, block, rows);
      return;
    }
    // A slab starts with a whole word.
    block_k += -block_k & (MOST_CODES_IN_WORD - 1);
  }
  int carries = microkernel->rounds && p->k > SERIAL_SLABS * block_k;
  if (carries) __builtin_memset(job->carried, 0, count * microkernel->accumulator_bytes);
  for (ix k = 0, slab = 0; k < p->k || k == 0; k += block_k, slab++) {
    int is_last = k + block_k >= p->k;
    if (carries && slab && (is_last || slab % SERIAL_SLABS == 0)) {
      if (microkernel->accumulator_bytes == sizeof(float))
        carry_floats((float*)job->carried, (float*)job->sums, count, is_last);
      else carry_doubles((double*)job->carried, (double*)job->sums, count, is_last);
    }
    multiply_slab(job, block, rows, k, smaller(block_k, p->k - k));
  }
}

// A recurrent layer multiplies a row or two by the same weights in every step. If it always read
// them in one order, a cache that is a little too small would have evicted each just before its
// use. So every other step reads them backwards, starting with those that are still there.
static int turns_back(const struct Call* call) {
  static __thread const void* last_weights;
  static __thread int was_backwards;
  was_backwards = call->right == last_weights && !was_backwards;
  last_weights = call->right;
  return was_backwards;
}

// Whether A is one row that is read where it lies, in one run, and B is packed and one slab deep.
static int is_one_short_row(const struct DirectGemm* p) {
  int is_plain = p->method == DIRECT && p->left_format == AS_SUMS && !p->right_bytes;
  return is_plain && p->m == 1 && p->run == p->k && p->k > 0 && p->k <= MOST_BLOCK_K;
}

// Such a product is a step of a small recurrent layer, and takes less time than the blocking would.
static void multiply_one_row(const struct Call* call, ix first, ix end, char* sums) {
  const struct DirectGemm* p = (const struct DirectGemm*)call->gemm;
  const struct Microkernel* microkernel = call->microkernel;
  ix width = microkernel->width, panel_bytes = p->k * width * microkernel->weight_bytes;
  ix across = ceil_div(p->n, p->block_columns), panels = ceil_div(p->n, width);
  ix start = first * p->pieces_in_task,
     stop = smaller(end * p->pieces_in_task, p->batches * across);
  const struct Run run = {0, p->k * p->left_step};
  int is_backwards = turns_back(call);
  for (ix next = start; next < stop; next++) {
    ix piece = is_backwards ? stop - 1 - (next - start) : next, batch = quotient(piece, across);
    ix left = (piece - batch * across) * p->block_columns;
    ix columns = smaller(p->block_columns, p->n - left), count = ceil_div(columns, width);
    const char* row =
        (const char*)call->left + p->left_start + place((const struct Axes*)p->axes, batch);
    const char* block =
        (const char*)call->right + (batch * panels + quotient(left, width)) * panel_bytes;
    for (ix step = 0; step < count; step++) {
      ix j = is_backwards ? count - 1 - step : step;
      microkernel->multiply_row(&run, &run + 1, &row, block + j * panel_bytes,
                                sums + j * width * microkernel->accumulator_bytes, 0, 0, block);
    }
    call->epilogue(call->arguments, batch, 0, 1, left, columns, sums, p->block_columns);
  }
}

// The pieces are in this order: batch, block of rows, block of columns, tile in the block of rows.
// The workspace holds a tile's converted rows, a block's sums, a slab of panels and the carried
// sums.
static void run_directly(const struct Call* call, ix first, ix end, char* workspace) {
  const struct DirectGemm* p = (const struct DirectGemm*)call->gemm;
  const struct Microkernel* microkernel = call->microkernel;
  struct Job job = {.gemm = p, .call = call};
  job.left = (const char*)call->left + p->left_start;
  job.right = (const char*)call->right + p->right_start;
  job.left_batches = (const struct Axes*)p->axes;
  job.left_rows = following(job.left_batches);
  job.left_runs = following(job.left_rows);
  job.right_batches = following(job.left_runs);
  job.right_k = following(job.right_batches);
  job.widened = workspace;
  job.sums = job.widened + MOST_TILE_ROWS * WIDENED_LINE * sizeof(float);
  ix line = p->block_columns * microkernel->accumulator_bytes;
  job.carried = job.sums + (MOST_BLOCK_TILES * microkernel->rows + MOST_BLOCK_K + 1) * line;
  job.packed = job.sums + MOST_BLOCK_TILES * microkernel->rows * line;

  ix tiles = ceil_div(p->m, microkernel->rows), across = ceil_div(p->n, p->block_columns);
  ix block_tiles = even_part(tiles, MOST_BLOCK_TILES);
  ix stop = smaller(end * p->pieces_in_task, p->batches * tiles * across);
  ix start = first * p->pieces_in_task;
  job.is_backwards = p->m <= 2 && !p->right_bytes && turns_back(call);
  for (ix next = start, taken; next < stop; next += taken) {
    ix piece = job.is_backwards ? stop - 1 - (next - start) : next;
    ix batch = quotient(piece, tiles * across), in_batch = piece - batch * tiles * across;
    ix above = quotient(in_batch, block_tiles * across) * block_tiles;
    ix down = smaller(block_tiles, tiles - above), in_band = in_batch - above * across;
    ix in_column = modulo(in_band, down);
    taken = job.is_backwards ? 1 : smaller(down - in_column, stop - piece);
    struct Block block = {.batch = batch,
                          .top = (above + in_column) * microkernel->rows,
                          .left = quotient(in_band, down) * p->block_columns};
    block.rows = smaller(taken * microkernel->rows, p->m - block.top);
    block.columns = smaller(p->block_columns, p->n - block.left);
    multiply_block(&job, block);
  }
}

#include "cpu/winograd.h"

void farm_product(const struct Call* call, ix first, ix end, char* workspace) {
  if (call->gemm[0] == WINOGRAD) run_winograd(call, first, end, (float*)workspace);
  else if (is_one_short_row((const struct DirectGemm*)call->gemm))
    multiply_one_row(call, first, end, workspace);
  else run_directly(call, first, end, workspace);
}
