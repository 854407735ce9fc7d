// Lets the taps along a convolution's innermost axis share one tile of A.
//
// At stride 1, what an output pixel has under its second tap, the next pixel has under its first.
// So the second tap's tile is the first tap's, one row further down. That fails at the end of an
// image's row. Each row of the image therefore gets a halo: a few more pixels, which are loaded and
// multiplied like the others but never stored. A 3 x 3 convolution then loads a third as much of A.
#pragma once

#include "gpu/gemm/tma_loader.h"

// What one step of the main loop multiplies: CHANNELS channels under each of TAPS neighbouring
// taps. CHANNELS is 64, or else 16 or 32 if a tap has no more than that. B's taps then share its
// tiles.
template <int CHANNELS_, int TAPS_, int DILATION> struct KStep {
  static constexpr int CHANNELS = CHANNELS_, TAPS = TAPS_, K = TAPS * CHANNELS;
  static constexpr int HALO = (TAPS - 1) * DILATION;
  static constexpr int A_ROW_BYTES = 2 * CHANNELS, B_TILES = (K + TMA_TILE_K - 1) / TMA_TILE_K;

  static DEVICE int offset_in_a(int k) {
    return k / CHANNELS * DILATION * A_ROW_BYTES + k % CHANNELS * 2;
  }
};

// Turns a two-stage epilogue hook into one whose rows count the halo after each `width` pixels.
template <int HALO, class Hook> DEVICE auto skipping_halo(Hook hook, u32 width) {
  return [=](int batch, u32 row, int vector) {
    u32 line = row / (width + HALO), pixel = row % (width + HALO);
    auto finish = hook(batch, line * width + smaller(pixel, width - 1), vector);
    return [finish, is_output = pixel < width](auto& accumulators) {
      if (is_output) finish(accumulators);
    };
  };
}
