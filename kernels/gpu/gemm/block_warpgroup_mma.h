// The MMA layer of `block_mma.h` for Hopper's wgmma.
#pragma once

#include "gpu/gemm/block_mma.h"

#ifdef FARM_SIMULATOR
#include "sim/wgmma_forms.h"
#else
#include "arch/wgmma_forms.h"
#endif

// An instruction reads its weights while it runs, so the decoded weights of RING steps take turns
// in the registers. Each step is issued alone, and the next is decoded while it runs. Codes are
// read from shared memory AHEAD steps before they are decoded. With 256 rows there are too few
// registers for that, and the assembler waits for each instruction. Only the other warpgroup then
// keeps the tensor cores busy, but such a tile is still the quickest for many rows.
template <class T, int M, int N> struct DecodingWarpgroupMma : WarpgroupLayout {
  static constexpr int THREADS = 4 * WARP_SIZE, ATOMS_N = N / 64, RING = 4, AHEAD = 2;
  static constexpr bool ASYNCHRONOUS = true;
  float accumulators[ATOMS_N][M / 2] = {};
  isa::Words<4> weights[RING][ATOMS_N];

  static DEVICE void fence_tiles() { fence_async_shared(); }

  template <int K, class Tile, class B>
  DEVICE void multiply_add(Tile a_tile, const B& b, int first, int thread) {
    constexpr int STEPS = K / 16;
    static_assert(STEPS % RING == 0);
    // A descriptor counts in 16 bytes. It can stay in a uniform register if the lanes agree.
    u64 rows = describe<128>(a_tile.start + Tile::offset(first));
    PackedFragment<B> packed[STEPS][ATOMS_N];
    UNROLL for (int step = -AHEAD; step < STEPS; step++) {
      UNROLL for (int j = 0; j < ATOMS_N; j++)
        if (int next = step + AHEAD; next < STEPS)
          packed[next][j].load(b, j * 64 + first_column(thread), next * 16, thread);
      if (step < 0) continue;
      UNROLL for (int j = 0; j < ATOMS_N; j++) {
        weights[step % RING][j] = packed[step][j].decode(b, thread);
        UNROLL for (u32& word : weights[step % RING][j].v)
          isa::pin(word);
      }
      pin();
      group_begin();
      UNROLL for (int j = 0; j < ATOMS_N; j++)
        isa::wgmma_from_registers<T>(accumulators[j], weights[step % RING][j],
                                     rows + Tile::offset(step * 16) / 16);
      group_commit();
      group_wait<RING - 1>();
    }
  }

  // A call has at least RING steps, so it has already waited for the call before it.
  template <int PENDING> DEVICE void wait() {
    if constexpr (PENDING == 0) group_wait<0>();
    pin();
  }

  template <int SLICES> DEVICE void store(float* to, int stride, int thread, int) const {
    static_assert(SLICES == 1);
    to += first_column(thread);
    UNROLL for (int row = 0; row < M; row += 8) {
      UNROLL for (int j = 0; j < ATOMS_N; j++)
        store_transposed(to + row * stride + j * 64, stride, thread, accumulators[j] + row / 2);
    }
  }

private:
  static DEVICE u32 first_column(u32 thread) { return thread / WARP_SIZE * 16; }

  DEVICE void pin() {
    UNROLL for (auto& atom : accumulators) {
      UNROLL for (float& sum : atom)
        isa::pin(sum);
    }
  }
};
