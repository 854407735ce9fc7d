// Tile loaders that copy by TMA. One thread starts each copy, and the hardware computes the
// addresses, swizzles the rows as `SharedTile` does, and fills what lies outside the tensor with
// zeros.
//
// `loader.tile<ROWS, SHARERS>(batch, row, rank)` gives a function that loads one K tile of ROWS
// rows. SHARERS blocks of the cluster need the same rows, so each loads a part for them all.
// They can share only rows of 128 bytes.
//
// K and channels are counted in elements of two bytes. For 8-bit operands, those are pairs.
#pragma once

#include "gpu/gemm/pipeline.h"

// A row of B in shared memory. A row of A is as long, unless it has fewer channels.
constexpr int TMA_TILE_K = 64, TMA_ROW_BYTES = 128;

// Where a copy starts along K, which is filter taps by channels. A matmul has one tap.
struct KTile {
  int tap; // among those that the loader knows of
  int channel, k;
};

// A matrix. Its tensor map has the axes (k, row, batch), and a box of ROWS / SHARERS rows.
struct MatrixLoader {
  const TensorMap* map;
  bool is_batched; // Otherwise every batch reads the same matrix.

  template <int ROWS, int SHARERS> DEVICE auto tile(int batch, int row, int rank) const {
    int first = rank * (ROWS / SHARERS);
    return [=, *this](char* stage, u64* barrier, KTile at) {
      isa::tma_load<SHARERS>(stage + first * TMA_ROW_BYTES, map, barrier,
                             {at.k, row + first, is_batched ? batch : 0});
    };
  }
};

// The B operand, with its rows permuted so that the epilogue needs no shared memory.
//
// wgmma gives lane t of each four the columns 8j + 2t + e of the product, for e < 2 and every j.
// Within each box of 4 * RUN_N rows, this loader puts B's row RUN_N * t + 2j + e in that place, so
// the lane ends up with RUN_N consecutive columns. The tensor map does the permutation: its axes
// are (k, e, t, j, batch), where t runs over the whole of N.
template <int RUN_N> struct PermutedLoader {
  static constexpr int BOX_ROWS = 4 * RUN_N;
  const TensorMap* map;
  bool is_batched;

  template <int ROWS, int SHARERS> DEVICE auto tile(int batch, int row, int rank) const {
    return [=, *this](char* stage, u64* barrier, KTile at) {
      UNROLL for (int next = 0; next < ROWS; next += SHARERS * BOX_ROWS)
        if (int first = next + rank * BOX_ROWS; next + SHARERS * BOX_ROWS <= ROWS || first < ROWS)
          isa::tma_load<SHARERS>(
              stage + first * TMA_ROW_BYTES, map, barrier,
              {at.k, 0, int(u32(row + first) / RUN_N), 0, is_batched ? batch : 0});
    };
  }
};

struct WindowAxis {
  u32 outputs, taps;
  int stride, dilation, padding;
};

// The input of a convolution, as a matrix with a row for each output pixel. Its im2col tensor map
// has the axes (channel, the spatial axes from the innermost, image).
template <int AXES> struct Im2colLoader {
  const TensorMap* map;
  int group_channels;
  WindowAxis axes[AXES];

  template <int ROWS, int SHARERS> DEVICE auto tile(int group, int row, int rank) const {
    int first = rank * (ROWS / SHARERS), corner[AXES];
    u32 pixel = row + first;
    UNROLL for (int i = 0; i < AXES; i++) {
      corner[i] = int(pixel % axes[i].outputs) * axes[i].stride - axes[i].padding;
      pixel /= axes[i].outputs;
    }
    return [=, *this](char* stage, u64* barrier, KTile at) {
      int start[AXES + 2] = {group * group_channels + at.channel};
      u16 offsets[AXES];
      u32 tap = at.tap;
      UNROLL for (int i = 0; i < AXES; i++) {
        start[i + 1] = corner[i];
        offsets[i] = tap % axes[i].taps * axes[i].dilation;
        tap /= axes[i].taps;
      }
      start[AXES + 1] = pixel;
      isa::tma_load_im2col<SHARERS>(stage + first * TMA_ROW_BYTES, map, barrier, start, offsets);
    };
  }
};
