// NVIDIA sm_90: four warps multiply tiles straight from shared memory, asynchronously.
#pragma once

#include "arch/nvidia.h"

#ifdef FARM_SIMULATOR
#include "sim/wgmma.h"
#else
#include "arch/wgmma.h"
#endif

// Comes between writing a tile, by copy16 too, and the barrier before it is multiplied.
DEVICE void fence_async_shared() { isa::fence_proxy_async(); }

// Products are issued between a begin and a commit. Their sums and tiles are in use until the wait.
DEVICE void group_begin() { isa::wgmma_fence(); }
DEVICE void group_commit() { isa::wgmma_commit_group(); }
template <int Pending> DEVICE void group_wait() { isa::wgmma_wait_group<Pending>(); }

// Where a warpgroup's operands and sums lie, whatever their types.
struct WarpgroupLayout {
  static DEVICE int row(int thread, int i) {
    return (thread >> 5) * 16 + (thread >> 2 & 7) + (i & 2) * 4;
  }
  static DEVICE int column(int thread, int i) { return (i >> 2) * 8 + (thread & 3) * 2 + (i & 1); }

protected:
  template <int ROW_BYTES> static DEVICE u64 describe(const char* tile) {
    constexpr u64 UNUSED_LEADING_OFFSET = 1ull << 16, EIGHT_ROWS = (8ull * ROW_BYTES / 16) << 32;
    constexpr u64 SWIZZLE = (ROW_BYTES == 128 ? 1ull : ROW_BYTES == 64 ? 2ull : 3ull) << 62;
    u64 start = (isa::shared_address(tile) & 0x3ffff) / 16;
    return start | UNUSED_LEADING_OFFSET | EIGHT_ROWS | SWIZZLE;
  }
};

// Four neighbouring warps do 64 x N x 16, with 16-bit floats in and floats out.
template <class T, int N> struct WarpgroupAtom : WarpgroupLayout {
  static constexpr int COUNT = N / 2;
  struct C {
    float v[COUNT];
  };

  // The operands are swizzled as `SharedTile` is. B's rows have 128 bytes, and A's 32, 64 or 128.
  // `a` and `b` are the start of the first row, plus 32 bytes for each step along k. The swizzle
  // depends only on the address, so the first row may be any row of a tile.
  template <int A_ROW_BYTES = 128>
  static DEVICE void multiply_add(C& c, const char* a, const char* b) {
    isa::wgmma_m64k16<T>(c.v, describe<A_ROW_BYTES>(a), describe<128>(b));
  }

  // Keeps the compiler from moving a use of a sum across a begin or a wait.
  static DEVICE void pin(float& sum) { isa::pin(sum); }
};
