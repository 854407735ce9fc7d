// Takes the place of arch/wgmma_registers.h.
#pragma once

#include "sim/wgmma.h"

namespace isa {

template <bool ACCUMULATE, bool TRANSPOSED, int Count>
void wgmma_m64k16(float (&d)[Count], const Words<4>& a, u64 b) {
  sim::wgmma_m64k16_from_registers(2 * Count, d, &a, b, ACCUMULATE, TRANSPOSED);
}

} // namespace isa
