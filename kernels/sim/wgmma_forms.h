// Takes the place of arch/wgmma_forms.h.
#pragma once

#include "sim/wgmma.h"

namespace isa {

template <class T, int Count> void wgmma_overwrite(float (&d)[Count], u64 a, u64 b) {
  sim::wgmma_overwrite(IS_BF16<T>, 2 * Count, d, a, b);
}

template <class T, int Count>
void wgmma_from_registers(float (&d)[Count], const Words<4>& a, u64 b) {
  sim::wgmma_from_registers(IS_BF16<T>, 2 * Count, d, &a, b);
}

template <class T, int Count> void wgmma_transposed_b(float (&d)[Count], const Words<4>& a, u64 b) {
  sim::wgmma_transposed_b(IS_BF16<T>, 2 * Count, d, &a, b);
}

} // namespace isa
