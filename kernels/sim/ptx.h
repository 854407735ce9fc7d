// Takes the place of arch/ptx.h.
#pragma once

#include "sim/device.h"

// All its calls count as one barrier, since they come from this line.
inline void barrier_between_roles() { barrier(); }

namespace isa {

using sim::cp_async_16;
using sim::cp_async_commit_group;
using sim::ldmatrix_x4;
using sim::ldmatrix_x4_trans;

template <class T> Floats<4> mma_m16n8k16(Words<4> a, Words<2> b, Floats<4> c) {
  return sim::mma_m16n8k16(IS_BF16<T>, a, b, c);
}

template <class T> Words<4> mma_m16n8k32(Words<4> a, Words<2> b, Words<4> c) {
  return sim::mma_m16n8k32(IS_SIGNED<T>, a, b, c);
}

template <int Pending> void cp_async_wait_group() { sim::cp_async_wait_group(Pending); }

inline u32 and_or(u32 x, u32 mask, u32 bits) { return (x & mask) | bits; }
inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u64 bytes = u64(high) << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; i++)
    result |= u32(bytes >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

template <class Change> u32 each_half(u32 x, Change change) {
  auto changed = [&](int shift) {
    return u32{::float_to_half(change(::half_to_float({u16(x >> shift)}), shift)).bits} << shift;
  };
  return changed(0) | changed(16);
}
inline u32 add_halves(u32 x, u32 y) {
  return each_half(x,
                   [=](float own, int shift) { return own + ::half_to_float({u16(y >> shift)}); });
}
inline u32 multiply_halves(u32 x, half factor) {
  return each_half(x, [=](float own, int) { return own * ::half_to_float(factor); });
}

// Not the host's address, which has too many bits for a descriptor.
inline u32 shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - shared_memory();
}

// shfl.sync looks at five bits of its lane operand.
inline u32 shuffle_word(u32 word, int lane) { return sim::read_lane(word, lane & 31); }
inline u32 shuffle_xor_word(u32 word, int mask) {
  return sim::read_lane(word, (thread_index() ^ mask) & 31);
}

} // namespace isa
