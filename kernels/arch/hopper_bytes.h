// Hopper's warpgroup atom for 8-bit integers: 64 x N x 32, with 32-bit sums that wrap around.
#pragma once

#include "arch/hopper.h"

#ifndef FARM_SIMULATOR
#include "arch/wgmma_bytes.h"
#endif

// A has the type T, and B is signed. The members are those of `WarpgroupAtom`.
template <class T, int N> struct WarpgroupByteAtom : WarpgroupLayout {
  static constexpr int COUNT = N / 2;
  struct C {
    u32 v[COUNT];
  };

  template <int A_ROW_BYTES> static DEVICE void multiply_add(C& c, const char* a, const char* b) {
    isa::wgmma_m64k32<T>(c.v, describe<A_ROW_BYTES>(a), describe<128>(b));
  }

  static DEVICE void pin(u32& sum) { isa::pin(sum); }
};

template <int N> struct WarpgroupAtom<u8, N> : WarpgroupByteAtom<u8, N> {};
template <int N> struct WarpgroupAtom<i8, N> : WarpgroupByteAtom<i8, N> {};
