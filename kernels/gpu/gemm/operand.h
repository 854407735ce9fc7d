// An operand of a GEMM in global memory, described by two generated functions.
#pragma once

#include "gpu/gpu.h"

// An element's place is the sum of two of these: one for its row and one for its chunk of K. `at`
// is its coordinate on each of the AXES on which it may lie in a convolution's padding.
template <class Offset, int AXES> struct Place {
  Offset offset;
  int at[AXES + 1];
};

template <class T, int AXES, bool IS_UNDER_2_GIB_, class Offset, class OfRow, class OfChunk>
struct Operand {
  typedef T Element;
  typedef Place<Offset, AXES> Position;
  static constexpr int PADDED_AXES = AXES;
  static constexpr bool IS_UNDER_2_GIB = IS_UNDER_2_GIB_; // at every size
  const T* data;
  OfRow of_row;     // (batch, row) -> Position
  OfChunk of_chunk; // the number of a 16-byte chunk of K -> Position
  Position sizes;   // The lengths of the padded axes.
};

template <bool IS_UNDER_2_GIB = false, int AXES, class T, class Offset, class OfRow, class OfChunk>
DEVICE auto operand(const T* data, OfRow of_row, OfChunk of_chunk, Place<Offset, AXES> sizes) {
  return Operand<T, AXES, IS_UNDER_2_GIB, Offset, OfRow, OfChunk>{data, of_row, of_chunk, sizes};
}
