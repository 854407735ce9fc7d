// NVIDIA sm_90: four waves multiply tiles straight from shared memory, asynchronously.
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

// Four neighbouring waves do 64 x N x 16, with halves in and floats out.
template <int N> struct GroupCore {
  static constexpr int COUNT = N / 2;
  struct C {
    float v[COUNT];
  };

  // A tile starts at a multiple of 1024 and has rows of 128 bytes along k, whose 16-byte chunks are
  // permuted by the row's number. `a` and `b` are that start, plus 32 bytes for each 16 of k.
  static DEVICE void multiply_add(C& c, const char* a, const char* b) {
    isa::wgmma_m64k16(c.v, describe(a), describe(b));
  }

  // Keeps the compiler from moving a use of the sums across a begin or a wait.
  static DEVICE void pin(C& c) { UNROLL for (int i = 0; i < COUNT; i++) isa::pin(c.v[i]); }

  static DEVICE int row(int thread, int i) {
    return (thread >> 5) * 16 + (thread >> 2 & 7) + (i & 2) * 4;
  }
  static DEVICE int column(int thread, int i) { return (i >> 2) * 8 + (thread & 3) * 2 + (i & 1); }

private:
  static DEVICE u64 describe(const char* tile) {
    constexpr u64 UNUSED_LEADING_OFFSET = 1ull << 16, EIGHT_ROWS = (1024ull / 16) << 32,
                  SWIZZLE_128 = 1ull << 62;
    u64 start = (isa::shared_address(tile) & 0x3ffff) / 16;
    return start | UNUSED_LEADING_OFFSET | EIGHT_ROWS | SWIZZLE_128;
  }
};
