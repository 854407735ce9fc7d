// A 3x3 convolution by Winograd's F(2x2, 3x3): 16 products for a patch of 4 outputs, not 36.
// `cpu/gemm.c` includes this.
//
// Each patch's 4x4 inputs become 16 points, each point of a band of patches is one matrix product,
// and a patch's 16 sums become its outputs. The transforms only add and subtract, so the error is
// about that of a direct sum, and an output depends on its own window alone.
#ifndef KERNELS_CPU_WINOGRAD_H
#define KERNELS_CPU_WINOGRAD_H

// Patches that follow one another along a line. `pixel` is the first of their outputs.
struct Strip {
  ix image, y, x, pixel, patches;
};

static struct Strip strip_at(const struct WinogradConv* w, ix patch, ix most) {
  ix down = ceil_div(w->height, 2), across = ceil_div(w->width, 2);
  struct Strip strip = {patch / across / down, patch / across % down * 2, patch % across * 2};
  strip.pixel = (strip.image * w->height + strip.y) * w->width + strip.x;
  strip.patches = smaller(smaller(most, MOST_STRIP), across - patch % across);
  return strip;
}

// The floats from one point's matrix to the next. The extra line spreads them over a cache's sets.
static ix plane_of(ix width) { return MOST_BAND * width + CACHE_LINE / sizeof(float); }

// Where a size is odd, the last inputs are repeated, for outputs that are then dropped.
DEVICE void transform_inputs(const struct WinogradConv* w, const void* input, struct Strip strip,
                             ix format, float* points) {
  ix channels = w->channels, plane = plane_of(channels), line[4], column[4];
  UNROLL for (int i = 0; i < 4; i++) {
    ix y = strip.image * (w->height + 2) + smaller(strip.y + i, w->height + 1);
    line[i] = y * (w->width + 2) * channels;
  }
  for (ix patch = 0; patch < strip.patches; patch++, points += channels) {
    UNROLL for (int j = 0; j < 4; j++)
      column[j] = smaller(strip.x + 2 * patch + j, w->width + 1) * channels;
    for (ix run = 0; run < channels; run += LANES) {
      ix channel = smaller(run, channels - LANES);
      Floats d[4], t[4][4];
      UNROLL for (int j = 0; j < 4; j++) {
        UNROLL for (int i = 0; i < 4; i++) {
          ix at = line[i] + column[j] + channel;
          d[i] = format == AS_SUMS ? *(const Floats*)((const float*)input + at)
                                   : load_short((const u16*)input + at, format);
        }
        t[0][j] = d[0] - d[2], t[1][j] = d[1] + d[2], t[2][j] = d[2] - d[1], t[3][j] = d[1] - d[3];
      }
      float* to = points + channel;
      UNROLL for (int i = 0; i < 4; i++, to += 4 * plane) {
        *(Floats*)to = t[i][0] - t[i][2];
        *(Floats*)(to + plane) = t[i][1] + t[i][2];
        *(Floats*)(to + 2 * plane) = t[i][2] - t[i][1];
        *(Floats*)(to + 3 * plane) = t[i][1] - t[i][3];
      }
    }
  }
}

// Writes the strip's two lines of outputs, the second `2 * MOST_STRIP` pixels after the first.
static void transform_sums(const float* sums, ix patches, ix columns, ix stride, float* outputs) {
  ix plane = plane_of(stride);
  for (ix patch = 0; patch < patches; patch++, sums += stride, outputs += 2 * stride) {
    for (ix column = 0; column < columns; column += LANES) {
      Floats m[4], t[4][2];
      const float* from = sums + column;
      UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int j = 0; j < 4; j++, from += plane)
          m[j] = *(const Floats*)from;
        t[i][0] = m[0] + m[1] + m[2], t[i][1] = m[1] - m[2] - m[3];
      }
      UNROLL for (int j = 0; j < 2; j++) {
        float* to = outputs + j * stride + column;
        *(Floats*)to = t[0][j] + t[1][j] + t[2][j];
        *(Floats*)(to + 2 * MOST_STRIP * stride) = t[1][j] - t[2][j] - t[3][j];
      }
    }
  }
}

static void multiply_points(const struct Call* call, struct Block block, const float* points,
                            float* sums) {
  const struct WinogradConv* w = (const struct WinogradConv*)call->gemm;
  const struct Microkernel* microkernel = call->microkernel;
  const struct Run run = {0, w->channels * sizeof(float)};
  ix slab = w->channels * microkernel->width * microkernel->weight_bytes, stride = w->block_columns;
  const char* panel = (const char*)call->right + block.left / microkernel->width * POINTS * slab;
  for (ix j = 0; j < block.columns; j += microkernel->width) {
    for (ix point = 0; point < POINTS; point++, panel += slab) {
      const float* matrix = points + point * plane_of(w->channels);
      for (ix i = 0, fetched = 0, height; i < block.rows; i += height) {
        height = height_of(microkernel, block.rows - i);
        const char* rows[MOST_TILE_ROWS];
        for (ix r = 0; r < microkernel->rows; r++)
          rows[r] = (const char*)(matrix + (i + smaller(r, height - 1)) * w->channels);
        (height == 1 ? microkernel->multiply_row : microkernel->multiply)(
            &run, &run + 1, rows, panel, sums + point * plane_of(stride) + i * stride + j,
            stride * sizeof(float), 0, panel + (fetched < slab ? slab + fetched : 0));
        fetched += w->channels * CACHE_LINE;
      }
    }
  }
}

// The workspace holds a band's points, its sums and a strip's outputs.
static void run_winograd(const struct Call* call, ix first, ix end, float* points) {
  const struct WinogradConv* w = (const struct WinogradConv*)call->gemm;
  ix patches = w->images * ceil_div(w->height, 2) * ceil_div(w->width, 2);
  ix stride = w->block_columns, across = ceil_div(w->columns, stride);
  float* sums = points + POINTS * plane_of(w->channels);
  float* outputs = sums + POINTS * plane_of(stride);
  ix height = call->microkernel->rows, tiles = ceil_div(patches, height);
  struct Strip strip;
  for (ix task = first; task < end; task++) {
    ix band = task / across;
    struct Block block = {.top = tiles * band / w->bands * height, .left = task % across * stride};
    block.rows = smaller(tiles * (band + 1) / w->bands * height, patches) - block.top;
    block.columns = smaller(stride, w->columns - block.left);
    // A band's later blocks find its points still there.
    for (ix i = 0; (task == first || !block.left) && i < block.rows; i += strip.patches) {
      strip = strip_at(w, block.top + i, block.rows - i);
      // Each format gets a loop of its own.
      if (w->left_format == AS_HALF)
        transform_inputs(w, call->left, strip, AS_HALF, points + i * w->channels);
      else if (w->left_format == AS_BF16)
        transform_inputs(w, call->left, strip, AS_BF16, points + i * w->channels);
      else transform_inputs(w, call->left, strip, AS_SUMS, points + i * w->channels);
    }
    multiply_points(call, block, points, sums);
    for (ix i = 0; i < block.rows; i += strip.patches) {
      strip = strip_at(w, block.top + i, block.rows - i);
      transform_sums(sums + i * stride, strip.patches, block.columns, stride, outputs);
      ix pixels = smaller(2 * strip.patches, w->width - strip.x);
      for (ix y = 0; y < smaller(2, w->height - strip.y); y++)
        call->epilogue(call->arguments, 0, strip.pixel + y * w->width, pixels, block.left,
                       block.columns, outputs + y * 2 * MOST_STRIP * stride, stride);
    }
  }
}

#endif
