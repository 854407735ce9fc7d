// wgmma for 8-bit integers. It has a file of its own because it is slow to parse, and few kernels
// need it. The simulator has it in sim/wgmma.h.
#pragma once

#include "arch/wgmma.h"

namespace isa {

// A has the type T, and B is signed.
// clang-format off
#define FARM_4_WORDS(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define FARM_16_WORDS(i) \
  FARM_4_WORDS(i), FARM_4_WORDS(i + 4), FARM_4_WORDS(i + 8), FARM_4_WORDS(i + 12)
#define FARM_32_WORDS(i) FARM_16_WORDS(i), FARM_16_WORDS(i + 16)
#define FARM_BYTE_WGMMA(N, list, ...) \
  template <class T> DEVICE void wgmma_m64k32(u32 (&d)[N / 2], u64 a, u64 b) { \
    FARM_BYTE_MATRIX_ASM(T, "wgmma.mma_async.sync.aligned.m64n" #N "k32.s32", \
                         " {" list "}, %0, %1, 1;" \
                         : "+l"(a), "+l"(b), __VA_ARGS__ : : "memory"); \
  }
FARM_BYTE_WGMMA(32, FARM_LIST_1, FARM_16_WORDS(0))
FARM_BYTE_WGMMA(64, FARM_LIST_2, FARM_32_WORDS(0))
FARM_BYTE_WGMMA(96, FARM_LIST_3, FARM_32_WORDS(0), FARM_16_WORDS(32))
FARM_BYTE_WGMMA(128, FARM_LIST_4, FARM_32_WORDS(0), FARM_32_WORDS(32))
FARM_BYTE_WGMMA(160, FARM_LIST_5, FARM_32_WORDS(0), FARM_32_WORDS(32), FARM_16_WORDS(64))
FARM_BYTE_WGMMA(192, FARM_LIST_6, FARM_32_WORDS(0), FARM_32_WORDS(32), FARM_32_WORDS(64))
FARM_BYTE_WGMMA(256, FARM_LIST_8, FARM_32_WORDS(0), FARM_32_WORDS(32), FARM_32_WORDS(64),
                FARM_32_WORDS(96))
// clang-format on

} // namespace isa
