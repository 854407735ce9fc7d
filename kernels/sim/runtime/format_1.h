// Runs the kernels in saved programs of format 1, which link to the interface of that time.
#pragma once

#include <cstddef>

#include "sim/runtime/warpgroups.h"

namespace sim {

struct Format1Entry {
  void (*run)(void (*kernel)(), const u64* arguments);
  void (*kernel)();
  int words;
  int warp_size;
};

// A format 1 entry has its warp size where a present one counts its tensor maps, which are far
// fewer.
static Entry upgraded_entry(const void* exported) {
  static_assert(offsetof(Format1Entry, warp_size) == offsetof(Entry, tensor_maps));
  Format1Entry old;
  memcpy(&old, exported, sizeof old);
  if (old.warp_size < 32) return *static_cast<const Entry*>(exported);
  return {old.run, old.kernel, old.words, 0, old.warp_size, 1};
}

// The matrix instructions took only fp16.
#pragma GCC visibility push(default)

isa::Floats<4> mma_m16n8k16(isa::Words<4> a, isa::Words<2> b, isa::Floats<4> c) {
  return mma_m16n8k16(false, a, b, c);
}

isa::Floats<4> mfma_f32_16x16x16_f16(isa::Words<2> a, isa::Words<2> b, isa::Floats<4> c) {
  return mfma_f32_16x16x16(false, a, b, c);
}

isa::Floats<4> mfma_f32_16x16x16_f16_cdna2(isa::Words<2> a, isa::Words<2> b, isa::Floats<4> c) {
  return mfma_f32_16x16x16_cdna2(false, a, b, c);
}

isa::Floats<8> wmma_f32_16x16x16_f16_gfx11(isa::Words<8> a, isa::Words<8> b, isa::Floats<8> c) {
  return wmma_f32_16x16x16_gfx11(false, a, b, c);
}

isa::Floats<8> wmma_f32_16x16x16_f16_gfx12(isa::Words<4> a, isa::Words<4> b, isa::Floats<8> c) {
  return wmma_f32_16x16x16_gfx12(false, a, b, c);
}

void wgmma_m64k16(int n, float* sums, u64 a, u64 b) { wgmma_m64k16(false, n, sums, a, b); }

#pragma GCC visibility pop

} // namespace sim
