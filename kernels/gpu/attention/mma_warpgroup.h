// Attention's two products on Hopper's wgmma. See mma.h for the interface.
#pragma once

#include "gpu/attention/nvidia_layout.h"

#ifdef FARM_SIMULATOR
#include "sim/wgmma_forms.h"
#else
#include "arch/wgmma_forms.h"
#endif

namespace attention {

template <class Config> struct WarpgroupMma : NvidiaLayout {
  static_assert(Config::GROUP_M == 64, "a warpgroup multiplies 64 rows");
  // Keeping it in registers is no faster, and the assembler of CUDA 13.0 may overwrite it there.
  static_assert(!Config::Q_IN_REGISTERS, "wgmma reads Q from shared memory");
  typedef typename Config::ValueTile::Element Element;
  static constexpr int THREADS = 4 * WARP_SIZE;
  static constexpr bool IS_ASYNCHRONOUS = true;
  static constexpr int QK_STEPS = (Config::QK_SIZE + 15) / 16, KEY_BLOCKS = Config::TILE_N / 16;
  // The narrowest instruction that covers a head of V.
  static constexpr int V_STEP = Config::V_SIZE > 128 ? 64 : 32;
  static constexpr int V_WIDTH = (Config::V_SIZE + V_STEP - 1) / V_STEP * V_STEP;
  static constexpr int ROWS_PER_LANE = 2, KEYS_PER_LANE = Config::TILE_N / 4;
  static constexpr int CHANNELS_PER_LANE = V_WIDTH / 4;

  isa::Words<4> weights[KEY_BLOCKS];
  float scores[2 * KEYS_PER_LANE], outputs[2 * CHANNELS_PER_LANE] = {};

  DEVICE float& score(int r, int k) { return scores[item(r, k)]; }
  DEVICE float& output(int r, int c) { return outputs[item(r, c)]; }
  static DEVICE int row_of(int r) { return warp() * 16 + r * 8 + lane_index() / 4; }

  static DEVICE void publish_tiles() { isa::fence_proxy_async(); }

  DEVICE void multiply_keys(typename Config::QueryTile q, typename Config::KeyTile k) {
    pin(scores);
    isa::wgmma_fence();
    UNROLL for (int step = 0; step < QK_STEPS; step++) {
      u64 queries = describe(q, step / 4 * q.PANEL_BYTES + step % 4 * 32);
      u64 keys = describe(k, step / 4 * k.PANEL_BYTES + step % 4 * 32);
      if (step == 0) isa::wgmma_overwrite<Element>(scores, queries, keys);
      else isa::wgmma_m64k16<Element>(scores, queries, keys);
    }
    isa::wgmma_commit_group();
  }

  template <class Weight> DEVICE void set_weights(Weight weight) {
    pack_strip<Element>(weights, 0, weight);
  }

  // V's rows are keys, which is this product's K, so the instruction reads the tile transposed.
  DEVICE void multiply_values(typename Config::ValueTile v) {
    pin(outputs);
    isa::wgmma_fence();
    UNROLL for (int step = 0; step < KEY_BLOCKS; step++)
      isa::wgmma_transposed_b<Element>(outputs, weights[step], describe(v, step * 16 * 128));
    isa::wgmma_commit_group();
  }

  DEVICE void wait() {
    isa::wgmma_wait_group<0>();
    pin(scores);
    pin(outputs);
  }

  DEVICE OutputRun output_run(int r, int index) { return exchange_run(*this, r, index); }

private:
  static DEVICE int warp() { return (u32)thread_index() / WARP_SIZE % 4; }

  // Keeps the compiler from moving a use of an accumulator across a fence or a wait.
  template <int N> static DEVICE void pin(float (&registers)[N]) {
    UNROLL for (int i = 0; i < N; i++)
      isa::pin(registers[i]);
  }

  // The matrix descriptor, in units of 16 bytes. Its stride offset leads to the next eight rows.
  // Its leading offset, which only a transposed read uses, leads to the next panel.
  template <class Operand> static DEVICE u64 describe(Operand tile, int bytes) {
    constexpr u64 STRIDE_OFFSET = (1024ull / 16) << 32, SWIZZLE_128 = 1ull << 62;
    constexpr u32 LEADING_OFFSET = Operand::PANEL_BYTES / 16 << 16;
    u32 start = (isa::shared_address(tile.start) & 0x3ffff) / 16;
    return (start + (LEADING_OFFSET + bytes / 16)) | STRIDE_OFFSET | SWIZZLE_128;
  }
};

} // namespace attention
