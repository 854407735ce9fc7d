// Takes the place of arch/amdgcn.h. A card has only the matrix instructions of its generation.
#pragma once

#include "sim/device.h"

#define FARM_DEVICE_DATA static

namespace isa {

// The address counts bytes, in a row that has one word for each lane.
inline u32 ds_bpermute_b32(int address, u32 word) {
  return sim::read_lane(word, static_cast<u32>(address) / 4 % WARP_SIZE);
}

template <class R> R lds_read(const void* address) {
  sim::note_lds_access(address, sizeof(R), sim::Access::read);
  return *static_cast<const R*>(address);
}

template <class R> void lds_write(void* address, R value) {
  sim::note_lds_access(address, sizeof(R), sim::Access::write);
  *static_cast<R*>(address) = value;
}

inline Words<4> buffer_load_b128(const void* buffer, u32 size, u32 offset) {
  if (offset >= size) return {};
  return *reinterpret_cast<const Words<4>*>(static_cast<const char*>(buffer) + offset);
}

#if defined(__GFX9__)
template <class T> Floats<4> mfma_f32_16x16x16(Words<2> a, Words<2> b, Floats<4> c) {
#if defined(__gfx90a__)
  return sim::mfma_f32_16x16x16_cdna2(IS_BF16<T>, a, b, c);
#else
  return sim::mfma_f32_16x16x16(IS_BF16<T>, a, b, c);
#endif
}
using sim::mfma_f32_16x16x4_f32;
#if defined(__gfx908__) || defined(__gfx90a__)
using sim::mfma_i32_16x16x16_i8;
#else
using sim::mfma_i32_16x16x32_i8;
#endif
#elif defined(__GFX11__)
template <class T> Words<8> wmma_i32_16x16x16_gfx11(Words<4> a, Words<4> b, Words<8> c) {
  return sim::wmma_i32_16x16x16_gfx11(IS_SIGNED<T>, a, b, c);
}
template <class T> Floats<8> wmma_f32_16x16x16_gfx11(Words<8> a, Words<8> b, Floats<8> c) {
  return sim::wmma_f32_16x16x16_gfx11(IS_BF16<T>, a, b, c);
}
#elif defined(__GFX12__)
template <class T> Words<8> wmma_i32_16x16x16_gfx12(Words<2> a, Words<2> b, Words<8> c) {
  return sim::wmma_i32_16x16x16_gfx12(IS_SIGNED<T>, a, b, c);
}
template <class T> Floats<8> wmma_f32_16x16x16_gfx12(Words<4> a, Words<4> b, Floats<8> c) {
  return sim::wmma_f32_16x16x16_gfx12(IS_BF16<T>, a, b, c);
}
#endif

} // namespace isa
