// Takes the place of arch/wgmma.h and arch/wgmma_bytes.h.
#pragma once

#include "sim/ptx.h"

namespace isa {

using sim::wgmma_commit_group;
using sim::wgmma_fence;

inline void fence_proxy_async() {}
inline void pin(float&) {}
inline void pin(u32&) {}

template <int Pending> void wgmma_wait_group() { sim::wgmma_wait_group(Pending); }

template <class T, int Count> void wgmma_m64k16(float (&d)[Count], u64 a, u64 b) {
  sim::wgmma_m64k16(IS_BF16<T>, 2 * Count, d, a, b);
}

template <class T, int Count> void wgmma_m64k32(u32 (&d)[Count], u64 a, u64 b) {
  sim::wgmma_m64k32(IS_SIGNED<T>, 2 * Count, d, a, b);
}

} // namespace isa
