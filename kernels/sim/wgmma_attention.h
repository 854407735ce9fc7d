// Takes the place of arch/wgmma_attention.h.
#pragma once

#include "sim/wgmma.h"

namespace isa {

template <int Count> void wgmma_overwrite(float (&d)[Count], u64 a, u64 b) {
  sim::wgmma_overwrite(2 * Count, d, a, b);
}

template <int Count> void wgmma_transposed_b(float (&d)[Count], const Words<4>& a, u64 b) {
  sim::wgmma_transposed_b(2 * Count, d, &a, b);
}

} // namespace isa
