// NVIDIA, from sm_80 on.
#pragma once

constexpr int WARP_SIZE = 32;

#ifdef FARM_SIMULATOR
#include "sim/ptx.h"
#else
#include "arch/ptx.h"
#endif
#include "arch/warp.h"

DEVICE void copy16(void* shared, const void* global, bool valid) {
  isa::cp_async_16(shared, global, valid ? 16 : 0);
}
DEVICE void copy_commit() { isa::cp_async_commit_group(); }
template <int Pending> DEVICE void copy_wait() { isa::cp_async_wait_group<Pending>(); }

// The same copy in two steps, through registers. `arch/amd.h` explains the template's argument.
template <bool IS_UNDER_2_GIB, class T, class Offset>
DEVICE isa::Words<4> load_chunk(const T* data, Offset offset, bool valid) {
  return valid ? *reinterpret_cast<const isa::Words<4>*>(data + offset) : isa::Words<4>{};
}
DEVICE void store_chunk(void* shared, isa::Words<4> chunk) {
  *static_cast<isa::Words<4>*>(shared) = chunk;
}

// Two m16n8k16 instructions side by side.
template <class T> struct MmaAtom {
  static constexpr int K = 16;
  static constexpr int COUNT = 8;
  using A = isa::Words<4>;
  using B = isa::Words<4>;
  using C = isa::Floats<COUNT>;

  // Each group of eight lanes names the rows of one 8 x 8 quarter. A's quarters go down, then
  // along k; B's go along k first, so that each instruction finds its two in adjacent registers.
  template <class At> static DEVICE A load_a(At at, int lane) {
    return isa::ldmatrix_x4(at(lane & 15, (lane >> 4) * 8));
  }
  template <class At> static DEVICE B load_b(At at, int lane) {
    return isa::ldmatrix_x4(at((lane & 7) + (lane >> 4) * 8, lane & 8));
  }
  template <class At> static DEVICE B load_b_transposed(At at, int lane) {
    return isa::ldmatrix_x4_trans(at(lane & 15, (lane >> 4) * 8));
  }

  static DEVICE void multiply_add(C& c, const A& a, const B& b) {
    auto left = isa::mma_m16n8k16<T>(a, {{b.v[0], b.v[1]}}, {{c.v[0], c.v[1], c.v[2], c.v[3]}});
    auto right = isa::mma_m16n8k16<T>(a, {{b.v[2], b.v[3]}}, {{c.v[4], c.v[5], c.v[6], c.v[7]}});
    c = {{left.v[0], left.v[1], left.v[2], left.v[3], //
          right.v[0], right.v[1], right.v[2], right.v[3]}};
  }

  static DEVICE int row(int lane, int i) { return (lane >> 2) + (i & 2) * 4; }
  static DEVICE int column(int lane, int i) { return (lane & 3) * 2 + (i & 1) + (i & 4) * 2; }
};

// Two m16n8k32 instructions. Each pair of bytes lies where the atom for halves has one element.
template <class T> struct ByteAtom : MmaAtom<half> {
  static constexpr int K = 32;
  using C = isa::Words<COUNT>;

  template <class At> static DEVICE A load_a(At at, int lane) {
    return MmaAtom::load_a([=](int row, int pair) { return at(row, 2 * pair); }, lane);
  }
  template <class At> static DEVICE B load_b(At at, int lane) {
    return MmaAtom::load_b([=](int row, int pair) { return at(row, 2 * pair); }, lane);
  }

  static DEVICE void multiply_add(C& c, const A& a, const B& b) {
    auto left = isa::mma_m16n8k32<T>(a, {{b.v[0], b.v[1]}}, {{c.v[0], c.v[1], c.v[2], c.v[3]}});
    auto right = isa::mma_m16n8k32<T>(a, {{b.v[2], b.v[3]}}, {{c.v[4], c.v[5], c.v[6], c.v[7]}});
    c = {{left.v[0], left.v[1], left.v[2], left.v[3], //
          right.v[0], right.v[1], right.v[2], right.v[3]}};
  }
};
template <> struct GemmAtom<u8> : ByteAtom<u8> {};
template <> struct GemmAtom<i8> : ByteAtom<i8> {};
