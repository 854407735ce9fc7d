// A tile of a GEMM's operand in shared memory.
#pragma once

#include "gpu/gpu.h"

// Rows of ROW_BYTES along K. The layout is swizzled: each row's 16-byte chunks are permuted by the
// row's number, so that the same chunk of eight neighbouring rows lies in eight groups of banks.
template <class T, int ROW_BYTES> struct SharedTile {
  static_assert(ROW_BYTES == 64 || ROW_BYTES % 128 == 0, "no swizzle for this row");
  static constexpr int CHUNK = 16 / sizeof(T), K = ROW_BYTES / sizeof(T);
  char* start;

  DEVICE T* at(u32 row, u32 k) const {
    u32 swizzle = ROW_BYTES == 64 ? row % 8 / 2 : row % 8;
    return reinterpret_cast<T*>(start + row * ROW_BYTES + (k / CHUNK ^ swizzle) * 16) + k % CHUNK;
  }
  // The element a constant number of rows `below` that one. Unrolled calls then share their
  // arithmetic, which makes them quick to build.
  DEVICE T* at(u32 row, u32 k, int below) const {
    return at(row + below % 8, k) + below / 8 * 8 * K;
  }
  DEVICE SharedTile from_row(int row) const { return {start + row * ROW_BYTES}; }
};
