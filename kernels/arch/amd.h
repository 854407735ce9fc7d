// What all AMD architectures share. Each defines WARP_SIZE before it includes this.
#pragma once

#ifdef FARM_SIMULATOR
#include "sim/amdgcn.h"
#else
#include "arch/amdgcn.h"
#endif

namespace isa {

DEVICE u32 shuffle_word(u32 word, int lane) {
  return ds_bpermute_b32((lane & (WARP_SIZE - 1)) * 4, word);
}
DEVICE u32 shuffle_xor_word(u32 word, int mask) {
  return shuffle_word(word, thread_index() ^ mask);
}

FARM_DEVICE_DATA Words<4> zeros = {};

} // namespace isa

#include "arch/warp.h"

// Loads 16 bytes from `data + offset`, or gives zeros. It has no branch, so the compiler can issue
// all the loads of a tile before it waits for the first. A tensor that IS_UNDER_2_GIB gets a buffer
// load, which needs no 64-bit address arithmetic and gives zeros for an offset out of range.
template <bool IS_UNDER_2_GIB, class T, class Offset>
DEVICE isa::Words<4> load_chunk(const T* data, Offset offset, bool valid) {
  constexpr u32 LIMIT = 1u << 31;
  if (IS_UNDER_2_GIB)
    return isa::buffer_load_b128(data, LIMIT, valid ? u32(offset) * u32(sizeof(T)) : LIMIT);
  return *(valid ? reinterpret_cast<const isa::Words<4>*>(data + offset) : &isa::zeros);
}

DEVICE void store_chunk(void* shared, isa::Words<4> chunk) { isa::lds_write(shared, chunk); }

// These cards have no asynchronous copy. This stand-in waits for its load, so no main loop uses it.
DEVICE void copy16(void* shared, const void* global, bool valid) {
  *static_cast<isa::Words<4>*>(shared) =
      *static_cast<const isa::Words<4>*>(valid ? global : &isa::zeros);
}
DEVICE void copy_commit() {}
template <int Pending> DEVICE void copy_wait() {}
